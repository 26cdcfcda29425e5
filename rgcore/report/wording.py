"""A summary in plain sentences. Nothing here imports a heavy library."""

from collections import Counter
from collections.abc import Sequence

from ..base.console import Row
from ..plugin.analysis import DIFFERS, SAME, Column

MAX_SENTENCES = 15
SUMMARY_HEADINGS = {
    "matrix": "matrix",
    "spectrum": "spectrum",
    "status": "status",
    "alpha_median": "alpha",
    "null_alpha_median": "null",
    "ks_median": "KS",
    "n_tail_median": "tail",
    "verdict": "exponent",
    "spectrum_verdict": "shape and scale",
}


def column_headings(columns: Sequence[Column]) -> dict[str, str]:
    """For the medians of plugins' columns."""
    return {f"{column.name}_median": column.title for column in columns}


def scope(summary: Sequence[Row]) -> str:
    first = min((row["first_step"] for row in summary), default=0)
    last = max((row["last_step"] for row in summary), default=0)
    return f"Medians over steps {first} to {last}" if first != last else f"Step {last}"


def findings(summary: Sequence[Row]) -> list[str]:
    """An overall sentence, then one for each spectrum; for many, only those that differ."""
    if not summary:
        return ["No spectrum has been analysed."]
    tested = [row for row in summary if {row["verdict"], row["spectrum_verdict"]} & {DIFFERS, SAME}]
    exponents = Counter(row["verdict"] for row in tested)
    shapes = Counter(row["spectrum_verdict"] for row in tested)
    overall = (
        f"Of {len(tested)} spectra tested against a null, {exponents[DIFFERS]} differ from it in "
        f"their exponent and {shapes[DIFFERS]} in shape or scale. "
        '"same-as-null" means no evidence of a difference, not proof of none.'
        if tested
        else "No spectrum was tested against a null, so no exponent here is evidence of learning."
    )
    if bound := sum(row["status"] == "at-bound" for row in summary):
        overall += f" The fitter's range shuts out the best fit of {bound} (at-bound)."
    fitted = [row for row in summary if _has_exponent(row) or row in tested]
    if len(fitted) > MAX_SENTENCES:
        fitted = sorted(fitted, key=lambda row: row["verdict"] != DIFFERS)
    sentences = [overall, *map(_sentence, fitted[:MAX_SENTENCES])]
    if len(fitted) > MAX_SENTENCES:
        sentences.append(f"The table has the other {len(fitted) - MAX_SENTENCES}.")
    for status, count in Counter(row["status"] for row in summary if row not in fitted).items():
        example = next(row for row in summary if row["status"] == status and row not in fitted)
        others = f" So are {count - 1} more." if count > 1 else ""
        sentences.append(f"{_subject(example)} is {status}: {example['reason']}.{others}")
    return sentences


def _subject(row: Row) -> str:
    return f"{row['spectrum']} of {row['matrix']}"


def _has_exponent(row: Row) -> bool:
    return row["status"] in ("ok", "at-bound") and row["alpha_median"] is not None


def _sentence(row: Row) -> str:
    if not _has_exponent(row):
        text = f"{_subject(row)} has no exponent ({row['reason']})."
    elif row["verdict"] in (DIFFERS, SAME):
        outcome = (
            "a real difference" if row["verdict"] == DIFFERS else "no evidence of a difference"
        )
        text = (
            f"{_subject(row)} has alpha {row['alpha_median']:.2f}, and its {row['null']} null "
            f"{row['null_alpha_median']:.2f} ({row['null_alpha_low']:.2f} to "
            f"{row['null_alpha_high']:.2f}): {outcome}."
        )
    else:
        cause = "its null's fits are too few or scattered" if row["null"] else "no null tested it"
        text = f"{_subject(row)} has alpha {row['alpha_median']:.2f}, but {cause}."
    if _has_exponent(row) and row["status"] == "at-bound":
        text += f" That is at-bound, the best in the fitter's range: {row['reason']}."
    elif _has_exponent(row) and row["bound_hits"]:
        text += f" The fitter's range binds at {row['bound_hits']} of {row['n_steps']} steps."
    if row["spectrum_verdict"] == DIFFERS:
        return (
            f"{text} The spectrum as a whole differs from the null's: the mean log ratio is "
            f"{row['spectrum_effect']:.2g}, where chance gives {row['null_effect']:.2g}, and the "
            f"typical value is {row['scale_ratio']:.3g} times the null's."
        )
    if row["spectrum_verdict"] == SAME:
        return f"{text} Its shape and scale show no evidence of a difference."
    return text
