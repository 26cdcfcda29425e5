"""A sampler that is made of one on each rank, each with its share of the matrices.

Rank 0 sends a `Call` to the other ranks, makes the same call itself, and gathers the replies. A
reply is the call's result, or its error.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from rgcore import MatrixRef
from rgcore.base.errors import RgError
from rgcore.seams.writer import Snapshot, tensor_names

from ..defaults import work_of
from ..fingerprints import Fingerprint
from ..planning import Plan
from ..sampler import Findings, Moment, Sampler
from .group import WORK_TIMEOUT, Group, RankLostError

Shares = dict[int, list[MatrixRef]]  # by rank; those without any matrix are left out, but for 0


class Call(NamedTuple):
    """A method of `HelpingSampler` to run, and its arguments."""

    method: str
    arguments: tuple[Any, ...]


def divide(matrices: Sequence[MatrixRef], count: int) -> Shares:
    """Cut the matrices into runs of about equal work. Neighbours may share a tensor."""
    works = [work_of(matrix) for matrix in matrices]
    total = sum(works)
    shares: Shares = {0: []}
    for matrix, work, end in zip(matrices, works, itertools.accumulate(works), strict=True):
        # The rank in whose part of the total the middle of this matrix's work lies.
        rank = count * (2 * end - work) // (2 * total)
        shares.setdefault(rank, []).append(matrix)
    return shares


def _attempt(group: Group, method: Callable[..., Any], *arguments: Any) -> Any:
    """The method's result or its error, so that this rank stays in step with the others."""
    try:
        return method(*arguments)
    except RankLostError:
        raise
    except Exception as error:
        return group.sendable(error)


class HelpingSampler(Sampler):
    """The sampler of any rank but 0."""

    def __init__(self, model: nn.Module, plan: Plan, group: Group) -> None:
        super().__init__(model, plan)
        self._group = group
        self.has_failed = False

    def answer(self, call: Call) -> None:
        reply = _attempt(self._group, getattr(self, call.method), *call.arguments)
        if isinstance(reply, RgError):
            self.has_failed = True
        self._group.send(0, reply, WORK_TIMEOUT)

    def copy_share(self, moment: Moment, with_published: bool) -> None:
        """Like `copy`, but the copies are not sent back. Only rank 0 stores captures."""
        self.copy(moment, with_captures=False, with_published=with_published)

    def restore_from(self, step: int, copies: Snapshot) -> None:
        self._observer.keep(step, copies)

    def lend_shards(self) -> None:
        """Serve a reading in which this rank needs nothing itself."""
        with self._weights.reading():
            pass


class LeadingSampler(Sampler):
    """The sampler of rank 0. To a session, it looks as if it had all the matrices."""

    def __init__(self, model: nn.Module, plan: Plan, group: Group, shares: Shares) -> None:
        super().__init__(model, plan)
        self._group = group
        self._shares = shares
        self._own = Sampler(model, plan)

    def copy(self, moment: Moment, with_captures: bool, with_published: bool) -> Snapshot:
        self._call_others("copy_share", moment, with_published)
        return self._gather(self._own.copy, moment, with_captures, with_published)[0]

    def fingerprint(self, moment: Moment) -> Fingerprint:
        return Fingerprint.joined(self._on_every_rank("fingerprint", moment))

    def keep(self, moment: Moment, step: int) -> None:
        self._on_every_rank("keep", moment, step)

    def sample(self, moment: Moment, step: int, analyse: bool) -> Findings:
        return Findings.joined(self._on_every_rank("sample", moment, step, analyse))

    def discard(self, moment: Moment) -> None:
        self._on_every_rank("discard", moment)

    def rewind(self, last: int) -> None:
        self._on_every_rank("rewind", last)

    def restore(self, step: int, read: Callable[[list[str]], Snapshot]) -> None:
        if step in self._observer.kept:
            return
        # One share at a time, so that rank 0 never holds the whole step.
        for rank, share in self._shares.items():
            if rank == 0:
                self._own.restore(step, read)
                continue
            self._group.send(rank, Call("restore_from", (step, read(tensor_names(share)))))
            _raise_first_error([self._group.recv(rank, WORK_TIMEOUT)])

    def state(self) -> dict[str, Tensor]:
        if self._group.has_left:  # the job has failed, and its weights are not sharded
            return self._own.state()
        self._call_others("lend_shards")
        return self._gather(self._own.state)[0]

    def _on_every_rank(self, method: str, *arguments: Any) -> list[Any]:
        self._call_others(method, *arguments)
        return self._gather(getattr(self._own, method), *arguments)

    def _call_others(self, method: str, *arguments: Any) -> None:
        self._group.broadcast(Call(method, arguments), WORK_TIMEOUT)

    def _gather(self, own_method: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Do this rank's part of a call, and return every rank's result."""
        own = _attempt(self._group, own_method, *arguments)
        replies = self._group.gather(own, WORK_TIMEOUT)
        _raise_first_error(replies)
        return replies


def _raise_first_error(replies: Sequence[Any]) -> None:
    errors = [reply for reply in replies if isinstance(reply, RgError)]
    if errors:
        raise errors[0]
