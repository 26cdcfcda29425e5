"""Reads a model whose weights, gradients or masters may be spread over the ranks.

The ranks take turns. The one whose turn it is asks for one tensor at a time, and the others send
their pieces of it. It ends its turn whatever happens, so a read that fails leaves nobody waiting.
"""

import contextlib
import sys
from collections.abc import Iterator

from torch import Tensor, nn

from rg_inspect.modules import is_sharded
from rg_inspect.shards import Piece, assemble, holders, local_values
from rgcore import Checkpoint
from rgcore.base.errors import RgError, describe

from ..fingerprints import digest_of
from ..optimizers import JobOptimizers
from ..weights import ModelWeights, Part
from .group import WORK_TIMEOUT, Group

_REPLICA_ENTRIES = 64  # of each tensor, to tell replicas from other weights
_END_OF_TURN = None


def shard_holders(model: nn.Module) -> list[int]:
    """The global ranks that the model is sharded over, if it is.

    FSDP keeps gathered copies after a forward pass alone. They go here, as in `state_dict()`.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp:
        for layer in model.modules():
            if isinstance(layer, fsdp.FSDPModule):
                layer.reshard()

    ranks: set[int] = set()
    for parameter in model.parameters():
        if is_sharded(parameter):
            ranks.update(holders(parameter))
    return sorted(ranks)


class GatheredWeights(ModelWeights):
    """Every rank must enter `reading()` together, and only the `readers` may read inside it."""

    def __init__(
        self, group: Group, model: nn.Module, checkpoint: Checkpoint, optimizers: JobOptimizers
    ) -> None:
        super().__init__(model, checkpoint, optimizers)
        self._group = group
        self.readers = [0]

    def replica_digest(self) -> int:
        """A digest of a few entries of each parameter that is not sharded."""
        probes = []
        for name, find in self._finders.items():
            tensor = find()
            if isinstance(tensor, nn.Parameter) and not is_sharded(tensor):
                flat = local_values(tensor).flatten()
                stride = len(flat) // _REPLICA_ENTRIES + 1
                probes.append((name, flat[::stride].clone()))
        return digest_of(probes)

    @contextlib.contextmanager
    def reading(self) -> Iterator[bool]:
        """Serve the readers before this rank, take this rank's turn, and serve those after it."""
        rank = self._group.rank
        failure = None
        has_moved = False

        with contextlib.ExitStack() as stack:
            try:
                has_moved = stack.enter_context(super().reading())
            except Exception as error:
                failure = error

            self._serve([reader for reader in self.readers if reader < rank])
            if failure is None:
                try:
                    yield has_moved
                except Exception as error:
                    failure = error
            if rank in self.readers:
                for other in self._group.others:
                    self._group.send(other, _END_OF_TURN, WORK_TIMEOUT)
            self._last_read = None
            self._serve([reader for reader in self.readers if reader > rank])

        if failure is not None:
            raise failure

    def _whole(self, part: Part, name: str) -> Tensor | None:
        tensor = self._finders[name]()
        own = self._piece(part, name)
        pieces = [own]

        has_all = own is not None and not own.index
        may_be_spread = part == "master" or is_sharded(tensor)  # ZeRO shards only the masters
        if may_be_spread and not has_all:
            pieces += self._pieces_of_others(part, name)
        return assemble(tensor.shape, pieces)

    def _pieces_of_others(self, part: Part, name: str) -> list[Piece | None]:
        for other in self._group.others:
            self._group.send(other, (part, name))
        answers = [self._group.recv(other) for other in self._group.others]

        for answer in answers:
            if isinstance(answer, str):
                raise RgError(f"another rank could not read {name}: {answer}")
        return answers

    def _serve(self, readers: list[int]) -> None:
        """Answer each of these ranks until it ends its turn."""
        for reader in readers:
            while True:
                request = self._group.recv(reader, WORK_TIMEOUT)
                if request is _END_OF_TURN:
                    break
                self._group.send(reader, self._answer(*request))

    def _answer(self, part: Part, name: str) -> Piece | str | None:
        """This rank's piece, None if it has none, or the text of its failure."""
        try:
            piece = self._piece(part, name)
            return None if piece is None else piece.to_send()
        except Exception as error:
            return describe(error)
