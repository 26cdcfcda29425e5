"""The findings that open a comparison, each with the picture that shows it, and the caveats."""

import math
from collections import defaultdict
from collections.abc import Sequence

import attrs

from rg_reports.api import (
    ALPHA,
    LEVEL,
    NOTABLE,
    NOTHING,
    TAIL_EXCESS,
    Claim,
    FigureKey,
    Panel,
    about_alerts,
)

from ...stats.families import LOSS
from ...stats.multiplicity import holm
from ..figures import WEIGHTS, with_exponents
from ..members import CODE, trained
from ..phrases import some
from . import sentences
from .comparison import Comparison
from .contrasts import Contrast
from .evaluations import unequal_lengths
from .panels import Panels

LEVEL_AFTER_A_WINNER = 0.05
MAX_RUNS_WITH_ALERTS = 2
WEIGHT_TAILS = FigureKey(WEIGHTS, None, TAIL_EXCESS.name)
DIVERGED = "diverged"  # a kind of finding


@attrs.frozen
class Answer:
    """What one question came to. It is a finding only if its test has passed."""

    claim: Claim
    has_passed: bool


def findings(comparison: Comparison, panels: Panels) -> tuple[list[Claim], list[str]]:
    """The findings, and remarks on the questions whose tests did not pass.

    Alerts come first, and then the loss, the time to a target, the tuning and the spectra.
    """
    alerts = _alerts(comparison)
    if not comparison.ranking:
        text = "No run is complete, so there is nothing to compare."
        return (alerts, [text]) if alerts else ([Claim(NOTHING, "", text)], [])

    answers = _contest_answers(comparison, panels)
    has_winner = any(each.has_passed and each.claim.kind != DIVERGED for each in answers)
    passed = [*alerts, *(answer.claim for answer in answers if answer.has_passed)]
    others = [answer.claim for answer in answers if not answer.has_passed]

    # The contest has used up nearly all of the chance of a false finding that a report may take.
    # But once it has shown that the arms differ, a further finding no longer adds to that chance.
    spectral = _spectral_claim(comparison, panels, LEVEL_AFTER_A_WINNER if has_winner else LEVEL)
    if spectral:
        passed.append(spectral)
    if not passed:
        passed.append(attrs.evolve(others.pop(0), kind=NOTHING, where=""))
    return passed, [f"{claim.text} {claim.detail}".strip() for claim in others]


def _alerts(comparison: Comparison) -> list[Claim]:
    """The first alert of each run that has any. The last claim names the runs that are left."""
    firsts = {}
    for arm, members in comparison.members.items():
        for member in trained(members):
            name = f"{arm} seed {member.seed}"
            for claim in about_alerts(member.run.rows("alerts")[:1], owner=name):
                firsts[name] = claim

    claims = list(firsts.values())[:MAX_RUNS_WITH_ALERTS]
    others = list(firsts)[MAX_RUNS_WITH_ALERTS:]
    if others:
        claims.append(Claim("alert", "", f"There are also alerts in {some(others, 4)}."))
    return claims


def _contest_answers(comparison: Comparison, panels: Panels) -> list[Answer]:
    contest = comparison.contest
    leader = contest.entered_arms[0]

    standing = sentences.standing(contest)
    lengths = unequal_lengths(comparison.complete)
    if lengths:
        uneven = (
            f"The arms trained for different lengths, so this is not a fair contest: {lengths}."
        )
        standing.insert(0, uneven)
    has_winner = any(result.verdict.is_significant for result in contest.on(LOSS))
    divergences = sentences.divergences_of([entrant.best for entrant in contest.entrants])
    if divergences and not has_winner:  # that needs no test, and explains why nobody has won
        standing = list(dict.fromkeys([*divergences, *standing]))
        answers = [Answer(_claim(DIVERGED, "", standing, panels.standing()), has_passed=True)]
    else:
        answers = [Answer(_claim("winner", leader, standing, panels.standing()), has_winner)]

    if comparison.target is not None:
        race = sentences.race(contest, comparison.target) + _unlike_clocks(comparison)
        races = [*contest.on("steps"), *contest.on("seconds")]
        is_decided = any(result.speedup.verdict.is_significant for result in races)
        answers.append(Answer(_claim("race", "", race, panels.race(comparison.target)), is_decided))

    tuning = sentences.tuning(contest)
    if tuning:
        # Among settings that are all alike, chance decides whether the best one is at an edge.
        has_lead = any(tuned.lead and tuned.lead.is_significant for tuned in contest.tuned)
        claim = _claim("tuning", "", tuning, panels.tuning())
        answers.append(Answer(claim, has_winner or has_lead))
    return answers


def _claim(kind: str, where: str, told: Sequence[str], panel: Panel | None) -> Claim:
    headline, *details = told
    return Claim(kind, where, headline, panel, " ".join(details))


