"""Reads a live model whose weights, gradients or masters may be spread over a team's ranks.

The members take turns. The one whose turn it is asks for one tensor at a time, and the others send
their pieces of it. So a read that fails halfway leaves nobody waiting.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, Literal, TypeVar

import attrs
import torch
import xxhash
from torch import Tensor, nn

from rg_inspect.modules import is_sharded, saved_tensors, tensor_finders
from rg_inspect.shards import Piece, assemble, holders, is_dtensor, local_values, piece_of
from rgcore.base.errors import RgError, describe
from rgcore.plugin.weights import Checkpoint, Index, StoredTensor, Tensors

from .evaluation_point import at_evaluation_point
from .masters import Masters, may_have_master, rounds_to
from .team import PATIENCE_FOR_WORK, Team

T = TypeVar("T")
Part = Literal["weights", "gradient", "master"]
_DIGEST_ENTRIES = 64  # of each tensor, to tell replicas from other weights


def shard_holders(model: nn.Module) -> list[int]:
    """The ranks that the model is sharded over, if it is.

    FSDP keeps gathered copies after a forward pass alone. They go here, as in `state_dict()`.
    """
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for layer in model.modules():
            if isinstance(layer, fsdp.FSDPModule):
                layer.reshard()
    sharded = (parameter for parameter in model.parameters() if is_sharded(parameter))
    return sorted({rank for parameter in sharded for rank in holders(parameter)})


def digest_of(tensors: Iterable[tuple[str, Tensor]]) -> int:
    """A sum, so that it is the same however the tensors are divided among ranks."""
    return sum(
        xxhash.xxh3_64_intdigest(name.encode() + xxhash.xxh3_64_digest(_bytes(tensor)))
        for name, tensor in tensors
    )


def _each_once(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class TeamWeights:
    """`tensors` and `state` may be read only in this member's turn."""

    def __init__(self, team: Team, model: nn.Module, found: Checkpoint, optimizer: Any) -> None:
        self._team, self._model = team, model
        self._finders = {
            name: find
            for name, find in tensor_finders(model).items()
            if not found.tensors[name].problem
        }
        self._distributed = {name for name, find in self._finders.items() if is_dtensor(find())}
        self._parameter_finders = [
            find for find in self._finders.values() if isinstance(find(), nn.Parameter)
        ]
        self.is_sharded = any(is_sharded(find()) for find in self._finders.values())
        self.size = sum(x.numel() * x.itemsize for x in _each_once(saved_tensors(model).values()))
        self.masters = None if optimizer is None else Masters(optimizer, self._parameters)
        self.without_master: set[str] = set()  # the 16-bit parameters that this turn found none for
        self._latest: tuple[str, Tensor] | None = None  # experts and parts share a tensor
        self.tensors: Tensors = {
            name: self._readable(name, stored) for name, stored in found.tensors.items()
        }

    def replica_digest(self) -> int:
        """Of a few entries of each parameter that is not sharded."""
        flats = (
            (name, local_values(tensor).flatten())
            for name, find in self._finders.items()
            if isinstance(tensor := find(), nn.Parameter) and not is_sharded(tensor)
        )
        return digest_of((name, x[:: len(x) // _DIGEST_ENTRIES + 1].clone()) for name, x in flats)

    def in_turn(self, readers: Container[int], read: Callable[[], T]) -> T | None:
        """Every member calls it. Each of the `readers` gets what its `read` gives, or None."""
        team = self._team
        result = None
        self.without_master = set()
        if self.masters:
            self.masters.refresh()
        with contextlib.ExitStack() as stack:
            team.attempt(lambda: stack.enter_context(self._at_evaluation_point()))
            for member in filter(readers.__contains__, range(team.size)):
                if member != team.member:
                    self._serve(member)
                    continue
                result = team.attempt(read)
                self._latest = None
                for other in team.others:
                    team.send(other, None, PATIENCE_FOR_WORK)
        return result

    def state(self) -> dict[str, Tensor]:
        """The model's state dict, with whole tensors."""
        state = saved_tensors(self._model)
        wholes: dict[int, Tensor] = {}  # by id, so that tied tensors stay one
        # A job that has failed saves its weights outside any turn.
        with self._at_evaluation_point() as will_move_back:
            for name, tensor in state.items():
                if id(tensor) not in wholes:
                    whole = self._weights(name) if name in self._distributed else tensor
                    wholes[id(tensor)] = whole.to("cpu", copy=True) if will_move_back else whole
        return {name: wholes[id(tensor)] for name, tensor in state.items()}

    def _at_evaluation_point(self) -> contextlib.AbstractContextManager[bool]:
        if self.masters is None:
            return contextlib.nullcontext(False)
        return at_evaluation_point(self.masters.optimizers, self._parameters())

    def _parameters(self) -> list[Tensor]:
        return _each_once(find() for find in self._parameter_finders)

    def _readable(self, name: str, stored: StoredTensor) -> StoredTensor:
        if stored.problem:
            return stored
        gradient = functools.partial(self._whole, "gradient", name)
        return attrs.evolve(stored, read=functools.partial(self._read, name), gradient=gradient)

    def _read(self, name: str, index: Index) -> Tensor:
        if self._latest is None or self._latest[0] != name:
            self._latest = None
            self._latest = name, self._finest(name)
        return self._latest[1][index]

    def _finest(self, name: str) -> Tensor:
        weights = self._weights(name)
        if self.masters and may_have_master(self._finders[name]()):
            master = self._whole("master", name)
            if master is not None and rounds_to(master, weights):
                return master.to(weights.device)
            self.without_master.add(name)
        return weights

    def _weights(self, name: str) -> Tensor:
        if (weights := self._whole("weights", name)) is None:
            raise RgError(f"the ranks' shards do not make up all of {name}")
        return weights

    def _whole(self, part: Part, name: str) -> Tensor | None:
        tensor, pieces = self._finders[name](), [own := self._piece(part, name)]
        if (own is None or own.index) and (part == "master" or is_sharded(tensor)):
            for other in self._team.others:
                self._team.send(other, (part, name))
            answers = [self._team.receive(other) for other in self._team.others]
            for failure in answers:
                if isinstance(failure, str):
                    raise RgError(f"another rank could not read {name}: {failure}")
            pieces += answers
        return assemble(tensor.shape, pieces)

    def _piece(self, part: Part, name: str) -> Piece | None:
        tensor = self._finders[name]()
        if part == "master":
            return self.masters.piece(tensor) if self.masters else None
        found = tensor if part == "weights" else tensor.grad
        return None if found is None or found.is_sparse else piece_of(found)

    def _serve(self, reader: int) -> None:
        while (request := self._team.receive(reader, PATIENCE_FOR_WORK)) is not None:
            answer: Piece | str | None
            try:
                piece = self._piece(*request)
                answer = piece and piece.to_send()
            except Exception as error:
                answer = describe(error)
            self._team.send(reader, answer)
