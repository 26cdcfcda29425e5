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
    """Give each factor orthonormal columns. An error names the factor."""
    multipliers = getattr(retraction, "multipliers", None)
    if multipliers:
        # The quick route comes first, and leaves the factors that need the retraction itself.
        remaining: dict[str, Tensor] = {}
        for group in _grouped(factors, lambda factor: (factor.shape[1], factor.dtype)):
            remaining.update(_multiply(group, multipliers))
        factors = remaining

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
    shares = _shares(factors)
    if not shares:
        return _multiply_stacked(factors, multipliers)
    remaining: dict[str, Tensor] = {}
    for left_over in map_over_cores(lambda share: _multiply_each(share, multipliers), shares):
        remaining.update(left_over)
    return remaining


def _shares(factors: Factors) -> list[Factors]:
    """One for each core, if the factors are large, on the CPU, and divide evenly."""
    first = next(iter(factors.values()))
    sizes = {name: factor.numel() for name, factor in factors.items()}
    rank = first.shape[1]
    are_large = sum(sizes.values()) * rank >= WORTH_ITS_OWN_CALLS * len(sizes)
    if not (are_large and first.is_cpu and first.dtype == torch.float32):
        return []

    by_size = sorted(sizes, key=lambda name: sizes[name])
    cores = core_count()
    shares = [by_size[core::cores] for core in range(cores)]
    loads = [sum(sizes[name] for name in share) for share in shares]
    if min(loads) < MIN_BALANCE * max(loads):
        return []
    return [{name: factors[name] for name in share} for share in shares]


def _multiply_stacked(factors: Factors, multipliers: Multipliers) -> Factors:
    """For small factors, where the number of calls is the cost: one product for each shape."""
    stacked = list(stacks(factors))
    grams = torch.cat([stack.mT @ stack for _, stack in stacked])  # [factors, rank, rank]
    found = multipliers(grams)
    if found is None:
        return factors

    targets: list[Tensor] = []
    products: list[Tensor] = []
    by_shape = found.split([len(names) for names, _ in stacked])
    for (names, stack), own in zip(stacked, by_shape, strict=True):
        targets.extend(factors[name] for name in names)
        if len(stack) > 1:
            products.extend(torch.bmm(stack, own).unbind())
        else:
            products.append(times_transpose(stack[0], own[0].T))
    torch._foreach_copy_(targets, products)
    return {}


def _multiply_each(factors: Factors, multipliers: Multipliers) -> Factors:
    """For factors so large that copying them into a stack costs more than it saves."""
    found = multipliers(torch.stack([factor.T @ factor for factor in factors.values()]))
    if found is None:
        return factors
    for factor, transposed in zip(factors.values(), found.mT.unbind(), strict=True):
        factor.copy_(times_transpose(factor, transposed))
    return {}
