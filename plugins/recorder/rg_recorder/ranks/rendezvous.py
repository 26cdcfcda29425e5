"""Finds the ranks that record into one folder, through the job's key-value store.

Not every rank need come: with whole weights, a job may record on one rank alone. So each rank
announces itself and waits. The last to arrive, or the first to tire of waiting, writes down who is
present, and that list holds for all.
"""

import datetime
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import distributed

from rgcore.base.console import note
from rgcore.base.errors import InputError, first_line

from .group import TIMEOUT, Group, RankLostError

# In seconds, for a model that is not sharded.
WAIT_OF_RANK_ZERO = 10.0
WAIT_OF_OTHERS = 120.0


class _Arrival(NamedTuple):
    """What a rank announces."""

    folder: str
    first_holder: int  # of its model's shards, whose folder it takes; itself if there are none


def rendezvous(folder: str, holders: Sequence[int]) -> Group | None:
    """The group of the ranks that record into this folder. None if they go on without this rank.

    `holders` are the ranks that the model is sharded over. All of them must come.
    """
    rank = distributed.get_rank()
    arrival = _Arrival(folder, min(holders, default=rank))
    kind = "sharded" if holders else "whole"
    store = _prefixed(f"rgcore/{kind}", distributed.distributed_c10d._get_default_store())

    # A rank that is too late for one round tries the next, unless its folder has been taken.
    while True:
        # The rounds are counted in the store, which may outlive a restart of the processes.
        round_store = _prefixed(str(store.add(f"calls/{rank}", 1)), store)
        present = _roll_call(round_store, arrival, _wait_of(rank, holders))
        folders = {
            other: present.get(theirs.first_holder, theirs).folder
            for other, theirs in present.items()
        }
        if rank in present:
            break
        if folder in folders.values() and not holders:
            return None

    ranks = sorted(other for other in folders if folders[other] == folders[rank])
    absent = sorted(set(holders) - set(ranks))
    if absent:
        raise InputError(
            f"This model is sharded, so every rank must make a recorder. Rank {absent[0]} has not."
        )
    if len(present) < distributed.get_world_size() and rank == ranks[0]:
        note(f"{len(present)} of {distributed.get_world_size()} ranks came to record {folder}.")
    return _connect(round_store, ranks, rank, needs_all=bool(holders))


def _wait_of(rank: int, holders: Sequence[int]) -> float:
    if holders:
        return TIMEOUT
    return WAIT_OF_RANK_ZERO if rank == 0 else WAIT_OF_OTHERS


def _prefixed(prefix: str, store: Any) -> Any:
    return distributed.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _roll_call(store: Any, own: _Arrival, wait: float) -> dict[int, _Arrival]:
    """Announce this rank, and return the ranks that are present in this round."""
    world_size = distributed.get_world_size()
    deadline = time.monotonic() + wait
    store.set(f"rank/{distributed.get_rank()}", json.dumps(own))
    is_last = store.add("arrived", 1) == world_size

    pause = 0.002
    while not store.check(["present"]):
        if is_last or time.monotonic() > deadline:
            here = [rank for rank in range(world_size) if store.check([f"rank/{rank}"])]
            arrivals = [(rank, json.loads(store.get(f"rank/{rank}"))) for rank in here]
            store.compare_set("present", "", json.dumps(arrivals))  # the first to write decides
        else:
            pause = min(2 * pause, 0.2)
            time.sleep(pause)
    return {rank: _Arrival(*arrival) for rank, arrival in json.loads(store.get("present"))}


def _connect(store: Any, ranks: list[int], rank: int, needs_all: bool) -> Group | None:
    """If gloo fails and the weights are whole, the first of the ranks records alone."""
    alone = Group([rank], 0, gloo=None)
    if len(ranks) == 1:
        return alone

    group_rank = ranks.index(rank)
    timeout = datetime.timedelta(seconds=WAIT_OF_OTHERS)
    try:
        group_store = _prefixed(f"group/{ranks[0]}", store)
        gloo = distributed.ProcessGroupGloo(group_store, group_rank, len(ranks), timeout)
    except RuntimeError as error:
        cause = f"gloo cannot connect the ranks (is GLOO_SOCKET_IFNAME set?): {first_line(error)}"
        if needs_all:
            raise RankLostError(cause) from None
        if group_rank != 0:
            return None
        note(f"Warning: rank {rank} records alone, since {cause}")
        return alone
    return Group(ranks, group_rank, gloo)
