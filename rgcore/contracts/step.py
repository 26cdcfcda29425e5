"""What an intervention can see and do during a step. The training loop implements it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from .analysis import SampledFit
    from .training import Batch, Model, Optimizer, Split


class Step(ABC):
    """The step under way. Interventions run without autograd, so they may edit tensors in place.

    Under torchrun every rank runs them, and they must all end with the same weights.
    """

    number: int  # the first update is step 1
    model: Model  # the model that is being trained
    optimizer: Optimizer  # the optimizer that updates it

    @property
    @abstractmethod
    def batches(self) -> list[Batch]:
        """The batches that this step trains on, on the model's device. Every rank gets them all."""

    @abstractmethod
    def probe(self, split: Split) -> Iterator[Batch]:
        """The data set's fixed batches for evaluation, on the model's device."""

    @property
    @abstractmethod
    def is_sampled(self) -> bool:
        """Whether the analysis will take the weights that this step ends with."""

    @abstractmethod
    def rate(self, name: str) -> float:
        """The learning rate of a parameter in this step; 0 if it is not trained."""

    @abstractmethod
    def set_rate(self, name: str, rate: float) -> None:
        """Replace a parameter's learning rate for this step alone. Call it in `before_step`.

        The intervention must list the parameter in `needs_rates`. Each step starts again from the
        schedule, so `set_rate(name, 0.5 * rate(name))` in every step follows it at half the height.
        """

    @abstractmethod
    def wanted(self, tensor: str) -> list[str]:
        """The matrices for which the analysis would read a tensor of that name at this step."""

    @abstractmethod
    def publish(self, tensor: str, matrix: str, values: Tensor) -> None:
        """Hand the analysis a copy of a tensor that goes with a matrix, such as its "momentum".

        It is captured, and fitted by each spectrum that `reads` it. It needs two axes or more, and
        the same shape at every step. Unless it is `wanted`, nothing happens.
        """

    @property
    @abstractmethod
    def epoch(self) -> float:
        """How many epochs are done once this step is."""

    @property
    @abstractmethod
    def ends_epoch(self) -> bool:
        """Whether an epoch is done once this step is."""

    @abstractmethod
    def parameter(self, name: str) -> Tensor:
        """The live parameter of that name."""

    @abstractmethod
    def update(self, name: str) -> Tensor:
        """How far a trainable parameter has moved in this step, weight decay included."""

    @abstractmethod
    def set_update(self, name: str, update: Tensor) -> None:
        """Replace a parameter's update. Call it in `after_step`."""

    @abstractmethod
    def optimizer_state(self, name: str) -> dict[str, Any]:
        """A parameter's live buffers, such as "momentum_buffer". Empty before its first update."""

    @abstractmethod
    def latest_fit(self, matrix: str, spectrum: str | None = None) -> SampledFit | None:
        """The fit at the last sampled step before this one, if there has been one.

        With no `spectrum`, it is of the first spectrum of a default analysis.
        """

    @abstractmethod
    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        """Over the ranks, for what a hook has seen of one rank's examples. All must call it."""

    @abstractmethod
    def log(self, table: str, **columns: Any) -> None:
        """Add a row to TABLE.csv in the run folder. A resume neither loses nor repeats rows."""

    @abstractmethod
    def announce(self, event: str, message: str) -> None:
        """Tell the user now, and keep it in events.csv and the report."""
