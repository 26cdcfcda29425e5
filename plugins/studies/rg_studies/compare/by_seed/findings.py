"""The findings that open a comparison, each with the picture that shows it, and the caveats."""

from collections import defaultdict
from collections.abc import Sequence

import attrs

from rg_reports.api import HILL, FigureKey, Finding, Panel
from rgcore.base.console import cell

from ...stats.multiplicity import holm_verdicts
from ..figures import WEIGHTS, with_exponents
from ..members import CODE
from ..phrases import holm_text, interval_text, some
from . import sentences
from .comparison import Comparison
from .contrasts import Contrast
from .evaluations import unequal_lengths
from .panels import Panels
from .spectral import Curve


def findings(comparison: Comparison, panels: Panels) -> list[Finding]:
    """At most four: the loss, the time to a target, the tuning and the spectra."""
    if not comparison.ranking:
        return [Finding("No run is complete, so there is nothing to compare.")]
    contest = comparison.contest

    standing = sentences.standing(contest)
    lengths = unequal_lengths(comparison.complete)
    if lengths:
        uneven = f"The arms trained for different lengths, so this is no even contest: {lengths}."
        standing.insert(0, uneven)
    found = [_finding(standing, panels.standing())]

    if comparison.target is not None:
        race = sentences.race(contest, comparison.target) + _unlike_clocks(comparison)
        found.append(_finding(race, panels.race(comparison.target)))

    tuning = sentences.tuning(contest)
    if tuning:
        found.append(_finding(tuning, panels.tuning()))

    if comparison.curves:
        found.append(_spectral_finding(comparison, panels))
    return found


def _finding(told: Sequence[str], panel: Panel | None) -> Finding:
    headline, *details = told
    return Finding(headline, panel, " ".join(details))


def _unlike_clocks(comparison: Comparison) -> list[str]:
    """Why a step, or a second, may not be worth the same in each arm."""
    runs = [run for arm in comparison.contest.racing_arms for run in comparison.complete[arm]]
    launches = [run.manifest.launch for run in runs]
    told = []
    if len({run.manifest.steps_per_epoch for run in runs}) > 1:
        told.append("The arms' steps take different amounts of data.")
    if len({(each.device_name, each.threads, each.ranks) for each in launches}) > 1:
        told.append("The runs had different devices, threads or ranks, which moves their seconds.")
    return told


def _spectral_finding(comparison: Comparison, panels: Panels) -> Finding:
    """The spectral figure in which the entrants differ most clearly, and how it moved."""
    titles = {column.name: column.title for column in with_exponents(comparison.columns)}

    def describe(key: FigureKey) -> str:
        return f"{titles[key.figure]} of {key.spectrum}"

    tested = _corrected_over_all_figures(comparison)
    detected = [pair for pair in tested if pair[1].verdict.is_significant]
    detected.sort(key=lambda pair: pair[1].test.p or 0.0)

    opening = []
    closing = []
    if detected:
        # The weights' own spectrum says what was learnt, and the others how.
        key, contrast = min(detected, key=lambda pair: pair[0].spectrum != WEIGHTS)
        opening.append(
            f"{contrast.arm} ends with a detectably {contrast.verdict.reading} {describe(key)} "
            f"than {contrast.versus}. The difference is {interval_text(contrast.test)}: "
            f"{holm_text([contrast.verdict])}."
        )
        others = dict.fromkeys(describe(other) for other, _ in detected)
        del others[describe(key)]
        also = f", among them the {some(others, 4)}" if others else ""
        closing.append(
            f"{len(detected)} of {len(tested)} spectral contrasts pass the correction{also}."
        )
    else:
        key = _default_figure(comparison.curves)
        if tested:
            opening.append(
                "No spectral figure ends detectably apart between the arms, after Holm's "
                f"correction over {len(tested)} contrasts."
            )

    curves = [curve for curve in comparison.curves if curve.key == key]
    entered = [curve for curve in curves if curve.arm in comparison.contest.entered_arms]
    movement = _movement(entered or curves, describe(key))
    return _finding([*opening, movement, *closing], panels.spectral_curve(key))


def _corrected_over_all_figures(comparison: Comparison) -> list[tuple[FigureKey, Contrast]]:
    """The finding picks one figure from all, so its correction must be over them all."""
    entered = set(comparison.contest.entered_arms)
    tested = []
    for contrast in comparison.spectral_contrasts:
        key = contrast.figure
        if key is None or key.type is not None or contrast.test.p is None:
            continue
        if {contrast.arm, contrast.versus} <= entered:
            tested.append((key, contrast))

    verdicts = holm_verdicts([contrast.test for _, contrast in tested])
    return [
        (key, attrs.evolve(contrast, verdict=verdict))
        for (key, contrast), verdict in zip(tested, verdicts, strict=True)
    ]


def _default_figure(curves: Sequence[Curve]) -> FigureKey:
    """What to show if no contrast is detected. The Hill exponent is far steadier than alpha."""
    keys = [curve.key for curve in curves if curve.key.type is None]
    first = min(keys, key=lambda key: key.spectrum != WEIGHTS)
    hill = FigureKey(first.spectrum, None, HILL.name)
    return hill if hill in keys else first


def _movement(curves: Sequence[Curve], subject: str) -> str:
    """Where one figure starts and ends in each arm."""
    start = min(curve.steps[0] for curve in curves)
    end = max(curve.steps[-1] for curve in curves)
    if start == end:
        values = [f"{cell(curve.last.mean)} under {curve.arm}" for curve in curves]
        return f"At step {end:,}, the mean {subject} is {some(values, sentences.MAX_RIVALS)}."

    moves = [
        f"from {cell(curve.first.mean)} to {cell(curve.last.mean)} under {curve.arm}"
        for curve in curves
    ]
    told = some(moves, sentences.MAX_RIVALS)
    return f"Between steps {start:,} and {end:,}, the mean {subject} goes {told}."


def caveats(comparison: Comparison) -> list[str]:
    """Which runs are left out, and what besides their recipes sets the arms apart."""
    told = []
    evaluations = comparison.evaluations.caveat()
    if evaluations:
        told.append(evaluations)
    return told + _runs_left_out(comparison) + _confounders(comparison)


def _runs_left_out(comparison: Comparison) -> list[str]:
    unused_by_status = defaultdict(list)
    analysed_unlike = []
    for arm, members in comparison.members.items():
        for member in members:
            # A recording or a damaged run has no seed.
            name = arm if member.seed is None else f"{arm} seed {member.seed}"
            if member.status != "complete":
                unused_by_status[member.status].append(name)
            elif member.note:
                analysed_unlike.append(name)

    told = []
    for status, names in unused_by_status.items():
        told.append(f"Not in the figures, being {status} ({len(names)}): {some(names, 4)}.")
    if analysed_unlike:
        listed = some(analysed_unlike)
        told.append(f"Not in the spectra's figures, being analysed in another way: {listed}.")
    return told


def _confounders(comparison: Comparison) -> list[str]:
    told = []
    edited = [key for key in comparison.differences if key.startswith(CODE)]
    if edited:
        told.append(f"The arms differ in the {some(edited)}.")
    if any(key.startswith("analysis.fitter") for key in comparison.differences):
        told.append("The arms were fitted in different ways, so their alphas may differ by that.")

    # A run that was resumed under changed code has its digests joined by "+".
    resumed = []
    for arm, runs in comparison.complete.items():
        for run in runs:
            if any("+" in digests for digests in run.training_code.values()):
                resumed.append(f"{arm} seed {run.seed}")
    if resumed:
        told.append(f"A plugin's code changed part-way through {some(resumed)}.")
    return told
