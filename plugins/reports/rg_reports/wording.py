"""The headings of a summary, and one of its rows in plain sentences."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rgcore import Column
from rgcore.base.console import Row
from rgcore.seams.runs import DIFFERS, INCONCLUSIVE, SAME

SUMMARY_HEADINGS = {
    "matrix": "matrix",
    "spectrum": "spectrum",
    "status": "status",
    "tail_excess_median": "tail excess",
    "stable_rank_median": "stable rank",
    "spectral_norm_median": "spectral norm",
    "alpha_median": "alpha",
    "ks_median": "KS",
    "n_tail_median": "tail size",
    "tail": "tail",
    "alpha_hill_median": "Hill",
    "verdict": "exponent",
    "spectrum_effect": "distance from null",
    "spectrum_verdict": "shape and scale",
}
_FAULTS = (
    "unconverged",
    "non-finite",
    "error",
    "damaged",
)  # statuses that the reader must be told of
# The share of the largest values whose slope the test of the exponent has judged.
_DEPTHS = {0.125: "eighth", 0.25: "quarter", 0.5: "half"}
# The statistics that the test of shape and scale compares.
_SHAPES = {
    "concentration": "The ratio of its mean square to its squared mean",
    "peak": "The ratio of its largest value to its mean",
    "scale": "Its typical value",
    "spread": "The ratio of its upper half to its lower half",
}


def column_headings(columns: Sequence[Column]) -> dict[str, str]:
    """The headings of the summary's medians of these columns."""
    return {f"{column.name}_median": column.title for column in columns}


def scope(summary: Sequence[Row]) -> str:
    """The steps that a summary is of."""
    first = min((row["first_step"] for row in summary), default=0)
    last = max((row["last_step"] for row in summary), default=0)
    return f"Medians over steps {first} to {last}" if first != last else f"Step {last}"


def tally(verdicts: Sequence[str]) -> str:
    """How many there are of each verdict. The counts add up to the whole."""
    counts = Counter(verdicts)
    words = {DIFFERS: "differ", SAME: "same as null", INCONCLUSIVE: "inconclusive"}
    return ", ".join(f"{counts[verdict]} {word}" for verdict, word in words.items())


def listed(items: Sequence[str], most: int = 3) -> str:
    """Such as "a, b and c", or "a, b, c and 2 more"."""
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most:,} more"]
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def is_faulty(row: Row) -> bool:
    """Whether something went wrong with the row's matrix or with its analysis."""
    return row["status"] in _FAULTS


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
            text += f" The same status applies to {len(others):,} more."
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
        return f"{subject(row)} is compared with its {row['null']} null."
    distance = number(row["spectrum_effect"], digits=2)
    return f"{subject(row)} lies at a distance of {distance} from its {row['null']} null."


def _evidence(q: float | None) -> str:
    """A test's q-value, to follow its result."""
    if q is None:
        return ""
    return " (q < 1e-06)" if q < 1e-6 else f" (q = {q:.2g})"


def _outcome(tested: str, verdict: str, q: float | None) -> str:
    if verdict == DIFFERS:
        return f"It differs from the null in {tested}{_evidence(q)}."
    if verdict == SAME:
        return f"There is no evidence of a difference in {tested}{_evidence(q)}."
    return f"The test of its {tested} is inconclusive."


def _exponent(row: Row) -> str:
    if row["verdict"] != DIFFERS or row["hill_depth"] is None:
        return _outcome("exponent", row["verdict"], row["q"])
    side = "heavier" if row["hill_observed"] < row["hill_null"] else "lighter"
    values = f"The top {_DEPTHS[row['hill_depth']]} of its values"
    return f"{values} has a {side} tail than the null's{_evidence(row['q'])}."


def _shape(row: Row) -> str:
    if row["spectrum_verdict"] != DIFFERS or row["shape_statistic"] is None:
        return _outcome("shape and scale", row["spectrum_verdict"], row["spectrum_q"])
    statistic = _SHAPES[row["shape_statistic"]]
    ratio = f"{row['shape_ratio']:.3g} times the null's"
    return f"{statistic} is {ratio}{_evidence(row['spectrum_q'])}."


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
        return f"{text} This is only the best fit in the fitter's range: {row['reason']}."
    if row["bound_hits"]:
        steps = f"{row['bound_hits']} of {row['n_steps']} steps"
        return f"{text} The best fit was outside the fitter's range at {steps}."
    return text
