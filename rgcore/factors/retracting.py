"""Applies a retraction to a model's factors, in as few calls and passes as the device allows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor

from ..base.errors import RgError
from ..contracts.training import Retraction, RetractionError
from ..kernels.products import times_transpose
from ..kernels.threads import core_count, map_over_cores

WORTH_ITS_OWN_CALLS = 2**21  # multiply-adds in the product with one factor
MIN_BALANCE = 0.6  # the lightest core's share over the heaviest's
Factors = Mapping[str, Tensor]
Multipliers = Callable[[Tensor], Tensor | None]


def stacks(factors: Factors) -> Iterator[tuple[list[str], Tensor]]:
    """The factors of each shape, with their names."""
    for group in _grouped(factors, lambda factor: factor.shape):
        yield list(group), torch.stack(list(group.values()))


@torch.no_grad()
def retract_in_place(factors: Factors, retraction: Retraction) -> None:
    """An error names the factor."""
    if multipliers := getattr(retraction, "multipliers", None):
        ranks = _grouped(factors, lambda factor: (factor.shape[1], factor.dtype))
        factors = {name: f for group in ranks for name, f in _multiply(group, multipliers).items()}
    for names, stack in stacks(factors):
        try:
            retracted = retraction(stack)
        except RetractionError as error:
            raise RgError(f"The factor {names[error.index]} {error.reason}.") from error
        torch._foreach_copy_([factors[name] for name in names], retracted.unbind())


def _grouped(factors: Factors, key: Callable[[Tensor], Hashable]) -> list[Factors]:
    groups: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)
    for name, factor in factors.items():
        groups[key(factor)][name] = factor
    return list(groups.values())


def _multiply(factors: Factors, multipliers: Multipliers) -> Factors:
    """Multiply factors of one rank in place. Returns those that had no multiplier."""
    if not (shares := _shares(factors)):
        return _multiply_stacked(factors, multipliers)
    left = map_over_cores(lambda share: _multiply_each(share, multipliers), shares)
    return {name: factor for share in left for name, factor in share.items()}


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


def _multiply_each(factors: Factors, multipliers: Multipliers) -> Factors:
    """For factors so large that copying them into a stack costs more than it saves."""
    found = multipliers(torch.stack([factor.T @ factor for factor in factors.values()]))
    if found is None:
        return factors
    for factor, transposed in zip(factors.values(), found.mT.unbind(), strict=True):
        factor.copy_(times_transpose(factor, transposed))
    return {}
