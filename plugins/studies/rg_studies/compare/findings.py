"""The findings that open a comparison, each with the picture that shows it."""

from collections import Counter
from collections.abc import Sequence

from rg_reports.figures import Panel
from rg_reports.page import Finding
from rgcore.base.console import Row, cell

from . import sentences
from .comparison import Comparison, unequal_lengths
from .gather import CODE
from .intervals import decide, is_detected
from .panels import Panels
from .spectral import HILL, LAST, with_own
from .target import CLOCKS
from .wording import Tables, some, with_interval


def findings(comparison: Comparison, tables: Tables, panels: Panels) -> list[Finding]:
    """At most four: the loss, the time to a target, the tuning and the spectra."""
    if not comparison.ranking:
        return [Finding("No run is complete, so there is nothing to compare.")]
    contest, target = comparison.contest, comparison.target
    standing = sentences.standing(contest)
    if lengths := unequal_lengths(comparison.complete):
        uneven = f"The arms trained for different lengths, so this is no even contest: {lengths}."
        standing.insert(0, uneven)
    found = [_finding(standing, panels.standing())]
    if target is not None:
        race = sentences.race(contest, target) + _unlike_clocks(comparison)
        found.append(_finding(race, panels.race(target)))
    if tuning := sentences.tuning(contest):
        found.append(_finding(tuning, panels.tuning()))
    return found + _spectrum(comparison, tables, panels)


def _finding(told: Sequence[str], panel: Panel | None) -> Finding:
    return Finding(told[0], panel, " ".join(told[1:]))


def _unlike_clocks(comparison: Comparison) -> list[str]:
    racing = [setting.arm for clock in CLOCKS for setting in comparison.contest.soonest(clock)]
    runs = [run for arm in racing for run in comparison.complete[arm]]
    launches = [run.manifest.launch for run in runs]
    told = []
    if len({run.manifest.steps_per_epoch for run in runs}) > 1:
        told.append("The arms' steps take different amounts of data.")
    if len({(each.device_name, each.threads, each.ranks) for each in launches}) > 1:
        told.append("The runs had different devices, threads or ranks, which moves their seconds.")
    return told


def _spectrum(comparison: Comparison, tables: Tables, panels: Panels) -> list[Finding]:
    """The sentence picks one figure from all, so its correction is over them all."""
    curves = [row for row in tables["curves"] if row["type"] is None]
    if not curves:
        return []
    entered = {entrant.best.arm for entrant in comparison.contest.entrants}
    tests = [
        dict(row)
        for row in tables["contrasts"]
        if row["checkpoint"] == LAST and row["type"] is None and row["p"] is not None
        if {row["arm"], row["versus"]} <= entered
    ]
    decide(tests)
    titles = {column.name: column.title for column in with_own(comparison.columns)}
    detected = sorted(filter(is_detected, tests), key=lambda row: row["p"])
    # The weights' own spectrum says what was learnt, and the others how.
    shown = min(detected or curves, key=lambda row: row["spectrum"] != "weight-esd")
    spectrum, figure = shown["spectrum"], shown["figure"]
    if not detected and any((r["spectrum"], r["figure"]) == (spectrum, HILL.name) for r in curves):
        figure = HILL.name  # far steadier than alpha
    subject = f"{titles[figure]} of {spectrum}"
    own = [row for row in curves if (row["spectrum"], row["figure"]) == (spectrum, figure)]
    told = [_movement([row for row in own if row["arm"] in entered] or own, subject)]
    if detected:
        others = dict.fromkeys(f"{titles[r['figure']]} of {r['spectrum']}" for r in detected)
        del others[subject]
        told[:0] = [
            f"{shown['arm']} ends with a detectably {shown['reading']} {subject} than "
            f"{shown['versus']}. The difference is {with_interval(shown)}: "
            f"{sentences.corrected([shown])}."
        ]
        also = f", among them the {some(list(others), 4)}" if others else ""
        told.append(
            f"{len(detected)} of {len(tests)} spectral contrasts pass the correction{also}."
        )
    elif tests:
        told[:0] = [
            "No spectral figure ends detectably apart between the arms, after Holm's correction "
            f"over {len(tests)} contrasts."
        ]
    return [_finding(told, panels.spectral_curve(spectrum, None, figure))]


def _movement(rows: Sequence[Row], subject: str) -> str:
    """From the rows of one figure in curves.csv, where each arm's steps ascend."""
    first = {row["arm"]: row for row in reversed(rows)}
    last = {row["arm"]: row for row in rows}
    start, end = (pick(row["step"] for row in rows) for pick in (min, max))
    if start == end:
        values = [f"{cell(row['mean'])} under {arm}" for arm, row in last.items()]
        return f"At step {end:,}, the mean {subject} is {some(values, sentences.MAX_RIVALS)}."
    moves = [
        f"from {cell(first[arm]['mean'])} to {cell(row['mean'])} under {arm}"
        for arm, row in last.items()
    ]
    told = some(moves, sentences.MAX_RIVALS)
    return f"Between steps {start:,} and {end:,}, the mean {subject} goes {told}."


def _name(run: Row) -> str:
    """Of a row of runs.csv. A recording or a damaged run has no seed."""
    return str(run["arm"]) if run["seed"] is None else f"{run['arm']} seed {run['seed']}"


def caveats(comparison: Comparison, tables: Tables) -> list[str]:
    """Which runs are left out, and what besides their recipes sets the arms apart."""
    told = []
    if comparison.evaluations.caveat():
        told.append(comparison.evaluations.caveat())
    left_out = [run for run in tables["runs"] if not run["used"]]
    for status, count in Counter(run["status"] for run in left_out).items():
        names = some([_name(run) for run in left_out if run["status"] == status], 4)
        told.append(f"Not in the figures, being {status} ({count}): {names}.")
    if odd := [run for run in tables["runs"] if run["used"] and run["note"]]:
        names = some([_name(run) for run in odd])
        told.append(f"Not in the spectra's figures, being analysed in another way: {names}.")
    keys = dict.fromkeys(row["key"] for row in tables["differences"])
    if edited := [key for key in keys if key.startswith(CODE)]:
        told.append(f"The arms differ in the {some(edited)}.")
    if any(key.startswith("analysis.fitter") for key in keys):
        told.append("The arms were fitted in different ways, so their alphas may differ by that.")
    if joined := [
        f"{arm} seed {member.seed}"
        for arm, runs in comparison.complete.items()
        for member in runs
        if any("+" in digests for digests in member.code.values())
    ]:
        told.append(f"A plugin's code changed part-way through {some(joined)}.")
    return told
