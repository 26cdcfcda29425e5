"""The ranks that share one recording, and their messages.

They talk on the CPU, over a gloo group of their own. So nothing that goes wrong here can put the
job's own collectives out of step, and a wait that is too long is an error that can be caught.
"""

import datetime
import json
import os
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from rgcore.base.console import note
from rgcore.base.errors import InputError, RgError, describe, first_line

T = TypeVar("T")
# In seconds. With whole weights, a job may record on one rank alone, so the others may never come.
WAIT_OF_RANK_ZERO, WAIT_OF_OTHERS = 10.0, 120.0
PATIENCE = 300.0  # for a rank that has nothing long to do; half of what NCCL gives the job's own
PATIENCE_FOR_LEADER = 1800.0  # a job may have rank 0 evaluate or save alone
PATIENCE_FOR_WORK = 4 * 3600.0


class TeamLostError(RgError):
    """A rank has gone, or does not answer."""


class Team:
    """Members are numbered from 0, which leads. With one member, no method talks to anything.

    A member that meets a problem does no further work, but stays in the conversation until
    `settle` has told the others.
    """

    def __init__(self, ranks: Sequence[int] = (0,), member: int = 0, group: Any = None) -> None:
        self.ranks, self.member, self._group = ranks, member, group
        self.size, self.leads = len(ranks), member == 0
        self.others = [other for other in range(self.size) if other != member]
        self.problem: RgError | None = None

    def attempt(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """None if it fails, or if this member has a problem already."""
        if self.problem is not None:
            return None
        try:
            return work(*arguments)
        except TeamLostError:
            raise
        except Exception as error:
            if os.environ.get("RG_TRACEBACK"):
                traceback.print_exception(error)
            where = f"on rank {self.ranks[self.member]}, " if self.size > 1 else ""
            is_input = isinstance(error, InputError)
            self.problem = InputError(str(error)) if is_input else RgError(where + describe(error))
            return None

    def settle(self, purpose: str, patience: float = PATIENCE) -> None:
        """Wait for all. If any has a problem or has come for another purpose, all raise."""
        patience = patience if self.leads else max(patience, PATIENCE_FOR_LEADER)
        reports = self.gather((self.problem, purpose), patience)
        problems = [problem for problem, _ in reports if problem is not None]
        problems += [
            RgError(f"rank {self.ranks[0]} is at {purpose}, and rank {rank} at {theirs}")
            for rank, (_, theirs) in zip(self.ranks, reports, strict=False)
            if theirs != purpose
        ]
        if problem := self.broadcast(next(iter(problems), None), patience):
            raise problem

    def gather(self, value: Any, patience: float = PATIENCE) -> list[Any]:
        """The leader gets every member's value, and the others an empty list."""
        if self.leads:
            return [value, *(self.receive(other, patience) for other in self.others)]
        self.send(0, value, patience)
        return []

    def broadcast(self, value: T, patience: float = PATIENCE) -> T:
        """The leader's value."""
        if not self.leads:
            return self.receive(0, patience)
        for other in self.others:
            self.send(other, value, patience)
        return value

    def send(self, other: int, value: Any, patience: float = PATIENCE) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for tensor in (torch.tensor([len(data)]), data):
            self._transfer("send", other, tensor, patience)

    def receive(self, other: int, patience: float = PATIENCE) -> Any:
        self._transfer("recv", other, size := torch.zeros(1, dtype=torch.int64), patience)
        self._transfer("recv", other, data := torch.empty(int(size), dtype=torch.uint8), patience)
        return pickle.loads(data.numpy().data)

    def leave(self) -> None:
        """Close the connections, so that whoever waits for this member stops waiting."""
        self._group = None

    def _transfer(self, way: str, other: int, tensor: torch.Tensor, patience: float) -> None:
        try:
            limit = datetime.timedelta(seconds=patience)
            getattr(self._group, way)([tensor], other, 0).wait(limit)
        except RuntimeError:
            self.leave()
            raise TeamLostError(f"rank {self.ranks[other]} has left, or does not answer") from None


def meet(folder: str, holders: Sequence[int]) -> Team | None:
    """The team of the ranks that record into this folder. None if they go on without this one.

    `holders` are the ranks that the model is sharded over. All of them must come, and they
    take the folder of the first.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return Team()
    rank, kind = distributed.get_rank(), "sharded" if holders else "whole"
    wait = PATIENCE if holders else WAIT_OF_OTHERS if rank else WAIT_OF_RANK_ZERO
    store = _part_of(f"rgcore/{kind}", distributed.distributed_c10d._get_default_store())
    while True:
        # Counted in the store, which may outlive a restart of the processes.
        room = _part_of(str(store.add(f"calls/{rank}", 1)), store)
        present = _roll_call(room, (folder, min(holders, default=rank)), wait)
        folders = {
            each: present.get(first, present[each])[0] for each, (_, first) in present.items()
        }
        if rank in present:
            break
        if folder in folders.values() and not holders:
            return None  # it has come too late
    ranks = sorted(each for each in folders if folders[each] == folders[rank])
    if absent := sorted(set(holders) - set(ranks)):
        raise InputError(
            f"This model is sharded, so every rank must make a recorder. Rank {absent[0]} has not."
        )
    if len(present) < distributed.get_world_size() and rank == ranks[0]:
        note(f"{len(present)} of {distributed.get_world_size()} ranks came to record {folder}.")
    return _connect(room, ranks, rank, bool(holders))


def _part_of(prefix: str, store: Any) -> Any:
    return distributed.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _roll_call(room: Any, own: tuple[str, int], wait: float) -> dict[int, tuple[str, int]]:
    """What each rank said that came before the first had waited long enough."""
    count, deadline = distributed.get_world_size(), time.monotonic() + wait
    room.set(f"rank/{distributed.get_rank()}", json.dumps(own))
    is_last, pause = room.add("arrived", 1) == count, 0.002
    while not room.check(["present"]):
        if is_last or time.monotonic() > deadline:
            here = (rank for rank in range(count) if room.check([f"rank/{rank}"]))
            said = [(rank, json.loads(room.get(f"rank/{rank}"))) for rank in here]
            room.compare_set("present", "", json.dumps(said))  # the first to write it decides
        else:
            time.sleep(pause := min(2 * pause, 0.2))
    return dict(json.loads(room.get("present")))


def _connect(room: Any, ranks: list[int], rank: int, needs_all: bool) -> Team | None:
    member, limit = ranks.index(rank), datetime.timedelta(seconds=WAIT_OF_OTHERS)
    if len(ranks) > 1:
        try:
            store = _part_of(f"team/{ranks[0]}", room)
            group = distributed.ProcessGroupGloo(store, member, len(ranks), limit)
        except RuntimeError as error:
            cause = (
                f"gloo cannot connect the ranks (is GLOO_SOCKET_IFNAME set?): {first_line(error)}"
            )
            if needs_all:
                raise TeamLostError(cause) from None
            if member:
                return None
            note(f"Warning: rank {rank} records alone, since {cause}")
        else:
            return Team(ranks, member, group)
    return Team([rank])
