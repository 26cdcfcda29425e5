"""The checks that a matrix passes before any spectrum sees it, so that none has to make them."""

import math

from ..contracts.analysis import Spectrum, Unavailable
from ..kernels.matrices import Pair
from .rows import Sample

# Rounding spoils a flow's largest values, but only the smallest of an update's own spectrum. So the
# spectrum of an update may hold this many times as much rounding as a flow.
UPDATE_TOLERANCE = 5


def screen(
    pair: Pair, spectrum: Spectrum, sample: Sample, max_rounding: float
) -> Unavailable | None:
    """Why the spectrum cannot be computed from this pair, or None if it can.

    If the spectrum compares two steps, the sample also gets the column `rounding_share`.
    """
    inputs = [pair.after]
    if spectrum.lag:
        inputs.append(pair.before)
    if spectrum.needs_gradient:
        if not hasattr(pair, "gradient"):
            return Unavailable("degenerate", "the matrix had no gradient at this step")
        inputs.append(pair.gradient)

    if not all(math.isfinite(matrix.norm) for matrix in inputs):
        return Unavailable("non-finite", "the matrix holds NaN or infinity")
    if not spectrum.lag:
        return None
    if pair.update.norm == 0:
        return Unavailable("degenerate", "the matrix did not change")

    share = pair.rounding / pair.update.norm
    sample.columns["rounding_share"] = share
    limit = max_rounding
    if spectrum.subject == "update":
        limit *= UPDATE_TOLERANCE
    if share > limit:
        return _below_precision(pair, share, limit)
    return None


def _below_precision(pair: Pair, share: float, limit: float) -> Unavailable:
    remedy = "compare steps further apart (lag)"
    if pair.quantisation:
        remedy += ", or weights that are not quantised"
    elif pair.before.is_coarse or pair.after.is_coarse:
        remedy += ", or keep float32 weights"
    return Unavailable(
        "below-precision",
        f"rounding is about {share:.1%} of the update, and {limit:.2%} is allowed; {remedy}",
    )
