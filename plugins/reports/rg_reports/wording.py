"""A summary in plain sentences. Nothing here imports a heavy library."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from rgcore.base.console import Row
from rgcore.plugin.analysis import DIFFERS, INCONCLUSIVE, SAME, Column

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
_DEPTHS = {0.125: "eighth", 0.25: "quarter", 0.5: "half"}
_SHAPES = {
    "concentration": "Its mean square, over its squared mean,",
    "peak": "Its largest value, over its mean,",
    "scale": "Its typical value",
    "spread": "Its upper half, over its lower half,",
}


def column_headings(columns: Sequence[Column]) -> dict[str, str]:
    """For the medians of plugins' columns."""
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
    return " ".join(filter(None, parts))


def not_finite(summary: Sequence[Row]) -> str:
    """How many spectra are of NaN or infinity, if any is."""
    count = sum(row["status"] == "non-finite" for row in summary)
    return f"{count} of {len(summary)} spectra are not finite." if count else ""


def tally(verdicts: Sequence[str]) -> str:
    """Counts that add up to the whole."""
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
    return (
        f"Of {len(summary)} spectra, in exponent: {tally([row['verdict'] for row in summary])}. "
        f"In shape or scale: {tally([row['spectrum_verdict'] for row in summary])}. "
        '"same-as-null" means no evidence of a difference, not proof of none; and only a '
        "control run can show that a difference is learning."
    )


def caveats(summary: Sequence[Row]) -> str:
    """What limits the reading of these rows' alphas."""
    parts = []
    if short := sum(row["tail"] == "short" for row in summary):
        parts.append(f"{short} of the fitted tails are too short to be evidence of a power law.")
    if bound := sum(row["status"] == "at-bound" for row in summary):
        parts.append(f"The fitter's range shuts out the best fit of {bound} (at-bound).")
    return " ".join(parts)


def unfitted(summary: Sequence[Row]) -> list[str]:
    """A sentence for each status that left spectra without an exponent."""
    groups = defaultdict(list)
    for row in summary:
        if not has_exponent(row):
            groups[row["status"]].append(row)
    return [
        _status(first) + (f" So {'are' if len(rest) > 1 else 'is'} {len(rest)} more." * bool(rest))
        for first, *rest in groups.values()
    ]


def _status(row: Row) -> str:
    return f"{subject(row)} is {row['status']}: {row['reason']}."


def subject(row: Row) -> str:
    """A spectrum by name."""
    return f"{row['spectrum']} of {row['matrix']}"


def has_exponent(row: Row) -> bool:
    """Whether its alpha stands for the window."""
    return row["status"] in ("ok", "at-bound") and row["alpha_median"] is not None


def _was_tested(row: Row) -> bool:
    return {row["verdict"], row["spectrum_verdict"]} != {INCONCLUSIVE}


def number(value: float) -> str:
    """Three digits, without an exponent for the thousands."""
    return f"{float(f'{value:.3g}'):g}"


def apart(log_ratio: float) -> str:
    """As a percentage, or from 2 upwards as a factor."""
    ratio = math.exp(log_ratio)
    size = float(f"{ratio if ratio >= 2 else 100 * (ratio - 1):.2g}")
    return f"a factor of {size:g}" if ratio >= 2 else f"{size:g}%"


def sentence(row: Row) -> str:
    """The size of the effect, the two verdicts, and then the fit."""
    if not (has_exponent(row) or _was_tested(row)):
        return _status(row)
    if not _was_tested(row):
        cause = (
            f"its test against {row['null']} is inconclusive"
            if row["null"]
            else "no null tested it"
        )
        return f"{subject(row)}: {cause}. {_fit(row)}"
    effect = row["spectrum_effect"]
    size = "is set against" if effect is None else f"lies {apart(effect)} from"
    parts = (_exponent(row), _shape(row), _fit(row))
    return " ".join([f"{subject(row)} {size} its {row['null']} null.", *parts])


def _outcome(verdict: str, q: float | None) -> str:
    sure = "" if q is None else " (q < 1e-06)" if q < 1e-6 else f" (q = {q:.2g})"
    words = {DIFFERS: "a difference", SAME: "no evidence of a difference"}
    return words[verdict] + sure if verdict in words else "inconclusive"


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
    span = "" if row["decades_median"] is None else f" over {row['decades_median']:.1f} decades"
    count = "" if row["n_tail_median"] is None else f", from {row['n_tail_median']:g} values"
    text = f"Its alpha is {row['alpha_median']:.2f}{count}{span}"
    text += ": too short a tail to call a power law." if row["tail"] == "short" else "."
    if row["status"] == "at-bound":
        return f"{text} That is at-bound, the best in the fitter's range: {row['reason']}."
    if row["bound_hits"]:
        return f"{text} The fitter's range binds at {row['bound_hits']} of {row['n_steps']} steps."
    return text
