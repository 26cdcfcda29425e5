"""A comparison of arms, as a page and as tables for the terminal."""

from collections.abc import Iterator

from rg_reports.page import Section
from rgcore.base.console import Row

from . import wording
from .comparison import Comparison
from .findings import caveats, findings
from .gather import UNTRAINED
from .output import MAX_PRINTED_ROWS, Output, printed_table, shortened
from .panels import Panels
from .spectral import LAST, with_own
from .target import CLOCKS
from .wording import Tables

MAX_TYPE_PANELS = 14  # alpha and the Hill exponent, for the seven types of a Llama
_INTERVALS = "Intervals are 95% Student-t, and are not corrected."


def report_arms(comparison: Comparison) -> Output:
    tables = comparison.tables()
    panels = Panels(comparison, tables)
    seeds = wording.some(list(map(str, comparison.seeds))) if comparison.seeds else "none"
    trained = [runs for runs in comparison.members.values() if runs[0].status != UNTRAINED]
    return Output(
        title="Comparison",
        subtitle=f"{len(trained)} arms · seeds {seeds}",
        findings=findings(comparison, tables, panels),
        caveats=caveats(comparison, tables),
        tables=tables,
        sections=[
            shortened(section)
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
        "that the other seeds choose. The rival is the runner-up, and Holm's p is of the best "
        "setting's lead over it.",
        wording.tuned_table(tables),
        panels=list(panels.profiles()),
    )
    yield Section(
        "Winners",
        "Matched by seed. Holm's p allows for the number of pairs and for the choice of each "
        f"family's setting, and only it can name a winner. {_INTERVALS}",
        wording.winner_table(tables["winners"]),
    )
    yield Section(
        "Time to the target",
        "A mean is interpolated between evaluations, and its interval allows for an arrival "
        "anywhere between them. Seconds are of training alone. An arm has a mean only if all its "
        "runs reach the target.",
        wording.target_table(tables, comparison.members),
    )
    count = len(comparison.complete)
    which = ""
    if len(panels.drawn) < count:
        which = f" Of the {count} arms, the {len(panels.drawn)} that lead the contest are drawn."
    yield Section(
        "Curves",
        f"Means over each arm's seeds, with 95% bands.{which}",
        panels=list(panels.curves()),
    )


def _spectra(comparison: Comparison, tables: Tables, panels: Panels) -> Iterator[Section]:
    rows = [row for row in tables["contrasts"] if row["checkpoint"] == LAST]
    yield Section(
        "Spectra",
        "Each figure is averaged over a run's matrices, and then over the seeds, with 95% bands.",
        panels=panels.spectral_curves(by_type=False),
    )
    yield Section(
        "Spectral contrasts",
        "At the end of each curve, matched by seed. Holm's p is over the pairs of arms, for one "
        "figure at a time.",
        wording.contrast_table([row for row in rows if row["type"] is None]),
    )
    by_type = Section(
        "Spectra by layer type",
        "curves.csv and contrasts.csv have every figure.",
        wording.contrast_table([row for row in rows if row["type"]]),
        panels=panels.spectral_curves(by_type=True),
        folded=True,
    )
    yield shortened(by_type, MAX_TYPE_PANELS)
    yield Section(
        "Spectra by matrix",
        "At the last sampled step; the dotted line is alpha = 2. Verdicts are of each run's last "
        "window of samples. spectra.csv has every row.",
        wording.spectrum_table(
            [row for row in tables["spectra"] if row["arm"] in panels.drawn], comparison.columns
        ),
        panels=list(panels.last_spectra()),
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
    racing = [setting.arm for clock in CLOCKS for setting in comparison.contest.soonest(clock)]
    # The leader's contrasts come first, in case the table is cut.
    leader = tables["winners"][0]["family"] if tables["winners"] else None
    winners = tables["winners"]
    if len(winners) > MAX_PRINTED_ROWS:
        winners = sorted(winners, key=lambda row: row["family"] != leader)
    figures = with_own(comparison.columns)
    return {
        "Each family at its best": wording.tuned_table(tables),
        "What differs between the specs": [] if many else wording.difference_table(tables),
        "Outcomes": wording.outcome_table(tables, arms, brief=many),
        "Time to the target": wording.target_table(tables, {*arms, *racing}),
        **printed_table("Paired contrasts", wording.winner_table(winners)),
        "Spectra, at the end of each curve": wording.figure_table(tables, figures),
        "Runs left out": wording.left_out_table(tables),
    }
