"""A probe of a module, which leaves the module and its job as it has found them."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ...analysis.probed import ProbeError
from ...contracts.analysis import Unavailable
from ...contracts.probes import WHOLE_MODEL, Probe, ProbePart
from ...contracts.training import Batch, Dataset, Model
from ...contracts.weights import MatrixRef, StoredTensor
from ...kernels.isolation import default_settings
from ...kernels.matrices import seeded_rng
from ..batches import example_count, move, rows_of
from ..preserving import preserved
from .optimizers import OptimizerView, first_names
from .parts import Part, edges_behind, probe_error

DEFAULT_TERMS = 1024  # of the loss on a fixed batch: examples, or predicted tokens
REPEATS_WITHIN = 1e-5  # of a loss; some GPU kernels add in another order each time

LossFunction = Callable[[], Tensor]  # a user's `probe=`


@attrs.frozen(kw_only=True)
class ProbeSubject:
    """What is probed. The loss is that of `functions`, or else the model's on the `dataset`."""

    model: Model
    tensors: Mapping[str, Tensor]  # the parameters and buffers, by the names that views read
    matrices: Sequence[MatrixRef]
    optimizer: OptimizerView
    seed: int
    dataset: Dataset | None = None
    functions: Sequence[LossFunction] = ()

    @contextlib.contextmanager
    def probe(self, step: int) -> Iterator[Probe]:
        """Raises ProbeError if no spectrum could use it."""
        module = self.model.module
        device = next(module.parameters(), torch.empty(0)).device
        with (
            default_settings(),
            preserved(self.model, device, parameters=True),
            _without_wrappers(),
        ):
            module.eval()
            _widen(module)
            probe = _ModuleProbe(self, step, device)
            probe.check()
            yield probe


