"""A summary in plain sentences. Nothing here imports a heavy library."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median

from ..base.console import Row
from ..plugin.analysis import DIFFERS, INCONCLUSIVE, SAME, Column

MAX_SENTENCES = 15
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
    first = min((row["first_step"] for row in summary), default=0)
    last = max((row["last_step"] for row in summary), default=0)
    return f"Medians over steps {first} to {last}" if first != last else f"Step {last}"


def findings(summary: Sequence[Row]) -> list[str]:
    """An overall sentence, then one for each spectrum; for many, those of the largest effects."""
    if not summary:
        return ["No spectrum has been analysed."]
    fitted = [row for row in summary if _has_exponent(row) or _was_tested(row)]
    if len(fitted) > MAX_SENTENCES:
        fitted.sort(key=lambda row: (not _differs(row), -(row["spectrum_effect"] or 0)))
    sentences = [_overall(summary), *map(_sentence, fitted[:MAX_SENTENCES])]
    if len(fitted) > MAX_SENTENCES:
        sentences.append(f"The table has the other {len(fitted) - MAX_SENTENCES}.")
    others = [row for row in summary if not (_has_exponent(row) or _was_tested(row))]
    for status, count in Counter(row["status"] for row in others).items():
        example = next(row for row in others if row["status"] == status)
        more = f" So are {count - 1} more." if count > 1 else ""
        sentences.append(f"{_subject(example)} is {status}: {example['reason']}.{more}")
    return sentences


def tally(verdicts: Sequence[str]) -> str:
    """Counts that add up to the whole."""
    counts = Counter(verdicts)
    words = {DIFFERS: "differ", SAME: "same as null", INCONCLUSIVE: "inconclusive"}
    return ", ".join(f"{counts[verdict]} {word}" for verdict, word in words.items())


def _overall(summary: Sequence[Row]) -> str:
    if any(row["null"] for row in summary):
        effects = [row["spectrum_effect"] for row in summary if row["spectrum_effect"] is not None]
        text = (
            f"The median spectrum's values lie {_apart(median(effects))} from its null's. "
            if effects
            else ""
        )
        text += (
            f"Of {len(summary)} spectra, in exponent: {tally([r['verdict'] for r in summary])}. "
            f"In shape or scale: {tally([row['spectrum_verdict'] for row in summary])}. "
            '"same-as-null" means no evidence of a difference, not proof of none; and only a '
            "control run can show that a difference is learning."
        )
    else:
        text = "No spectrum was tested against a null, so no exponent here is evidence of learning."
    if short := sum(row["tail"] == "short" for row in summary):
        text += f" {short} of the fitted tails are too short to be evidence of a power law."
    if bound := sum(row["status"] == "at-bound" for row in summary):
        text += f" The fitter's range shuts out the best fit of {bound} (at-bound)."
    return text


def _subject(row: Row) -> str:
    return f"{row['spectrum']} of {row['matrix']}"


def _has_exponent(row: Row) -> bool:
    return row["status"] in ("ok", "at-bound") and row["alpha_median"] is not None


def _was_tested(row: Row) -> bool:
    return {row["verdict"], row["spectrum_verdict"]} != {INCONCLUSIVE}


def _differs(row: Row) -> bool:
    return DIFFERS in (row["verdict"], row["spectrum_verdict"])


def _apart(log_ratio: float) -> str:
    ratio = math.exp(log_ratio)
    size = float(f"{ratio if ratio >= 2 else 100 * (ratio - 1):.2g}")
    return f"a factor of {size:g}" if ratio >= 2 else f"{size:g}%"


def _sentence(row: Row) -> str:
    """The size of the effect, the two verdicts, and then the fit."""
    if not _was_tested(row):
        cause = (
            f"its test against {row['null']} is inconclusive"
            if row["null"]
            else "no null tested it"
        )
        return f"{_subject(row)}: {cause}. {_fit(row)}"
    effect = row["spectrum_effect"]
    size = "is set against" if effect is None else f"lies {_apart(effect)} from"
    parts = (_exponent(row), _shape(row), _fit(row))
    return " ".join([f"{_subject(row)} {size} its {row['null']} null.", *parts])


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
    if not _has_exponent(row):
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