def _unlike_clocks(comparison: Comparison) -> list[str]:
    """Why a step, or a second, may not be worth the same in each arm."""
    runs = [run for arm in comparison.contest.racing_arms for run in comparison.complete[arm]]
    launches = [run.manifest.launch for run in runs]
    told = []
    if len({run.manifest.steps_per_epoch for run in runs}) > 1:
        told.append("A step uses more data in some arms than in others.")
    if len({(each.device_name, each.threads, each.ranks) for each in launches}) > 1:
        told.append("The runs had different devices, threads or ranks, which affects their times.")
    return told


def _spectral_claim(comparison: Comparison, panels: Panels, level: float) -> Claim | None:
    """That two entrants end apart in the weights' tail excess, or else in another figure."""
    entered = set(comparison.contest.entered_arms)
    leading: list[Contrast] = []
    others: list[Contrast] = []
    for each in comparison.spectral_contrasts:
        key = each.figure
        # Alpha is too unsteady to lead, and most tails are too short for it to mean much.
        if key is None or key.type is not None or key.figure == ALPHA.name:
            continue
        if each.test.p is not None and {each.arm, each.versus} <= entered:
            (leading if key == WEIGHT_TAILS else others).append(each)

    contrast = _widest(_detected(leading, level / 2)) or _clearest(_detected(others, level / 2))
    if contrast is None or contrast.figure is None:
        return None

    text = _spectral_text(comparison, contrast, contrast.figure)
    where = f"{contrast.arm}, {contrast.versus}"
    return Claim("spectra", where, text, panels.spectral_curve(contrast.figure))


def _spectral_text(comparison: Comparison, contrast: Contrast, key: FigureKey) -> str:
    """Its numbers have as many decimals as show two digits of the difference."""
    test = contrast.test
    decimals = max(0, 1 - math.floor(math.log10(abs(test.mean))))
    form = f"z.{decimals}f"  # "z" drops the sign of -0.00
    ends = {curve.arm: curve.last.mean for curve in comparison.curves if curve.key == key}
    both = f"{ends[contrast.arm]:{form}} against {ends[contrast.versus]:{form}}"

    if key == WEIGHT_TAILS:
        side = "heavier" if test.mean > 0 else "lighter"
        finding = (
            f"The weight spectra of {contrast.arm} end with {side} tails than those of "
            f"{contrast.versus}: the tail excess is {both}, where noise has 0."
        )
    else:
        titles = {column.name: column.title for column in with_exponents(comparison.columns)}
        side = "higher" if test.mean > 0 else "lower"
        finding = (
            f"{contrast.arm} ends with a {side} {titles[key.figure]} of {key.spectrum} than "
            f"{contrast.versus}: {both}."
        )
    return (
        f"{finding} The 95% confidence interval of the difference is {test.low:{form}} to "
        f"{test.high:{form}}."
    )


def _detected(contrasts: Sequence[Contrast], level: float) -> list[Contrast]:
    """The finding picks one contrast from all, so its correction must be over them all."""
    corrected = holm([contrast.test.p or 0.0 for contrast in contrasts])
    return [each for each, p in zip(contrasts, corrected, strict=True) if p < level]


def _widest(tails: Sequence[Contrast]) -> Contrast | None:
    """Paired seeds can detect a gap in tail excess that is far too small to be worth telling."""
    notable = [each for each in tails if abs(each.test.mean) >= NOTABLE]
    return max(notable, key=lambda each: abs(each.test.mean), default=None)


def _clearest(contrasts: Sequence[Contrast]) -> Contrast | None:
    """Unlike figures have no common scale, so their p-values rank them."""

    def rank(contrast: Contrast) -> tuple[bool, float]:
        # The weights' own spectrum says what was learnt, and the others how.
        is_of_weights = contrast.figure is not None and contrast.figure.spectrum == WEIGHTS
        return not is_of_weights, contrast.test.p or 0.0

    return min(contrasts, key=rank, default=None)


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
        runs = "1 run" if len(names) == 1 else f"{len(names)} runs"
        told.append(f"The results leave out {runs} whose status is {status}: {some(names, 4)}.")
    if analysed_unlike:
        listed = some(analysed_unlike)
        told.append(f"The spectral results leave out runs analysed in another way: {listed}.")
    return told


def _confounders(comparison: Comparison) -> list[str]:
    told = []
    edited = [key for key in comparison.differences if key.startswith(CODE)]
    if edited:
        told.append(f"The arms differ in the {some(edited)}.")
    if any(key.startswith("analysis.fitter") for key in comparison.differences):
        told.append("The arms were fitted in different ways, which can change alpha.")

    if len(set(comparison.shapes.values())) > 1:
        told.append(
            "Where two arms' matrices differ in shape, their spectra are compared in tail excess "
            "alone, since the other spectral statistics depend on the shape."
        )

    # A run that was resumed under changed code has its digests joined by "+".
    resumed = []
    for arm, runs in comparison.complete.items():
        for run in runs:
            if any("+" in digests for digests in run.training_code.values()):
                resumed.append(f"{arm} seed {run.seed}")
    if resumed:
        told.append(f"A plugin's code changed part-way through {some(resumed)}.")
    return told
