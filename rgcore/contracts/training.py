"""What the training loop asks of datasets, models, optimizers, schedules and interventions."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import attrs

from ..base.errors import RgError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from .step import Step

# What a matrix does in its model. Optimizers choose their rule by it.
Role = Literal["hidden", "head", "embedding", "factor"]
Split = Literal["train", "val", "test"]  # which part of the data
Batch = Any  # (inputs, targets), or a dict of tensors; each has the examples on its first axis


@attrs.frozen
class DataInfo:
    """What a model needs to know of its data."""

    kind: Literal["features", "tokens"]  # whether an input is numbers or token ids
    input_size: int  # numbers in an example, or tokens in a window
    classes: int  # or the size of the vocabulary
    vocabulary: Callable[[], dict[str, int]] | None = None  # gives each token's id, if it is known
    # The axes of one example, such as (channels, height, width). By default it is (input_size,).
    input_shape: tuple[int, ...] = attrs.field(
        default=attrs.Factory(lambda self: (self.input_size,), takes_self=True), kw_only=True
    )
    # Whether a batch holds each example as one vector, or else with the axes of `input_shape`.
    is_flat: bool = attrs.field(default=True, kw_only=True)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes of a batch's inputs, after the first, which counts the examples."""
        return (self.input_size,) if self.is_flat else self.input_shape

    def __attrs_post_init__(self) -> None:
        if math.prod(self.input_shape) != self.input_size:
            raise ValueError(f"{self.input_size} inputs cannot have the shape {self.input_shape}.")


class Dataset(ABC):
    """Building one is cheap and needs no network; `load` does the work. Batches are on the CPU."""

    info: DataInfo  # known before `load`

    @abstractmethod
    def batches_per_epoch(self, batch_size: int) -> float:
        """How many batches of that size make an epoch. It need not be whole."""

    @abstractmethod
    def load(self) -> dict[str, Any]:
        """Get ready to serve. Returns the identity: JSON that changes if data or probes do.

        Runs are compared only if it is equal, apart from a table "control". That describes a
        deliberate change to the training split alone, such as random labels.
        """

    @abstractmethod
    def batches(self, seed: int, batch_size: int, start: int) -> Iterator[Batch]:
        """The endless training stream for `seed`, from batch number `start` on."""

    @abstractmethod
    def probe(self, split: Split) -> Iterable[Batch]:
        """The same evaluation batches every time, whatever the seed."""


@attrs.frozen
class MatrixInfo:
    """A weight matrix. It is the parameter of the same name, unless it is stored as factors."""

    role: Role  # optimizers such as Muon take only the hidden ones
    type: str = ""  # its name within a block, such as "attn.q"
    block: int | None = None  # its depth
    factors: tuple[str, ...] = ()  # parameters (left, scales, right): left diag(scales) right^T

    @classmethod
    def named(cls, name: str, role: Role) -> MatrixInfo:
        """With the type and block that the name shows: blocks.3.attn.q.weight is attn.q, in 3."""
        layer = name.removesuffix(".weight")
        in_a_block = re.search(r"(?:^|\.)([0-9]+)\.(.+)", layer)
        if in_a_block:
            return cls(role, in_a_block[2], int(in_a_block[1]))
        return cls(role, layer)


