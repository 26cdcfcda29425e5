"""Reads the weights that a recording should hold, which are not always the model's parameters.

A 16-bit parameter may have a float32 master in the optimizer, and a schedule-free optimizer means
other weights to be evaluated than those that it trains at.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Iterable, Iterator

import attrs
import torch
from torch import Tensor, nn

from rg_inspect.modules import is_sharded, saved_tensors, tensor_finders
from rg_inspect.shards import Piece, assemble, is_dtensor, piece_of
from rgcore import Checkpoint, StoredTensor
from rgcore.base.errors import RgError
from rgcore.seams.writer import Index, gpu_of

from .evaluation_point import at_evaluation_point
from .masters import Masters, rounds_to
from .optimizers import JobOptimizers, is_trained_in_16_bits

# Of a parameter: "weights", "gradient", "master", or a name that `STATE` matches.
Part = str
STATE = re.compile(r"momentum|state\.(.+)")  # a buffer in the optimizer's state
_MOMENTUM_KEYS = ("momentum_buffer", "exp_avg", "momentum")


def device_of(model: nn.Module) -> torch.device:
    """The device that the model is on: a GPU, if any of its parameters is on one."""
    gpu = gpu_of(model)
    if gpu:
        return gpu
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


class ModelWeights:
    """A live model's tensors. Read `tensors` and `state` only inside `with weights.reading():`."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint, optimizers: JobOptimizers) -> None:
        self._model = model
        # A job may replace a parameter, so each is looked up anew at every read.
        self._finders = {
            name: find
            for name, find in tensor_finders(model).items()
            if not checkpoint.tensors[name].problem
        }
        self._dtensor_names = {name for name, find in self._finders.items() if is_dtensor(find())}
        self._parameter_finders = [
            find for find in self._finders.values() if isinstance(find(), nn.Parameter)
        ]
        self._optimizers = optimizers
        self._masters = Masters(self._parameters)
        self._last_read: tuple[str, Tensor] | None = None  # experts and fused parts share a tensor

        self.tensors = {name: self._live(name, each) for name, each in checkpoint.tensors.items()}
        self.is_sharded = any(is_sharded(find()) for find in self._finders.values())
        saved = _distinct(saved_tensors(model).values())
        self.state_bytes = sum(tensor.numel() * tensor.itemsize for tensor in saved)
        self.without_master: set[str] = set()  # the 16-bit parameters of the latest reading

        # The analysis must know from the start how many times as coarse as float32 the masters are.
        # So the Kahan compensation of an optimizer that turns up only later is not used.
        self._masters.look_in(optimizers.of(self._parameters()))
        self.master_error = self._masters.kahan_error()
        self._masters.adds_kahan_compensation = self.master_error > 1

    @contextlib.contextmanager
    def reading(self) -> Iterator[bool]:
        """Put the model at the weights to record. It yields whether they will move back after."""
        self.without_master = set()
        optimizers = self._optimizers.of(self._parameters())
        self._masters.look_in(optimizers)
        try:
            with at_evaluation_point(optimizers, self._parameters()) as has_moved:
                yield has_moved
        finally:
            self._last_read = None
            self._masters.look_in(())  # so that the job can free an optimizer

    def state(self, copy: bool) -> dict[str, Tensor]:
        """The model's state dict, with whole tensors. With `copy`, they are in main memory."""
        state = saved_tensors(self._model)
        wholes: dict[int, Tensor] = {}  # by id, so that tied tensors stay one
        for name, tensor in state.items():
            if id(tensor) in wholes:
                continue
            whole = self._gathered(name) if name in self._dtensor_names else tensor
            wholes[id(tensor)] = whole.to("cpu", copy=True) if copy else whole
        return {name: wholes[id(tensor)] for name, tensor in state.items()}

    def with_state_as_gradient(self, part: Part) -> dict[str, StoredTensor]:
        """The tensors, each with that buffer of the optimizer's in place of its gradient.

        A buffer has its parameter's shape, so a matrix's view can read it just as a gradient.
        """
        tensors = dict(self.tensors)
        for name in self._finders:
            buffer = functools.partial(self._whole, part, name)
            tensors[name] = attrs.evolve(tensors[name], gradient=buffer)
        return tensors

    def _parameters(self) -> list[Tensor]:
        return _distinct(find() for find in self._parameter_finders)

    def _live(self, name: str, stored: StoredTensor) -> StoredTensor:
        """The same tensor, but read through this object."""
        if stored.problem:
            return stored
        read = functools.partial(self._read, name)
        gradient = functools.partial(self._whole, "gradient", name)
        return attrs.evolve(stored, read=read, gradient=gradient)

    def _read(self, name: str, index: Index) -> Tensor:
        if self._last_read is None or self._last_read[0] != name:
            self._last_read = None  # frees the earlier tensor before the next is assembled
            self._last_read = (name, self._master_or_weights(name))
        _, tensor = self._last_read
        return tensor[index]

    def _master_or_weights(self, name: str) -> Tensor:
        tensor = self._finders[name]()
        weights = self._gathered(name) if is_dtensor(tensor) else tensor.detach()
        if self._masters.optimizers and is_trained_in_16_bits(tensor):
            master = self._whole("master", name)
            if master is not None and rounds_to(master, weights):
                return master.to(weights.device)
            self.without_master.add(name)
        return weights

    def _gathered(self, name: str) -> Tensor:
        """All of a DTensor."""
        weights = self._whole("weights", name)
        if weights is None:
            raise RgError(f"the ranks' shards do not make up all of {name}")
        return weights

    def _whole(self, part: Part, name: str) -> Tensor | None:
        """All of that part of a tensor, or None if some of it is missing."""
        return assemble(self._finders[name]().shape, [self._piece(part, name)])

    def _piece(self, part: Part, name: str) -> Piece | None:
        """What this process holds of that part of a tensor."""
        tensor = self._finders[name]()
        if part == "master":
            return self._masters.piece(tensor)
        if part == "weights":
            values: Tensor | None = tensor
        elif part == "gradient":
            values = tensor.grad
        else:
            values = self._buffer(part, tensor)
        if values is None or values.is_sparse:
            return None
        return piece_of(values)

    def _buffer(self, part: Part, parameter: Tensor) -> Tensor | None:
        keys = _MOMENTUM_KEYS if part == "momentum" else (part.removeprefix("state."),)
        for optimizer in self._optimizers.of([parameter]):
            state = getattr(optimizer, "state", {}).get(parameter, {})
            for key in keys:
                buffer = state.get(key)
                if isinstance(buffer, Tensor) and buffer.shape == parameter.shape:
                    return buffer
        return None


class AddedParameters:
    """Finds the matrices that a model has gained, as with a new head or an adapter."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tensors = saved_tensors(model)
        self._names = set(tensors)
        # Pruning and parametrisations give a known parameter a new name.
        self._known = weakref.WeakValueDictionary({id(each): each for each in tensors.values()})

    def names(self) -> list[str]:
        added = []
        for name, tensor in saved_tensors(self._model).items():
            is_matrix = isinstance(tensor, nn.Parameter) and tensor.ndim >= 2
            if is_matrix and name not in self._names and id(tensor) not in self._known:
                added.append(name)
        return added


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor once, though it is tied to several names."""
    return list({id(tensor): tensor for tensor in tensors}.values())
