"""What a rule is given, and what it returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

import attrs


@attrs.frozen(kw_only=True)
class LayerHealth:
    """The figures of one matrix, attention layer or block. What was not measured is None."""

    name: str  # of the matrix or the module
    type: str | None = None  # its name within a block, such as "mlp.up_proj"
    block: int | None = None  # its depth
    role: str | None = None  # of a matrix: "embedding", "head", "expert", "adapter", or None

    # Of a matrix.
    norm: float | None = None  # Frobenius
    spectral_norm: float | None = None  # the largest singular value; never an overestimate
    stable_rank: float | None = None  # (norm / spectral_norm)^2, or 0 for a matrix of zeros
    grad_norm: float | None = None  # as the optimizer got it, so after any clipping
    update_ratio: float | None = None  # |this step's update| / |weights|; 0 if nothing moved
    dead_rows: float | None = None  # the share of its rows whose gradient is all zero
    lr: float | None = None  # its learning rate at this step
    in_optimizer: bool | None = None  # whether an optimizer that took this step holds it

    # Of an attention layer, from a sample of its queries.
    max_logit: float | None = None
    attention_entropy: float | None = None  # in nats: the mean over heads and queries
    uniform_entropy: float | None = None  # what that would be if all visible keys counted alike

    # Of a block.
    output_rms: float | None = None  # the root mean square of its output


@attrs.frozen(kw_only=True)
class JobHealth:
    """The figures of the whole job, since the reading before. What it has not logged is None."""

    loss: float | None = None  # the mean of the training losses
    max_loss: float | None = None  # the largest of them; NaN if any was
    val_loss: float | None = None  # the latest, if there is a new one
    val_step: int | None = None  # the step at which that was logged
    grad_norm: float | None = None  # of all matrices at this step, after any clipping
    max_grad_norm: float | None = None  # the largest that the job has logged, as a rule unclipped
    logged_step: int | None = None  # the step of the latest logged loss or gradient norm
    is_skipped: bool = False  # this step's gradient overflowed, and the job did not apply it
    non_finite_step: int | None = None  # the first step at which a NaN or an infinity was seen
    non_finite_layer: str | None = None  # the first layer that had it, if that is known
    finite_loss_step: int | None = None  # the last step before it that logged a finite loss


@attrs.frozen(kw_only=True)
class Reading:
    """All that was measured at one step. The layers are by name, in the model's order."""

    step: int  # the number of updates so far
    job: JobHealth = JobHealth()  # the figures of the whole job
    matrices: Mapping[str, LayerHealth] = attrs.Factory(dict)  # those that require a gradient
    attention: Mapping[str, LayerHealth] = attrs.Factory(dict)  # the attention layers
    blocks: Mapping[str, LayerHealth] = attrs.Factory(dict)  # with the sizes of their outputs

    @property
    def is_finite(self) -> bool:
        """Whether every figure in it is finite."""
        figures = [self.job.loss, self.job.val_loss, self.job.grad_norm, self.job.max_grad_norm]
        for matrix in self.matrices.values():
            figures += [matrix.norm, matrix.spectral_norm, matrix.update_ratio]
        for layer in self.attention.values():
            figures += [layer.max_logit, layer.attention_entropy]
        figures += [block.output_rms for block in self.blocks.values()]
        return all(figure is None or math.isfinite(figure) for figure in figures)


@attrs.frozen(kw_only=True)
class Symptom:
    """Something that a rule finds wrong in a reading."""

    where: str = ""  # the layer's name, or "" for the whole job
    since: int  # the last step at which it was still in order
    finding: str  # a clause with the layer, its figure and the usual value, and no full stop
    advice: str  # a clause that says what is usually done about it, such as "clip gradients"
    severity: float = 0.0  # among one rule's symptoms, the alert names the most severe


@attrs.frozen(kw_only=True)
class Alert:
    """One thing that has gone wrong in a job: a row of alerts.csv."""

    step: int  # at which it was noticed
    since: int  # the last good step
    kind: str  # the name of the rule
    where: str  # the layer, or "" for the whole job
    message: str  # the sentence that rg prints


class Rule(ABC):
    """Looks for one kind of trouble in a job's readings.

    A rule may remember what it likes, in bounded memory, and needs no code to save it. After a
    restart or a rollback, rg builds a new one and shows it the stored readings again. A long run
    stores only some of them, so do not assume that they are evenly spaced.
    """

    # Rules take turns by this, then by name. Give a cause a lower number than its effects.
    order: ClassVar[int] = 50
    # The rules that detect causes of this rule's trouble. This rule raises no alert while one of
    # them has an active alert, or while any alert about the same block is active.
    follows: ClassVar[tuple[str, ...]] = ()
    # Without this, a rule is spared the readings that hold a NaN or an infinity.
    sees_non_finite: ClassVar[bool] = False

    @abstractmethod
    def check(self, reading: Reading) -> Iterable[Symptom]:
        """All that is wrong now, whether or not it was before. rg leaves out the repeats.

        The first reading is of the weights that the job starts with, and has no gradients.
        """
