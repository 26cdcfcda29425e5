"""A summary in plain sentences."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from rgcore import Column
from rgcore.base.console import Row
from rgcore.seams.runs import DIFFERS, INCONCLUSIVE, SAME

NOTHING = "No spectrum has been analysed."
SUMMARY_HEADINGS = {
    "matrix": "matrix",
    "spectrum": "spectrum",
    "status": "status",
    "alpha_median": "alpha",
    "ks_median": "KS",
    "n_tail_median": "values",
    "tail": "tail",
    "hill_observed": "Hill",
    "hill_null": "null's Hill",
    "verdict": "exponent",
    "spectrum_effect": "effect",
    "spectrum_verdict": "shape and scale",
}
# The share of the largest values that a Hill exponent is of.
_DEPTHS = {0.125: "eighth", 0.25: "quarter", 0.5: "half"}
# The statistics that the test of shape and scale compares.
_SHAPES = {
    "concentration": "Its mean square, over its squared mean,",
    "peak": "Its largest value, over its mean,",
    "scale": "Its typical value",
    "spread": "Its upper half, over its lower half,",
}


def column_headings(columns: Sequence[Column]) -> dict[str, str]:
    """The headings of the summary's medians of these columns."""
    return {f"{column.name}_median": column.title for column in columns}


def scope(summary: Sequence[Row]) -> str:
    """The steps that a summary is of."""
    first = min((row["first_step"] for row in summary), default=0)
    last = max((row["last_step"] for row in summary), default=0)
    return f"Medians over steps {first} to {last}" if first != last else f"Step {last}"


def overall(summary: Sequence[Row]) -> str:
    """All spectra in a paragraph, which leads with the size of the effect."""
    if not summary:
        return NOTHING
    parts = [not_finite(summary), effect(summary), counts(summary), caveats(summary)]
    return " ".join(part for part in parts if part)


def not_finite(summary: Sequence[Row]) -> str:
    """How many spectra are of NaN or infinity, if any is."""
    count = sum(row["status"] == "non-finite" for row in summary)
    return f"{count} of {len(summary)} spectra are not finite." if count else ""


def tally(verdicts: Sequence[str]) -> str:
    """How many there are of each verdict. The counts add up to the whole."""
    counts = Counter(verdicts)
    words = {DIFFERS: "differ", SAME: "same as null", INCONCLUSIVE: "inconclusive"}
    return ", ".join(f"{counts[verdict]} {word}" for verdict, word in words.items())


def effect(summary: Sequence[Row]) -> str:
    """How far the spectra lie from their nulls, if that is known."""
    if not any(row["null"] for row in summary):
        return "No spectrum was tested against a null, so no exponent here is evidence of learning."
    effects = [row["spectrum_effect"] for row in summary if row["spectrum_effect"] is not None]
    if not effects:
        return ""
    return f"The median spectrum's values lie {apart(median(effects))} from its null's."


def counts(summary: Sequence[Row]) -> str:
    """Both verdicts of every spectrum, if any was tested."""
    if not any(row["null"] for row in summary):
        return ""
    in_exponent = tally([row["verdict"] for row in summary])
    in_shape = tally([row["spectrum_verdict"] for row in summary])
    return (
        f"Of {len(summary)} spectra, in exponent: {in_exponent}. In shape or scale: {in_shape}. "
        '"same-as-null" means no evidence of a difference, not proof of none; and only a '
        "control run can show that a difference is learning."
    )


def caveats(summary: Sequence[Row]) -> str:
    """What limits the reading of these rows' alphas."""
    parts = []
    n_short = sum(row["tail"] == "short" for row in summary)
    if n_short:
        parts.append(f"{n_short} of the fitted tails are too short to be evidence of a power law.")
    n_at_bound = sum(row["status"] == "at-bound" for row in summary)
    if n_at_bound:
        parts.append(f"The fitter's range shuts out the best fit of {n_at_bound} (at-bound).")
    return " ".join(parts)