class _ModuleProbe(Probe):
    """The contract says what each member does."""

    def __init__(self, subject: ProbeSubject, step: int, device: torch.device) -> None:
        self.step = step
        self.module = subject.model.module
        self._subject = subject
        self._device = device
        self._matrices = {matrix.name: matrix for matrix in subject.matrices}
        self._names = first_names(subject.tensors)

    def check(self) -> None:
        """A user's function must give the same loss each time, and that of this very model."""
        trainable = list(self.parameters(WHOLE_MODEL).values())
        if not self._subject.functions:
            return
        part = self.parts()[0]
        first = part.loss().item()
        loss = part.loss()
        if abs(loss.item() - first) > REPEATS_WITHIN * abs(first):
            raise probe_error(
                f"the probe gave the loss {first:.6g} and then {loss.item():.6g}. It must use the "
                "same batch each time, and leave the model in evaluation mode"
            )
        if not _depends_on(loss, trainable):
            raise probe_error("the probe's loss does not depend on this model's parameters")

    def parameters(self, matrix: str) -> dict[str, Tensor]:
        if matrix == WHOLE_MODEL:
            tensors = [self._subject.tensors[name] for name in self._names.values()]
        else:
            tensors = self._tensors_of(self._matrices[matrix])
        trainable = {self._names[id(each)]: each for each in tensors if each.requires_grad}

        if not trainable and matrix == WHOLE_MODEL:
            raise probe_error("the model has no parameter that requires a gradient")
        if not trainable:
            raise ProbeError(Unavailable("degenerate", "the matrix is frozen"))
        if any(each.is_complex() for each in trainable.values()):
            raise ProbeError(Unavailable("degenerate", "some of the parameters are complex"))
        return trainable

    def parts(self, examples: int | None = None, at_once: int | None = None) -> list[ProbePart]:
        functions = self._subject.functions
        if functions:
            return [Part(self.module, each, 1 / len(functions), None) for each in functions]

        model = self._subject.model
        batches = []
        for batch in self._first_examples(examples):
            count = example_count(batch)
            size = at_once or count
            batches += [rows_of(batch, start, start + size) for start in range(0, count, size)]

        terms = [model.loss_terms(batch) for batch in batches]
        total = sum(terms)
        if total == 0:
            raise probe_error("the first examples of the training probe have nothing to predict")
        return [
            Part(self.module, functools.partial(model.loss, batch), own / total, batch)
            for batch, own in zip(batches, terms, strict=True)
            if own > 0
        ]

    def optimizer_state(self, parameter: str) -> Mapping[str, Any]:
        return self._subject.optimizer.state.get(parameter, {})

    def optimizer_settings(self, parameter: str) -> Mapping[str, Any]:
        return self._subject.optimizer.settings.get(parameter, {})

    def rng(self, *keys: object) -> Generator:
        return seeded_rng(self._subject.seed, self.step, "probe", *keys)

    def _first_examples(self, examples: int | None) -> Iterator[Batch]:
        """The training probe's batches, of which the last is cut short."""
        assert self._subject.dataset
        left = examples or DEFAULT_TERMS  # examples, or else terms
        for batch in self._subject.dataset.probe("train"):
            count = example_count(batch)
            size = count if examples else self._subject.model.loss_terms(batch)
            if size >= left:
                wanted = max(1, count * left // size)
                yield move(rows_of(batch, 0, wanted), self._device)
                return
            yield move(batch, self._device)
            left -= size

    def _tensors_of(self, matrix: MatrixRef) -> list[Tensor]:
        """The tensors that the matrix's view reads."""
        read: list[Tensor] = []

        def noting(tensor: Tensor) -> StoredTensor:
            def read_part(index: Any) -> Tensor:
                read.append(tensor)
                return tensor.detach()[index]

            return attrs.evolve(StoredTensor.of(tensor), read=read_part)

        matrix.view.read({name: noting(each) for name, each in self._subject.tensors.items()})
        if any(each.numel() > matrix.entries for each in read):
            reason = "the matrix is a part of a larger parameter, and has no gradient of its own"
            raise ProbeError(Unavailable("degenerate", reason))
        return read


def _depends_on(loss: Tensor, parameters: Iterable[Tensor]) -> bool:
    """Whether any of the parameters is in the loss's graph. It computes no gradient."""
    wanted = {id(parameter) for parameter in parameters}
    return any(id(getattr(node, "variable", None)) in wanted for node, _ in edges_behind([loss]))


def _widen(module: nn.Module) -> None:
    """Give 16-bit tensors 32 bits. Rounding would otherwise be 1% of a second derivative."""
    narrow = [each for each in (*module.parameters(), *module.buffers()) if _is_narrow(each)]
    if not narrow:
        return
    for tensor in narrow:
        tensor.grad = None
        tensor.data = tensor.data.float()

    # The batch was made for the narrow model, and the model may cast to 16 bits between its layers.
    for layer in module.modules():
        if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
            layer.register_forward_pre_hook(_widen_inputs, with_kwargs=True)


def _widen_inputs(layer: nn.Module, inputs: Any, keywords: Any) -> tuple[Any, Any]:
    def widened(value: Any) -> Any:
        return value.float() if _is_narrow(value) else value

    return tuple(map(widened, inputs)), {key: widened(value) for key, value in keywords.items()}


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def _without_wrappers() -> Iterator[None]:
    """Turn off what stands between the loss and its derivatives.

    Compiled code has no second derivatives, DDP would wait for the other ranks, and reentrant
    activation checkpointing hides its layers' parameters from the graph.
    """
    checkpoint: Any = CheckpointFunction
    ddp: Any = nn.parallel.DistributedDataParallel
    with contextlib.ExitStack() as undo:
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        # In the class, since the probe may call a wrapper that rg has not been given.
        undo.callback(setattr, ddp, "forward", ddp.forward)
        ddp.forward = _forward_alone
        undo.callback(setattr, checkpoint, "apply", inspect.getattr_static(checkpoint, "apply"))
        checkpoint.apply = staticmethod(_run_in_the_graph)
        yield


def _forward_alone(wrapper: Any, *inputs: Any, **keywords: Any) -> Any:
    return wrapper.module(*inputs, **keywords)


def _run_in_the_graph(function: Callable[..., Any], keeps_rng: bool, *inputs: Any) -> Any:
    return function(*inputs)
