"""Messages between the ranks that share one recording.

They go over a gloo group of the recorder's own, on the CPU. So nothing that goes wrong here can put
the job's collectives out of step, and a wait that is too long is an error that can be caught.
"""

import datetime
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from rgcore.base.errors import InputError, RgError, describe

from ..failures import show_traceback

T = TypeVar("T")

# In seconds.
TIMEOUT = 300.0  # for a rank that has nothing long to do; half of what NCCL gives the job's own
RANK_ZERO_TIMEOUT = 1800.0  # a job may have rank 0 evaluate or save alone
WORK_TIMEOUT = 4 * 3600.0  # for a rank that is analysing or writing


class RankError(RgError):
    """A failure whose message already says on which rank it happened."""


class RankLostError(RankError):
    """A rank has gone, or does not answer."""


class Group:
    """The ranks of one recording. Any value that can be pickled can be sent."""

    def __init__(self, global_ranks: Sequence[int], rank: int, gloo: Any) -> None:
        self.global_ranks = global_ranks
        self.rank = rank
        self.size = len(global_ranks)
        self.others = [other for other in range(self.size) if other != rank]
        self._gloo = gloo  # None once this rank has left
        self._why_left = "this rank has left the recording"

    @property
    def has_left(self) -> bool:
        return self._gloo is None

    def barrier(self, purpose: str, failure: RgError | None = None) -> None:
        """Wait for every rank. All raise if one brings a failure, or has another purpose."""
        timeout = TIMEOUT if self.rank == 0 else RANK_ZERO_TIMEOUT
        arrivals = self.gather((purpose, failure), timeout)

        failures = [theirs for _, theirs in arrivals if theirs is not None]
        for rank, (their_purpose, _) in enumerate(arrivals):
            if their_purpose != purpose:
                ours = f"rank {self.global_ranks[0]} is at {purpose}"
                other = f"rank {self.global_ranks[rank]} at {their_purpose}"
                failures.append(RankError(f"{ours}, and {other}"))

        first = self.broadcast(failures[0] if failures else None, timeout)
        if first is not None:
            raise first

    def gather(self, value: Any, timeout: float = TIMEOUT) -> list[Any]:
        """Rank 0 gets every rank's value, and the others an empty list."""
        if self.rank == 0:
            return [value] + [self.recv(other, timeout) for other in self.others]
        self.send(0, value, timeout)
        return []

    def broadcast(self, value: T, timeout: float = TIMEOUT) -> T:
        """Every rank gets the value of rank 0."""
        if self.rank != 0:
            return self.recv(0, timeout)
        for other in self.others:
            self.send(other, value, timeout)
        return value

    def send(self, other: int, value: Any, timeout: float = TIMEOUT) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self._transfer("send", other, torch.tensor([len(data)]), timeout)
        self._transfer("send", other, data, timeout)

    def recv(self, other: int, timeout: float = TIMEOUT) -> Any:
        size = torch.zeros(1, dtype=torch.int64)
        self._transfer("recv", other, size, timeout)
        data = torch.empty(int(size), dtype=torch.uint8)
        self._transfer("recv", other, data, timeout)
        return pickle.loads(data.numpy().data)

    def sendable(self, error: Exception) -> RgError:
        """This rank's error in a form that can be pickled, and that says where it happened."""
        if isinstance(error, RankError):
            return error
        show_traceback(error)
        if isinstance(error, InputError):
            return InputError(str(error))
        return RankError(f"on rank {self.global_ranks[self.rank]}, {describe(error)}")

    def leave(self) -> None:
        """Close the connections, so that whoever waits for this rank stops waiting."""
        self._gloo = None

    def _transfer(self, direction: str, other: int, tensor: torch.Tensor, timeout: float) -> None:
        if self.has_left:
            raise RankLostError(self._why_left)
        limit = datetime.timedelta(seconds=timeout)
        try:
            # No variable may hold the gloo group, or a traceback would keep its connections open.
            getattr(self._gloo, direction)([tensor], other, 0).wait(limit)
        except RuntimeError:
            self.leave()
            self._why_left = f"rank {self.global_ranks[other]} has left, or does not answer"
            raise RankLostError(self._why_left) from None