class Model:
    """A module with named matrices. The default loss and metrics are those of a classifier.

    A batch that is a dict goes to the module as keywords, and that returns the loss, or a `.loss`.
    """

    # Builds a new model from the same seed, with some options of [model] changed, such as
    # {"width": 32}. rg sets it before it builds the interventions.
    rebuild: Callable[[Mapping[str, Any]], Model] | None = None

    def __init__(self, module: nn.Module, matrices: dict[str, MatrixInfo]) -> None:
        self.module = module  # the network itself
        self.matrices = matrices  # by name; if there are none, rg calls `infer_matrices`

    def infer_matrices(self, data: DataInfo) -> Tensor | None:
        """Set `matrices`, with their roles, from a pass of one example through the module.

        Returns that example's logits, or None if the module has refused it or gives none.
        """
        from .roles import inferred_matrices, trial_pass  # torch loads here

        logits, used = trial_pass(self, data)
        outputs = data.classes if logits is None else logits.shape[-1]
        self.matrices = inferred_matrices(self.module, used, outputs)
        return logits

    def module_logits(self, inputs: Tensor) -> Any:
        """What the module returns for these inputs; of a tuple, dict or object, the logits."""
        output = self.module(inputs)
        if isinstance(output, Mapping):
            return output.get("logits", output)
        first = output[0] if isinstance(output, tuple | list) else output
        return getattr(output, "logits", first)

    def loss(self, batch: Batch) -> Tensor:
        """The mean over the batch's examples. Its second derivatives must be right, or raise."""
        from torch.nn.functional import cross_entropy

        if isinstance(batch, Mapping):
            output = self.module(**batch)
            return getattr(output, "loss", output)
        return cross_entropy(self.module(batch[0]), batch[1])

    def loss_terms(self, batch: Batch) -> int:
        """How many terms `loss` is the mean of: the examples, or such as the labelled tokens.

        Batches are weighted by it, so that dividing a step into batches or ranks changes nothing.
        """
        members = batch.values() if isinstance(batch, Mapping) else batch
        return len(list(members)[-1])

    def batches_per_pass(self, batch: Batch) -> int:
        """How many of a step's batches may be joined into one, if that changes only the speed."""
        return 1

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Metrics on a probe; "loss" must be among them."""
        from torch.nn.functional import cross_entropy

        total_loss = 0.0
        correct = 0
        count = 0
        has_accuracy = True
        for batch in batches:
            if isinstance(batch, Mapping):  # the module gives a loss, and no logits to score
                terms = self.loss_terms(batch)
                total_loss += terms * float(self.loss(batch))
                count += terms
                has_accuracy = False
            else:
                inputs, targets = batch
                logits = self.module(inputs).float()  # [examples, classes]
                total_loss += cross_entropy(logits, targets, reduction="sum").item()
                correct += (logits.argmax(1) == targets).sum().item()
                count += len(targets)

        metrics = {"loss": total_loss / count}
        if has_accuracy:
            metrics["accuracy"] = correct / count
        return metrics

    def monitor(self, dataset: Dataset) -> dict[str, float]:
        """Further test metrics, which no selection ever reads."""
        return {}

    def parameters(self) -> dict[str, nn.Parameter]:
        """The trainable parameters by name; a tied one appears once."""
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    def role(self, parameter: str) -> Role | None:
        """Of the matrix that this parameter is, if it is one."""
        return self.matrices[parameter].role if parameter in self.matrices else None

    def owner(self, factor: str) -> MatrixInfo:
        """The matrix that a factor is part of."""
        return next(info for info in self.matrices.values() if factor in info.factors)


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that the loop uses, so any such optimizer will do.

    A group's first "lr" is its peak. It may also have a "min_lr" (default 0) and a "name".
    `step` gets a closure if it refuses to go without one, or if `needs_closure` is True. If there
    are `train()` and `eval()`, the weights are scored, saved and analysed after `eval()`.
    """

    param_groups: list[dict[str, Any]]  # the schedule sets each one's "lr"
    state: Any  # parameter -> dict of buffers

    def step(self, closure: Any = None) -> Any:
        """Update the weights from `.grad`. The closure computes loss and gradient again."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of it."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take that back."""


class Schedule(Protocol):
    """The learning rate over a run."""

    def __call__(self, update: int, peak: float, floor: float) -> float:
        """The rate of update number `update`, counted from 0."""


@attrs.frozen
class Chart:
    """A plot for the report: columns of a table from `Step.log`, against the step."""

    title: str  # shown above it
    table: str  # the name given to `Step.log`
    columns: tuple[str, ...]  # one line for each
    by: str | None = None  # one line for each value of this column
    log_scale: bool = False  # of the vertical axis
    threshold: float | None = None  # a dotted line is drawn here


class Intervention:
    """Acts around each optimizer step. Its config's `build(model)` may alter the model."""

    charts: Sequence[Chart] = ()  # for the report
    # The parameters that it calls `Step.update` or `set_update` on; None is all of them. A large
    # model's step copies only these.
    needs_updates: Collection[str] | None = None
    # The parameters that it calls `Step.set_rate` on. Each gets its own group in the optimizer.
    needs_rates: Collection[str] = ()
    # Each (matrix, spectrum) that it calls `Step.latest_fit` on, and the metrics whose columns it
    # reads there. A spec whose analysis lacks one is refused before it starts.
    needs_fits: Collection[tuple[str, str]] = ()
    needs_metrics: Collection[str] = ()  # by the names that a spec gives them

    def see_optimizer(self, optimizer: Optimizer) -> None:
        """The optimizer is built, and has taken no step. Raise InputError to refuse it."""

    def before_step(self, step: Step) -> None:
        """Gradients are ready and clipped."""

    def after_step(self, step: Step) -> None:
        """The optimizer has moved the weights; nothing has been captured yet."""

    def metrics(self) -> dict[str, float]:
        """Columns for each row of metrics.csv. `rg compare` contrasts and plots them."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain Python values, to be checkpointed."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave, when the run is resumed."""


class Retraction(Protocol):
    """Makes factors orthonormal again.

    It may also have `multipliers(grams)`, which is faster. Given U^T U as [count, rank, rank],
    that returns each M such that U M is the result, or None to be called with the factors instead.
    """

    def __call__(self, factors: Tensor) -> Tensor:
        """[count, rows, rank] in, the same with orthonormal columns out. Leaves its input alone.

        Raises RetractionError for a factor that is not finite or has lost rank.
        """


class RetractionError(RgError):
    """A factor that no retraction can repair."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(f"factor {index} of the stack {reason}")
        self.index = index  # the factor's place in the stack
        self.reason = reason  # its flaw
