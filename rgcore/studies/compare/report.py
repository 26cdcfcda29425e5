"""A comparison of arms, as a page and as tables for the terminal."""

from collections.abc import Iterator

from ...base.console import Row
from ...report.page import Section
from . import wording
from .comparison import Comparison
from .findings import caveats, findings
from .output import Output
from .panels import Panels
from .spectral import LAST, with_own
from .wording import Tables

MAX_PANELS = 24  # of one section
MAX_TYPE_PANELS = 14  # alpha and the Hill exponent, for the seven types of a Llama
MAX_TABLE_ROWS = 2000
MAX_PRINTED_ROWS = 30
_INTERVALS = "Intervals are 95% Student-t, and are not corrected."


def report_arms(comparison: Comparison) -> Output:
    tables = comparison.tables()
    panels = Panels(comparison, tables)
    seeds = wording.some(list(map(str, comparison.seeds))) if comparison.seeds else "none"
    return Output(
        title="Comparison",
        subtitle=f"{len(comparison.members)} arms · seeds {seeds}",
        findings=findings(comparison, tables, panels),
        caveats=caveats(comparison, tables),
        tables=tables,
        sections=[
            section
            for part in (_contest, _spectra, _details)
            for section in part(comparison, tables, panels)
        ],
        printed=_printed(comparison, tables),
        more={"seeds": comparison.seeds},
        is_empty=not comparison.ranking,
    )


def _contest(comparison: Comparison, tables: Tables, panels: Panels) -> Iterator[Section]:
    yield Section(
        "Tuning",
        'Each family at its setting of least mean loss. "held out" scores each seed at the setting '
        "that the other seeds choose. The rival is the setting that is hardest to tell from the "
        "best, and Holm's p is of their difference.",
        wording.tuned_table(tables),
        panels=list(panels.profiles())[:MAX_PANELS],
    )
    yield Section(
        "Winners",
        "Matched by seed. Holm's p allows for the number of pairs and for the choice of each "
        f"family's setting, and only it can name a winner. {_INTERVALS}",
        wording.winner_table(tables["winners"][:MAX_TABLE_ROWS]),
    )
    yield Section(
        "Time to the target",
        "Interpolated between evaluations. Seconds are of training alone. An arm has a mean only "
        "if all its runs reach the target.",
        wording.target_table(tables, comparison.members),
    )
    count, drawn = len(comparison.complete), len(panels.drawn)
    which = f" Of the {count} arms, only the {drawn} that lead the contest are drawn." * (
        drawn < count
    )
    yield Section(
        "Curves",
        f"Means over each arm's seeds, with 95% bands.{which}",
        panels=list(panels.curves())[:MAX_PANELS],
    )


def _spectra(comparison: Comparison, tables: Tables, panels: Panels) -> Iterator[Section]:
    rows = [row for row in tables["contrasts"] if row["checkpoint"] == LAST]
    yield Section(
        "Spectra",
        "Each figure is averaged over a run's matrices, and then over the seeds, with 95% bands.",
        panels=panels.spectral_curves(by_type=False)[:MAX_PANELS],
    )
    yield Section(
        "Spectral contrasts",
        "At the end of each curve, matched by seed. Holm's p is over the pairs of arms, for one "
        "figure at a time.",
        wording.contrast_table([row for row in rows if row["type"] is None][:MAX_TABLE_ROWS]),
    )
    yield Section(
        "Spectra by layer type",
        "curves.csv and contrasts.csv have every figure.",
        wording.contrast_table([row for row in rows if row["type"]][:MAX_TABLE_ROWS]),
        panels=panels.spectral_curves(by_type=True)[:MAX_TYPE_PANELS],
        folded=True,
    )
    yield Section(
        "Spectra by matrix",
        "At the last sampled step; the dotted line is alpha = 2. Verdicts are of each run's last "
        "window of samples. spectra.csv has every row.",
        wording.spectrum_table(
            [row for row in tables["spectra"] if row["arm"] in panels.drawn], comparison.columns
        )[:MAX_TABLE_ROWS],
        panels=list(panels.last_spectra())[:MAX_PANELS],
        folded=True,
    )


def _details(comparison: Comparison, tables: Tables, panels: Panels) -> Iterator[Section]:
    yield Section(
        "Outcomes",
        '"best" is the checkpoint of lowest validation loss; drift is final minus best.',
        wording.outcome_table(tables, comparison.members),
    )
    drawn = [
        row
        for row in tables["contrasts"]
        if row["checkpoint"] != LAST and {row["arm"], row["versus"]} <= set(panels.drawn)
    ]
    yield Section(
        "Paired contrasts",
        "Matched by seed, for the arms that are drawn. Here Holm's p is over every pair of arms, "
        f"tuned or not; contrasts.csv has them. {_INTERVALS}",
        wording.contrast_table(drawn),
        panels=list(panels.forests(drawn)),
        folded=True,
    )
    yield Section("What differs", rows=wording.difference_table(tables), folded=True)
    yield Section("Runs left out", rows=wording.left_out_table(tables))


def _printed(comparison: Comparison, tables: Tables) -> dict[str, list[Row]]:
    arms = comparison.followed
    many = len(comparison.members) > wording.MAX_ARMS_AS_COLUMNS
    winners = tables["winners"]
    if len(winners) > MAX_PRINTED_ROWS:
        winners = [row for row in winners if row["arm"] == winners[0]["arm"]]
    figures = with_own(comparison.columns)
    return {
        "Each family at its best": wording.tuned_table(tables),
        "What differs between the specs": [] if many else wording.difference_table(tables),
        "Outcomes": wording.outcome_table(tables, arms, brief=many),
        "Time to the target": wording.target_table(tables, arms),
        "Paired contrasts": wording.winner_table(winners[:MAX_PRINTED_ROWS]),
        "Spectra, at the end of each curve": wording.figure_table(tables, figures),
        "Runs left out": wording.left_out_table(tables),
    }
