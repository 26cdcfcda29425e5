"""Spectra that need the model and its data, such as the Hessian's, and what they are given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import attrs

from .analysis import Spectrum, Unavailable

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.random import Generator
    from torch import Tensor, nn

    from ..kernels.matrices import Pair
    from .training import Batch

WHOLE_MODEL = "(all)"  # the matrix that stands for all trainable parameters together


class ProbePart(ABC):
    """Some examples of the fixed batch. Each call of a method runs the model on them."""

    batch: Batch | None  # on the model's device; None if the user's `probe=` function holds it

    @abstractmethod
    def loss(self) -> Tensor:
        """This part's share of the mean loss, so that the parts' losses add up to that mean."""

    @abstractmethod
    def loss_and_outputs(self) -> tuple[Tensor, list[Tensor]]:
        """The loss, and the predictions that it was computed from, such as the logits.

        These are what went into torch's loss functions, or else what the module returned.
        """


class Probe(ABC):
    """The model at one step, with a fixed batch and the optimizer's state.

    The model is in evaluation mode and has at least 32 bits. Autograd is on, and the loss has true
    second derivatives. Afterwards rg puts back the model and the global random generators.
    """

    step: int  # the sampled step
    module: nn.Module  # the network itself

    @abstractmethod
    def parameters(self, matrix: str) -> dict[str, Tensor]:
        """The trainable parameters that make up a matrix, by name. "(all)" has every one."""

    @abstractmethod
    def parts(self, examples: int | None = None, at_once: int | None = None) -> list[ProbePart]:
        """The first `examples` of the training probe, in parts of up to `at_once` examples.

        By default they are as many as give the loss 1,024 terms, such as predicted tokens. Each
        of the user's `probe=` functions is one part, whatever the arguments say.
        """

    @abstractmethod
    def optimizer_state(self, parameter: str) -> Mapping[str, Any]:
        """A parameter's buffers, such as "exp_avg_sq", if it has any. Do not change them."""

    @abstractmethod
    def optimizer_settings(self, parameter: str) -> Mapping[str, Any]:
        """The options of a parameter's group, such as "lr", if its optimizer is known.

        "algorithm" is the name of the optimizer's class, or of the group's rule.
        """

    @abstractmethod
    def rng(self, *keys: object) -> Generator:
        """Random numbers that depend only on the run's seed, the step and the keys."""


@attrs.frozen
class Values:
    """A model spectrum's values, with further columns of fits.csv."""

    values: Tensor | ndarray | Unavailable  # in any order; zeros and negatives are dropped
    columns: Mapping[str, float] = attrs.Factory(dict)  # kept even if the values are unavailable


class ModelSpectrum(Spectrum):
    """A spectrum that runs the model. It is called from one thread at a time.

    None of the analysis's nulls applies to it. It may have its own: name that in `null`, and
    implement `draw`.
    """

    scope: Literal["model", "matrices", "both"] = "both"  # "(all)", each analysed matrix, or both
    needs_optimizer_state: bool = False  # so it has no rows at step 0, before any update
    null: str = ""  # the name of its own null, if it has one

    @abstractmethod
    def measure(self, probe: Probe, matrix: str) -> Tensor | ndarray | Values | Unavailable:
        """The values for one matrix, or for "(all)". Take all randomness from `probe.rng`."""

    def draw(self, probe: Probe, matrix: str, index: int) -> Tensor | ndarray:
        """The values that chance alone gives, in draw number `index` of the spectrum's `null`."""
        raise NotImplementedError(f'it names the null "{self.null}", and has no draw()')

    def compute(self, pair: Pair) -> Unavailable:
        """A matrix alone is not enough, so rg calls `measure` instead."""
        return Unavailable("degenerate", "this spectrum needs the model")
