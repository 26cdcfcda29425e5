"""Which nulls a spectrum meets, and how many draws of each it gets."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..base.errors import PluginError
from ..contracts.analysis import Null, Spectrum, Unavailable
from ..kernels.matrices import Matrix, Pair
from ..plugin.options import Component
from . import verdicts
from .factored import FactoredPair
from .groups import independent_groups
from .rows import NullTest, Sample

MAX_DRAWS = 8
WORK_FOR_DRAWS = 2**27  # in multiply-adds
MIN_BLOCKS = 1.5  # a lower count of groups is that of a dense matrix

Compute = Callable[[Spectrum, Pair], np.ndarray | Unavailable]


class Measured(NamedTuple):
    """A spectrum, and its sample of one matrix at one step."""

    chosen: Component
    spectrum: Spectrum
    sample: Sample


def applies(chosen: Component, null: Null, spectrum: Spectrum, pair: Pair) -> bool:
    """Whether noise would pass this null. A spectrum that meets none is inconclusive."""
    if spectrum.subject not in null.subjects:
        return False
    name = chosen.use.rpartition(":")[2]
    if spectrum.reads:
        # A published tensor may be anything, such as a Gram matrix, whose signs are not free.
        return name in spectrum.nulls
    if isinstance(pair, FactoredPair):
        # A null need not derive from `Null`, so it may lack the attribute.
        return getattr(null, "redraws_factors", False) and pair.is_adapter
    return True


def add_draws(
    chosen: Component,
    null: Null,
    pair: Pair,
    members: Sequence[Measured],
    count: int | Literal["auto"],
    compute: Compute,
) -> None:
    """Give the samples their draws of one null. The spectra of a pair share each random copy."""
    members = [each for each in members if applies(chosen, null, each.spectrum, pair)]
    planned = _usual_count(pair.after) if count == "auto" else count
    limit = MAX_DRAWS if count == "auto" else count
    for index in range(limit):
        members = [each for each in members if _has_values(each.sample)]
        if index >= planned:
            members = [each for each in members if _is_doubtful(each, chosen.label)]
        drawn = None
        for member in members:
            try:
                drawn = drawn or chosen.call(null.draw, pair, index)
                values = member.chosen.call(compute, member.spectrum, drawn)
            except PluginError as error:
                member.sample.values = Unavailable("error", str(error))
                continue
            _keep(member, chosen.label, values, pair, drawn)


def compare(sample: Sample, spectrum: Spectrum, null: str, alphas: list[float]) -> NullTest:
    """How a sample that has values stands to its draws of that null, which have those alphas."""
    assert not isinstance(sample.values, Unavailable)
    two_sided = spectrum.subject == "flow"
    groups = sample.groups.get(null, 1.0)
    return verdicts.null_test(sample.values, sample.draws[null], alphas, two_sided, groups)


def _usual_count(matrix: Matrix) -> int:
    """A large spectrum scatters little, so one draw places it; a small one is cheap."""
    work = matrix.rows**2 * (matrix.columns + 2 * matrix.rows)
    return int(min(MAX_DRAWS, max(1, WORK_FOR_DRAWS // work)))


def _has_values(sample: Sample) -> bool:
    return not isinstance(sample.values, Unavailable) and len(sample.values) > 0


def _is_doubtful(member: Measured, null: str) -> bool:
    values = member.sample.values
    if null not in member.sample.draws or isinstance(values, Unavailable):
        return False
    if not np.isfinite(values).all():
        return False
    return verdicts.peak_is_doubtful(compare(member.sample, member.spectrum, null, []))


def _keep(
    member: Measured, null: str, values: np.ndarray | Unavailable, pair: Pair, drawn: Pair
) -> None:
    """Add one draw's values to the sample, unless they can test nothing."""
    sample = member.sample
    assert not isinstance(sample.values, Unavailable)
    if isinstance(values, Unavailable) or not np.isfinite(values).all():
        return
    if verdicts.unchanged(sample.values, values):
        return
    if null not in sample.draws and not isinstance(pair, FactoredPair):
        groups = _groups(member.spectrum, drawn)
        if member.spectrum.subject == "flow":
            groups = max(groups, pair.shared(_blocks_of_a_flow))
        if groups > 1:
            sample.groups[null] = groups
    sample.draws.setdefault(null, []).append(values)


def _groups(spectrum: Spectrum, drawn: Pair) -> float:
    """It is counted in the draw, since a null may keep the real matrix's blocks or mix them."""
    if spectrum.subject == "weights":
        matrix = drawn.after
    elif spectrum.subject == "gradient":
        matrix = drawn.gradient
    else:
        matrix = drawn.update
    return independent_groups(matrix, drawn.rng("groups"))


def _blocks_of_a_flow(pair: Pair) -> float:
    """A flow falls into blocks if the weights and the update both do.

    Its nulls mix the blocks, so the draws cannot show how widely the real spectrum scatters.
    """
    of_weights = independent_groups(pair.before, pair.rng("groups"))
    if of_weights < MIN_BLOCKS:
        return 1.0
    return min(of_weights, independent_groups(pair.update, pair.rng("groups")))
