"""A comparison of arms, as a page and as tables for the terminal."""

from collections.abc import Iterator

from rg_reports.api import Section
from rgcore.base.console import Row

from ...stats.families import LOSS
from ..members import UNTRAINED
from ..output import MAX_PRINTED_ROWS, Output, printed_table, shortened
from ..phrases import some
from . import tables
from .comparison import Comparison
from .files import file_tables
from .findings import caveats, findings
from .outcomes import BEST_LOSS
from .panels import Panels

MAX_TYPE_PANELS = 14  # alpha and the Hill exponent, for the seven types of a Llama
STANDING = "Means over the seeds, with 95% intervals"
_INTERVALS = "Intervals are 95% Student-t, and are not corrected."


def report_arms(comparison: Comparison) -> Output:
    """All that `rg compare` writes and prints of training runs."""
    panels = Panels(comparison)
    seeds = some(comparison.seeds) if comparison.seeds else "none"
    arm_count = sum(runs[0].status != UNTRAINED for runs in comparison.members.values())
    families = [family.name for family in comparison.contest.families]
    sections = [
        *_contest_sections(comparison, panels),
        *_spectral_sections(comparison, panels),
        *_detail_sections(comparison, panels),
    ]
    claims, remarks = findings(comparison, panels)
    return Output(
        title=f"Comparison of {some(families)}" if families else "Comparison",
        subtitle=f"{arm_count} arms · seeds {seeds}",
        findings=claims,
        remarks=remarks,
        caveats=caveats(comparison),
        tables=file_tables(comparison),
        sections=[shortened(section) for section in sections],
        printed=_printed(comparison),
        short_table=STANDING,
        more={"seeds": comparison.seeds},
        is_empty=not comparison.ranking,
    )


def _contest_sections(comparison: Comparison, panels: Panels) -> Iterator[Section]:
    yield Section(
        "Tuning",
        'Each family at its setting of least mean loss. "held out" scores each seed at the setting '
        "that the other seeds choose. The rival is the runner-up, and Holm's p is of the best "
        "setting's lead over it.",
        tables.tuned_table(comparison.contest.tuned),
        panels=list(panels.profiles()),
    )
    yield Section(
        "Winners",
        "Matched by seed. Holm's p allows for the number of pairs and for the choice of each "
        f"family's setting, and only it can name a winner, by falling below the level. The level "
        f"allows for comparing again as seeds are added. {_INTERVALS}",
        tables.winner_table(comparison.contest.results),
    )
    yield Section(
        "Time to the target",
        "A mean is interpolated between evaluations, and its interval allows for an arrival "
        "anywhere between them. Seconds are of training alone. An arm has a mean only if all its "
        "runs reach the target.",
        tables.target_table(comparison, comparison.members),
    )

    text = "Means over each arm's seeds, with 95% bands."
    count = len(comparison.complete)
    if len(panels.drawn) < count:
        text += f" Of the {count} arms, the {len(panels.drawn)} that lead the contest are drawn."
    yield Section("Curves", text, panels=list(panels.metric_curves()))


def _spectral_sections(comparison: Comparison, panels: Panels) -> Iterator[Section]:
    overall = []
    by_type = []
    for contrast in comparison.spectral_contrasts:
        if contrast.figure and contrast.figure.type:
            by_type.append(contrast)
        else:
            overall.append(contrast)

    yield Section(
        "Spectra",
        "Each figure is averaged over a run's matrices, and then over the seeds, with 95% bands.",
        panels=panels.spectral_curves(by_type=False),
    )
    yield Section(
        "Spectral contrasts",
        "At the end of each curve, matched by seed. Holm's p is over the pairs of arms, for one "
        "figure at a time.",
        tables.contrast_table(overall),
    )
    type_section = Section(
        "Spectra by layer type",
        "curves.csv and contrasts.csv have every figure.",
        tables.contrast_table(by_type),
        panels=panels.spectral_curves(by_type=True),
        folded=True,
    )
    yield shortened(type_section, MAX_TYPE_PANELS)

    summaries = [
        summary
        for summary in comparison.summaries
        if summary.subject.matrix and summary.arm in panels.drawn
    ]
    yield Section(
        "Spectra by matrix",
        "At the last sampled step; the dotted line is alpha = 2. Verdicts are of each run's last "
        "window of samples. spectra.csv has every row.",
        tables.spectrum_table(summaries, comparison.columns),
        panels=list(panels.last_spectra()),
        folded=True,
    )


def _detail_sections(comparison: Comparison, panels: Panels) -> Iterator[Section]:
    yield Section(
        "Outcomes",
        '"best" is the checkpoint of lowest validation loss; drift is final minus best.',
        tables.outcome_table(comparison, comparison.members),
    )

    drawn = set(panels.drawn)
    contrasts = [each for each in comparison.contrasts if {each.arm, each.versus} <= drawn]
    # A contrast is listed once, so that it has one Holm's p.
    contested = [{result.arm, result.versus_arm} for result in comparison.contest.on(LOSS)]
    others = [
        each
        for each in contrasts
        if each.quantity != BEST_LOSS or {each.arm, each.versus} not in contested
    ]
    yield Section(
        "Paired contrasts",
        "Matched by seed, for the arms that are drawn. The table leaves out the contrasts under "
        "Winners. Here Holm's p is over every pair of arms, tuned or not; contrasts.csv has them "
        f"all. {_INTERVALS}",
        tables.contrast_table(others),
        panels=list(panels.forests(contrasts)),
        folded=True,
    )
    yield Section("What differs", rows=tables.difference_table(comparison), folded=True)
    yield Section("Runs left out", rows=tables.left_out_table(comparison))


def _printed(comparison: Comparison) -> dict[str, list[Row]]:
    """The terminal's tables, by title."""
    contest = comparison.contest
    followed = comparison.followed
    has_many_arms = len(comparison.members) > tables.MAX_ARMS_AS_COLUMNS
    differences = [] if has_many_arms else tables.difference_table(comparison)

    results = contest.results
    if len(results) > MAX_PRINTED_ROWS:  # the table is cut, so the leader's rows come first
        leader = results[0].match.family.name
        results = sorted(results, key=lambda result: result.match.family.name != leader)

    return {
        STANDING: tables.standing_table(comparison),
        "Each family at its best": tables.tuned_table(contest.tuned),
        "What differs between the specs": differences,
        "Outcomes": tables.outcome_table(comparison, followed, validation_only=has_many_arms),
        "Time to the target": tables.target_table(comparison, {*followed, *contest.racing_arms}),
        **printed_table("Paired contrasts", tables.winner_table(results)),
        "Spectra, at the end of each curve": tables.figure_table(comparison),
        "Runs left out": tables.left_out_table(comparison),
    }
