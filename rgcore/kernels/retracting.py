"""Applies a retraction to a model's factors, in as few calls and passes as the device allows."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import RgError
from ..plugin.training import Retraction, RetractionError
from .products import times_transpose
from .threads import core_count, map_over_cores, numpy_threads

WORTH_ITS_OWN_CALLS = 2**21  # multiply-adds in the product with one factor
MIN_BALANCE = 0.6  # the lightest core's share over the heaviest's
Factors = Mapping[str, Tensor]
Multipliers = Callable[[Tensor], Tensor | None]


def stacks(factors: Factors) -> Iterator[tuple[list[str], Tensor]]:
    """The factors of each shape, with their names."""
    for group in _grouped(factors, lambda factor: factor.shape):
        yield list(group), torch.stack(list(group.values()))


def retract_in_place(factors: Factors, retraction: Retraction) -> None:
    """An error names the factor."""
    Retractor(retraction)(factors)


class Retractor:
    """The same for every step of a run. It plans again only if the factors have moved in memory."""

    def __init__(self, retraction: Retraction) -> None:
        self._retraction = retraction
        self._planned_for: list[Any] = []
        self._routes: list[Callable[[], Factors]] = []

    @torch.no_grad()
    def __call__(self, factors: Factors) -> None:
        if multipliers := getattr(self._retraction, "multipliers", None):
            places = [(name, f.data_ptr(), f.shape, f.stride()) for name, f in factors.items()]
            if places != self._planned_for:
                ranks = _grouped(factors, lambda factor: (factor.shape[1], factor.dtype))
                self._routes = [_route(group, multipliers) for group in ranks]
                self._planned_for = places
            factors = {name: f for route in self._routes for name, f in route().items()}
        for names, stack in stacks(factors):
            try:
                retracted = self._retraction(stack)
            except RetractionError as error:
                raise RgError(f"The factor {names[error.index]} {error.reason}.") from error
            torch._foreach_copy_([factors[name] for name in names], retracted.unbind())


def _grouped(factors: Factors, key: Callable[[Tensor], Hashable]) -> list[Factors]:
    groups: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
    for name, factor in factors.items():
        groups[key(factor)][name] = factor
    return list(groups.values())


def _route(factors: Factors, multipliers: Multipliers) -> Callable[[], Factors]:
    """A call that multiplies factors of one rank, and returns those that had no multiplier."""
    shares = [_Share(share, multipliers) for share in _shares(factors)]

    def over_cores() -> Factors:
        with numpy_threads(1):
            left = map_over_cores(_Share.multiply, shares)
        return {name: factor for share in left for name, factor in share.items()}

    return over_cores if shares else functools.partial(_multiply_stacked, factors, multipliers)


def _shares(factors: Factors) -> list[Factors]:
    """One for each core, if the factors are large, on the CPU, and divide evenly."""
    first, sizes = next(iter(factors.values())), {n: f.numel() for n, f in factors.items()}
    large = sum(sizes.values()) * first.shape[1] >= WORTH_ITS_OWN_CALLS * len(sizes)
    if not (large and first.is_cpu and first.dtype == torch.float32):
        return []
    ordered, cores = sorted(sizes, key=sizes.__getitem__), core_count()
    shares = [ordered[core::cores] for core in range(cores)]
    loads = [sum(map(sizes.__getitem__, share)) for share in shares]
    if min(loads) < MIN_BALANCE * max(loads):
        return []
    return [{name: factors[name] for name in share} for share in shares]


def _multiply_stacked(factors: Factors, multipliers: Multipliers) -> Factors:
    names, piles = zip(*stacks(factors), strict=True)
    found = multipliers(torch.cat([pile.mT @ pile for pile in piles]))
    if found is None:
        return factors
    products = (
        torch.bmm(pile, own).unbind() if len(pile) > 1 else [times_transpose(pile[0], own[0].T)]
        for pile, own in zip(piles, found.split(list(map(len, names))), strict=True)
    )
    targets = [factors[name] for group in names for name in group]
    torch._foreach_copy_(targets, [each for product in products for each in product])
    return {}


class _Share:
    """One core's factors, which are too large to be worth stacking."""

    def __init__(self, factors: Factors, multipliers: Multipliers) -> None:
        self._factors, self._multipliers = factors, multipliers
        self._arrays = [factor.numpy(force=True) for factor in factors.values()]

    def multiply(self) -> Factors:
        with np.errstate(all="ignore"):  # a factor that is not finite gets its own error
            grams = np.array([x.T @ x for x in self._arrays])  # numpy sees the symmetry
        found = self._multipliers(torch.from_numpy(grams))
        if found is None:
            return self._factors
        for factor, transposed in zip(self._factors.values(), found.mT.unbind(), strict=True):
            factor.copy_(times_transpose(factor, transposed))
        return {}
