"""A comparison's results as tables that fit a screen, for the terminal and the page."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from rg_reports.api import TAIL_EXCESS, WEIGHTS, FigureKey
from rgcore import Column
from rgcore.base.console import Row

from ...stats.arrivals import CLOCKS, mean_time
from ...stats.families import LOSS
from ...stats.looks import level_at
from ...stats.matches import Bound, Result
from ...stats.tuning import Tuning
from ..figures import with_exponents
from ..phrases import interval_text, speedup_text
from .comparison import Comparison
from .contrasts import Contrast
from .outcomes import BEST_LOSS, Quantity
from .pooled import PooledSummary

MAX_ARMS_AS_COLUMNS = 6
_BEST_PERPLEXITY = Quantity("best", "val_perplexity_ratio")  # the best loss in other units


class _Cell(NamedTuple):
    """One entry of a table that sets the arms side by side."""

    label: str
    arm: str
    text: str


def _side_by_side(cells: Sequence[_Cell]) -> list[Row]:
    """A table with a column for each arm or, if there are many, a row for each."""
    arms_are_columns = len({cell.arm for cell in cells}) <= MAX_ARMS_AS_COLUMNS
    rows: dict[str, Row] = {}
    for cell in cells:
        row = cell.label if arms_are_columns else cell.arm
        column = cell.arm if arms_are_columns else cell.label
        rows.setdefault(row, {"": row})[column] = cell.text
    return list(rows.values())


def standing_table(comparison: Comparison) -> list[Row]:
    """A row for each arm: each family's best setting first, and then the others by their loss."""
    losses = {
        each.arm: each.interval for each in comparison.estimates if each.quantity == BEST_LOSS
    }
    key = FigureKey(WEIGHTS, None, TAIL_EXCESS.name)
    tails = {curve.arm: curve.last for curve in comparison.curves if curve.key == key}
    entered = comparison.contest.entered_arms if comparison.ranking else []
    return [
        {
            "arm": arm,
            "runs": len(comparison.complete[arm]),
            "best val_loss": interval_text(losses.get(arm)),
            "tail excess": interval_text(tails.get(arm)),
        }
        for arm in dict.fromkeys([*entered, *comparison.ranking])
    ]


def outcome_table(
    comparison: Comparison, arms: Container[str], validation_only: bool = False
) -> list[Row]:
    cells = []
    for estimate in comparison.estimates:
        checkpoint, metric = estimate.quantity
        if estimate.arm not in arms or (validation_only and not metric.startswith("val_")):
            continue
        label = metric if checkpoint == "run" else f"{checkpoint} {metric}"
        cells.append(_Cell(label, estimate.arm, interval_text(estimate.interval)))
    return _side_by_side(cells)


def difference_table(comparison: Comparison) -> list[Row]:
    cells = []
    for key, by_arm in comparison.differences.items():
        cells += [_Cell(key, arm, value) for arm, value in by_arm.items()]
    return _side_by_side(cells)


def figure_table(comparison: Comparison) -> list[Row]:
    """The end of each curve that is over all matrices."""
    titles = {column.name: column.title for column in with_exponents(comparison.columns)}
    cells = []
    for curve in comparison.curves:
        if curve.key.type is None:
            label = f"{curve.key.spectrum} {titles[curve.key.figure]}"
            cells.append(_Cell(label, curve.arm, interval_text(curve.last)))
    return _side_by_side(cells)


def tuned_table(tunings: Sequence[Tuning]) -> list[Row]:
    """Empty unless some family has several settings."""
    if all(tuning.tried == 1 for tuning in tunings):
        return []
    return [
        {
            "family": tuning.family.name,
            "best setting": tuning.arm,
            "loss": interval_text(tuning.loss),
            "held out": tuning.held_out_loss.mean_or_none,
            "tried": tuning.tried,
            "diverged runs": tuning.diverged or None,
            "at edge": "yes" if tuning.edges else "no",
            "rival": tuning.runner_up.arm if tuning.runner_up else None,
            "Holm's p": tuning.lead.p_holm if tuning.lead else None,
        }
        for tuning in tunings
    ]


def winner_table(results: Iterable[Result]) -> list[Row]:
    rows = []
    for result in results:
        is_race = result.metric != LOSS
        verdict = result.speedup.verdict if is_race else result.verdict
        row = {
            "arm": result.arm,
            "against": result.versus_arm,
            "in": result.metric,
            "difference": None if is_race else interval_text(result.difference),
            "speed-up": speedup_text(result.speedup) if is_race else None,
            "seeds": result.difference.n,
            "p": None if result.bound == Bound.UNKNOWN else result.difference.p,
            "Holm's p": verdict.p_holm,
            "level": level_at(result.difference.n),
            "reading": verdict.reading.value,
        }
        rows.append(row)
    return rows


def target_table(comparison: Comparison, arms: Container[str]) -> list[Row]:
    rows = []
    for arm, by_seed in comparison.arrivals.items():
        if arm not in arms:
            continue
        arrivals = by_seed.values()
        reached = sum(arrival.reached for arrival in arrivals)
        row = {"arm": arm, "reached by": f"{reached} of {len(arrivals)} runs"}
        for clock in CLOCKS:
            row[clock] = interval_text(mean_time(arrivals, clock))
        rows.append(row)
    return rows


def contrast_table(contrasts: Iterable[Contrast]) -> list[Row]:
    rows = []
    for contrast in contrasts:
        row: Row = {
            "arm": contrast.arm,
            "minus": contrast.versus,
            "in": f"{contrast.quantity.checkpoint} {contrast.quantity.metric}",
            "difference": interval_text(contrast.test),
            "seeds": contrast.test.n,
        }
        # The contest tests this loss with a correction of its own. A second p would confuse.
        is_contested = contrast.quantity in (BEST_LOSS, _BEST_PERPLEXITY)
        if not is_contested:
            row["p"] = contrast.test.p
            row["Holm's p"] = contrast.verdict.p_holm
            row["reading"] = contrast.verdict.reading.value
        rows.append(row)
    return rows


def spectrum_table(summaries: Iterable[PooledSummary], columns: Sequence[Column]) -> list[Row]:
    """A row for each matrix of each arm, in order of depth."""

    def order(summary: PooledSummary) -> tuple[str, int, str]:
        subject = summary.subject
        return subject.spectrum, subject.block or 0, subject.matrix or ""

    return [
        {
            "spectrum": summary.subject.spectrum,
            "matrix": summary.subject.matrix,
            "arm": summary.arm,
            "status": summary.status,
            "final alpha": interval_text(summary.figures.get("alpha")),
            **{each.title: interval_text(summary.figures.get(each.name)) for each in columns},
            "short tails": summary.short_tails or None,
            "window alpha": summary.mean_of("window_alpha"),
            "null": summary.mean_of("null_alpha"),
            "exponent": summary.verdict,
            "shape and scale": summary.spectrum_verdict,
        }
        for summary in sorted(summaries, key=order)
    ]


def left_out_table(comparison: Comparison) -> list[Row]:
    rows = []
    for arm, members in comparison.members.items():
        for run in members:
            if run.note or run.status != "complete":
                rows.append({"arm": arm, "seed": run.seed, "status": run.status, "note": run.note})
    return rows
