"""What happens to a family's best rate across a key, in words."""

from statistics import fmean

from ...stats.intervals import LEVEL
from ...stats.transfer import STILL_WITHIN, Drift, RateCurve, Shift, Transfer
from ..phrases import some

ALL_DIVERGED = "every rate diverged"
NO_RESULT = "there is no result"  # the run was never planned, or has not ended
NO_SOUND_RATE = "every rate lost a run"


def headline(transfer: Transfer, name: str) -> str:
    """The verdict and the best rates. `name` is the key's last part, such as "width"."""
    tuned = [curve for curve in transfer.curves if curve.best_rate is not None]
    if not tuned:
        return f"{transfer.family} has no best rate at any value of {name}."
    if all(len(curve.settings) == 1 for curve in tuned):
        return (
            f"{transfer.family} was tried at only one learning rate for each value of {name}, so "
            "its best rate is unknown."
        )

    rates = some(f"{curve.best_rate:g} at {name}={curve.value:g}" for curve in tuned)
    if transfer.drift == Drift.STILL:
        return (
            f"The best learning rate of {transfer.family} holds still across {name}: it changes by "
            f"less than a factor of {STILL_WITHIN}. On the grid, the best rate is {rates}."
        )
    if transfer.drift == Drift.MOVES:
        shift = _shift_text(transfer.large_shifts[-1], name)
        return (
            f"The best learning rate of {transfer.family} moves with {name}: {shift}. On the grid, "
            f"the best rate is {rates}."
        )

    opening = f"For {transfer.family}, the best learning rate on the grid is {rates}."
    if transfer.drift == Drift.ONE_SEED:
        return f"{opening} One seed gives no test of whether it holds still."
    if transfer.drift == Drift.UNSETTLED:
        return (
            f"{opening} These runs do not settle whether it holds still: {_doubt(transfer, name)}."
        )
    return f"{opening} It takes a best rate at two values to say whether it holds still."


def _doubt(transfer: Transfer, name: str) -> str:
    """The widest shift that is not shown to be small, and why it may not count as a move."""
    doubtful = [shift for shift in transfer.shifts if not shift.is_small]
    shift = (doubtful or transfer.shifts)[-1]
    text = _shift_text(shift, name)
    if shift.is_large(LEVEL) and not transfer.large_shifts:
        return f"{text}, which could be chance among {transfer.test_count} tests"

    for curve in (shift.start, shift.end):
        place = f"{name}={curve.value:g}"
        if curve.is_coarse:
            return f"{text}, but at {place} the grid is too coarse to locate the best rate"
        if not curve.has_valley and not curve.at_edge:
            return f"{text}, but at {place} the loss is not shown to rise on both sides of the best"
    return text


def _shift_text(shift: Shift, name: str) -> str:
    ratio = shift.factor
    span = f"from {name}={shift.start.value:g} to {name}={shift.end.value:g}"
    if not ratio.n:
        return f"{span}, the rates share no seed"
    text = f"{span} it is multiplied by {_rounded(ratio.mean)}"
    if ratio.low is None and ratio.high is None:
        return text
    if ratio.low is None:
        return f"{text} (at most {_rounded(ratio.high)}, with 95% confidence)"
    if ratio.high is None:
        return f"{text} (at least {_rounded(ratio.low)}, with 95% confidence)"
    return f"{text} (95% confidence interval {_rounded(ratio.low)} to {_rounded(ratio.high)})"


def _rounded(factor: float | None) -> str:
    """To two digits, as 390 rather than 3.9e+02."""
    two_digits = float(f"{factor:.2g}")
    return f"{two_digits:g}"


def details(transfer: Transfer, name: str) -> list[str]:
    """The price of tuning at the smallest value, the edges of the grid, and the gaps in it."""
    told = []
    if transfer.shifts:
        told += _price(transfer.shifts[-1], name)

    curves = [curve for curve in transfer.curves if curve.seed_optima]
    at_edge = [curve for curve in curves if curve.may_be_lower or curve.may_be_higher]
    edges = [f"{name}={curve.value:g}" for curve in at_edge]
    if edges:
        told.append(
            f"At {some(edges)}, the best rate of some seed is at the edge of the grid, so a "
            "better rate may lie beyond it."
        )

    for curve in transfer.curves:
        gap = gap_in(curve, transfer)
        if gap:
            told.append(f"At {name}={curve.value:g}, {gap}.")
    return told


def _price(shift: Shift, name: str) -> list[str]:
    rate = shift.start.best_rate
    if rate is None or rate == shift.end.best_rate or rate not in shift.end.settings:
        return []
    opening = f"Reusing the best rate of {name}={shift.start.value:g} at {name}={shift.end.value:g}"
    if shift.end.settings[rate].diverged:
        return [f"{opening} makes training diverge."]
    cost = carried_cost(shift)
    return [] if cost is None else [f"{opening} raises the mean loss by {cost:.3g}."]


def carried_cost(shift: Shift) -> float | None:
    """The loss that the larger value gives up by keeping the smaller one's best rate."""
    rate = shift.start.best_rate
    if rate is None or rate not in shift.end.settings or shift.end.best_rate is None:
        return None
    carried = shift.end.settings[rate]
    if not carried.is_sound or not shift.end.seed_optima:
        return None
    best = shift.end.settings[shift.end.best_rate]
    return fmean(carried.losses[seed] - best.losses[seed] for seed in shift.end.seed_optima)


def gap_in(curve: RateCurve, transfer: Transfer) -> str:
    """Why a curve has no best rate, or which of the family's rates it lacks. Empty if neither."""
    if not curve.settings:
        return NO_RESULT
    if all(setting.diverged for setting in curve.settings.values()):
        return ALL_DIVERGED
    if curve.best_rate is None:
        return NO_SOUND_RATE
    failed = [rate for rate, setting in curve.settings.items() if setting.failed]
    if failed:
        return f"a run failed at the rate {some(f'{rate:g}' for rate in failed)}"
    missing = [rate for rate in rates_of(transfer) if rate not in curve.settings]
    if missing:
        return f"{NO_RESULT} at the rate {some(f'{rate:g}' for rate in missing)}"
    return ""


def rates_of(transfer: Transfer) -> list[float]:
    """The rates that the family was tried at, at any value, ascending."""
    return sorted({rate for curve in transfer.curves for rate in curve.settings})