def unfitted(summary: Sequence[Row]) -> list[str]:
    """A sentence for each status that left spectra without an exponent."""
    by_status = defaultdict(list)
    for row in summary:
        if not has_exponent(row):
            by_status[row["status"]].append(row)

    sentences = []
    for first, *others in by_status.values():
        text = _status(first)
        if others:
            verb = "are" if len(others) > 1 else "is"
            text += f" So {verb} {len(others)} more."
        sentences.append(text)
    return sentences


def _status(row: Row) -> str:
    return f"{subject(row)} is {row['status']}: {row['reason']}."


def subject(row: Row) -> str:
    """A spectrum by name."""
    return f"{row['spectrum']} of {row['matrix']}"


def has_exponent(row: Row) -> bool:
    """Whether the row has an alpha that stands for its window of steps."""
    return row["status"] in ("ok", "at-bound") and row["alpha_median"] is not None


def _was_tested(row: Row) -> bool:
    return row["verdict"] != INCONCLUSIVE or row["spectrum_verdict"] != INCONCLUSIVE


def number(value: float, digits: int = 3) -> str:
    """To so many significant digits, without an exponent for the thousands."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:g}"


def apart(log_ratio: float) -> str:
    """A distance between spectra as a percentage, or from 2 upwards as a factor."""
    ratio = math.exp(log_ratio)
    if ratio >= 2:
        return f"a factor of {number(ratio, digits=2)}"
    return f"{number(100 * (ratio - 1), digits=2)}%"


def sentence(row: Row) -> str:
    """One row of a summary: the size of the effect, the two verdicts, and then the fit."""
    if _was_tested(row):
        return " ".join([_distance(row), _exponent(row), _shape(row), _fit(row)])
    if not has_exponent(row):
        return _status(row)
    if row["null"]:
        return f"{subject(row)}: its test against {row['null']} is inconclusive. {_fit(row)}"
    return f"{subject(row)}: no null tested it. {_fit(row)}"


def _distance(row: Row) -> str:
    if row["spectrum_effect"] is None:
        return f"{subject(row)} is set against its {row['null']} null."
    return f"{subject(row)} lies {apart(row['spectrum_effect'])} from its {row['null']} null."


def _outcome(verdict: str, q: float | None) -> str:
    if verdict not in (DIFFERS, SAME):
        return "inconclusive"
    text = "a difference" if verdict == DIFFERS else "no evidence of a difference"
    if q is None:
        return text
    if q < 1e-6:
        return f"{text} (q < 1e-06)"
    return f"{text} (q = {q:.2g})"


def _exponent(row: Row) -> str:
    outcome = _outcome(row["verdict"], row["q"])
    if row["hill_depth"] is None:
        return f"In exponent: {outcome}."
    return (
        f"Its top {_DEPTHS[row['hill_depth']]} has a Hill exponent of {row['hill_observed']:.3g}, "
        f"against {row['hill_null']:.3g}: {outcome}."
    )


def _shape(row: Row) -> str:
    outcome = _outcome(row["spectrum_verdict"], row["spectrum_q"])
    if row["spectrum_verdict"] != DIFFERS or row["shape_statistic"] is None:
        return f"In shape and scale: {outcome}."
    statistic = _SHAPES[row["shape_statistic"]]
    return f"{statistic} is {row['shape_ratio']:.3g} times the null's: {outcome}."


def _fit(row: Row) -> str:
    if not has_exponent(row):
        return f"It has no alpha ({row['reason']})."

    text = f"Its alpha is {row['alpha_median']:.2f}"
    if row["n_tail_median"] is not None:
        text += f", from {row['n_tail_median']:g} values"
    if row["decades_median"] is not None:
        text += f" over {row['decades_median']:.1f} decades"
    if row["tail"] == "short":
        text += ": too short a tail to call a power law"
    text += "."

    if row["status"] == "at-bound":
        return f"{text} That is at-bound, the best in the fitter's range: {row['reason']}."
    if row["bound_hits"]:
        return f"{text} The fitter's range binds at {row['bound_hits']} of {row['n_steps']} steps."
    return text
