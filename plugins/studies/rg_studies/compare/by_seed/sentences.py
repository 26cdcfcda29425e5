"""What a contest has shown, in words. Only a corrected test may name a winner.

Each public function gives a list of sentences. The first is the finding, and the others qualify it.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ...stats.arrivals import mean_time
from ...stats.contest import Contest
from ...stats.families import LOSS, Setting
from ...stats.intervals import LEVEL
from ...stats.looks import MOST_SEEDS
from ...stats.matches import Result
from ...stats.multiplicity import Reading
from ...stats.tuning import Tuning
from ..phrases import holm_text, interval_text, some, speedup_text

MAX_RIVALS = 4
_RACE_READINGS = {
    Reading.SOONER: "so it arrives detectably sooner",
    Reading.LATER: "so it arrives detectably later on the seeds that they share",
    Reading.UNDETECTABLE: "which could be chance",
    Reading.ONE_SEED: "but one seed cannot name a winner",
    Reading.DIVERGED: "but runs diverged, so no winner is named",
    Reading.FAILED: "but runs failed, so no winner is named",
}


def standing(contest: Contest) -> list[str]:
    """Who has the lowest loss."""
    leader, *others = (entrant.best for entrant in contest.entrants)
    divergences = divergences_of([leader, *others])
    if len(leader.fresh) < 2:
        which = "seed that took no part in choosing it" if leader.chosen_on else "seed"
        opening = f"No arm has more than one {which}, so there is no interval and no winner."
        return [opening, *divergences]
    if not others:
        loss = interval_text(_tuning_of(leader, contest).loss)
        return [f"{leader.arm} has a best validation loss of {loss}.", *divergences]

    results = [result for result in contest.on(LOSS) if result.difference.n > 1]
    own = [result for result in results if result.arm == leader.arm]
    has_won = any(result.verdict.is_significant for result in own)
    return [
        *_leads(leader, own),
        *divergences,
        *_untested(leader, others, own),
        *_among_the_others(leader, results),
        *_confirmation(contest, leader, has_won),
    ]


def _tuning_of(setting: Setting, contest: Contest) -> Tuning:
    return next(tuned for tuned in contest.tuned if tuned.arm == setting.arm)


def _leads(leader: Setting, results: Sequence[Result]) -> list[str]:
    """What the leader's tests against the other entrants say."""
    by_reading = defaultdict(list)
    for result in results:
        by_reading[result.verdict.reading].append(result)

    sentences = []
    for side in (Reading.LOWER, Reading.HIGHER):
        detected = by_reading[side]
        if detected:
            gaps = [f"{each.versus_arm} (by {abs(each.difference.mean):.3g})" for each in detected]
            sentences.append(
                f"{leader.arm} has a detectably {side} best validation loss than "
                f"{some(gaps, MAX_RIVALS)}, with {holm_text(each.verdict for each in detected)}."
            )

    undetected = by_reading[Reading.UNDETECTABLE]
    if undetected:
        sentences += [
            f"{leader.arm} shows no detectable difference in best validation loss from "
            f"{_rivals(undetected)}.",
            f"The mean loss of {leader.arm} is {_gaps(undetected)}.",
            *_open_question(undetected),
        ]

    constant = by_reading[Reading.NO_VARIANCE]
    if constant:
        sentences.append(
            f"The best validation loss of {leader.arm} is {_gaps(constant)} on every seed, so "
            "there is no variance to test against, and no winner."
        )
    return sentences


def _open_question(undetected: Sequence[Result]) -> list[str]:
    """How large a lead is still possible over the nearest rival, and what would settle it."""
    nearest = min(undetected, key=lambda result: abs(result.difference.mean))
    low = nearest.difference.low
    high = nearest.difference.high
    if low is None or high is None or low == high:
        return []

    rival = nearest.versus_arm
    if low < 0 < high:
        possible = f"from {-low:.3g} lower to {high:.3g} higher"
    else:
        least, most = sorted([abs(low), abs(high)])
        side = "lower" if low < 0 else "higher"
        possible = (
            f"from {least:.3g} to {most:.3g} {side}, but the test for a winner is stricter than "
            "this interval"
        )
    sentences = [f"Against {rival}, the 95% confidence interval runs {possible}."]

    p_holm = nearest.verdict.p_holm
    if p_holm is not None and p_holm < LEVEL:
        sentences.append(
            f"Holm's p is {p_holm:.2g}, and a winner on {nearest.difference.n} seeds needs "
            f"p < {nearest.verdict.level:.2g}, so that it is safe to add seeds and compare again."
        )

    count = nearest.more_seeds
    if count is None:
        sentences.append(f"Even {MOST_SEEDS} seeds would probably not confirm a gap of this size.")
    else:
        seeds = "1 more seed" if count == 1 else f"{count} more seeds"
        sentences.append(f"If the measured gap is real, about {seeds} should confirm it.")
    return sentences


def _rivals(results: Sequence[Result]) -> str:
    return some([result.versus_arm for result in results], MAX_RIVALS)


def _gaps(results: Sequence[Result]) -> str:
    """Where the leader's loss lies, as in "0.4 below that of b". Even a large gap may be chance."""
    gaps = []
    for result in results[:MAX_RIVALS]:
        gap = result.difference.mean
        if gap == 0:
            gaps.append(f"equal to that of {result.versus_arm}")
        else:
            side = "above" if gap > 0 else "below"
            gaps.append(f"{abs(gap):.3g} {side} that of {result.versus_arm}")
    return some(gaps)


def divergences_of(settings: Sequence[Setting]) -> list[str]:
    """A sentence on the settings that diverged in some run, and one on those that failed."""
    diverged = []
    failed = []
    for setting in settings:
        if setting.diverged:
            diverged.append(
                f"{setting.arm} diverged in {setting.diverged} of its {setting.runs} runs"
            )
        if setting.failed:
            failed.append(f"{setting.arm} failed in {setting.failed} of its {setting.runs} runs")

    sentences = []
    if diverged:
        sentences.append(f"{some(diverged, MAX_RIVALS)}, and an arm that diverges cannot win.")
    if failed:
        sentences.append(f"{some(failed, MAX_RIVALS)}, and cannot win until those are run again.")
    return sentences


def _untested(leader: Setting, others: Sequence[Setting], own: Sequence[Result]) -> list[str]:
    """The rivals against which the leader has no verdict, and why."""
    sentences = []
    causes = {
        Reading.DIVERGED: "diverged",
        Reading.FAILED: "failed",
    }
    for reading, cause in causes.items():
        withheld = [result for result in own if result.verdict.reading == reading]
        if withheld:
            sentences.append(
                f"No winner is named between {leader.arm} and {_rivals(withheld)}, since runs "
                f"{cause}. On the remaining seeds, the mean loss of {leader.arm} is "
                f"{_gaps(withheld)}."
            )

    paired = {result.versus_arm for result in own}
    unpaired = [other.arm for other in others if other.arm not in paired]
    if unpaired:
        sentences.append(
            f"{leader.arm} shares fewer than two seeds with {some(unpaired)}, so there is no "
            "interval and no winner between them."
        )
    return sentences


def _among_the_others(leader: Setting, results: Sequence[Result]) -> list[str]:
    found = [each for each in results if each.arm != leader.arm and each.verdict.is_significant]
    if not found:
        return []
    claims = [
        f"{each.arm} has a detectably {each.verdict.reading} loss than {each.versus_arm}"
        for each in found
    ]
    p_value = holm_text(each.verdict for each in found)
    return [f"Among the other arms, {some(claims, 3)}, with {p_value}."]


def _confirmation(contest: Contest, leader: Setting, has_won: bool) -> list[str]:
    """Why the choice of the leader's setting does not explain its lead."""
    if leader.chosen_on:
        return [
            f"This result uses the fresh seeds {some(leader.fresh)} alone, since the seeds "
            f"{some(sorted(leader.chosen_on))} were used to choose the arms."
        ]
    if not has_won or all(len(entrant.candidates) == 1 for entrant in contest.entrants):
        return []

    sentences = [
        "The win holds when each seed is scored at the settings that were best on the other seeds."
    ]
    tuned = _tuning_of(leader, contest)
    if tuned.runner_up is None or tuned.lead is None:
        return sentences
    runner_up = f"its family's next best setting ({tuned.runner_up.arm})"
    if tuned.lead.is_significant:
        sentences.append(
            f"{leader.arm} is also detectably better than {runner_up}, with "
            f"{holm_text([tuned.lead])}."
        )
    else:
        rival_loss = fmean(tuned.runner_up.losses.values())
        sentences.append(
            f"The gap between {leader.arm} and {runner_up} could be chance: their mean losses "
            f"are {tuned.loss.mean:.4g} and {rival_loss:.4g}."
        )
    return sentences


def tuning(contest: Contest) -> list[str]:
    """How well the families were tuned, warnings first. Empty if each has only one setting."""
    tunings = contest.tuned
    if all(each.tried == 1 for each in tunings):
        return []

    sentences = _edges(tunings) + _unequal_budgets(tunings)
    if not sentences:
        names = some(each.family.name for each in tunings)
        tried = "were each tried" if len(tunings) > 1 else "was tried"
        sentences.append(
            f"{names} {tried} at {tunings[0].tried} settings, and no best setting is at the edge "
            "of its grid."
        )

    lost = [each.family.name for each in tunings if each.arm is None]
    if lost:
        sentences.append(f"Every run of {some(lost)} diverged.")
    chosen = [each.arm for each in tunings if each.arm and each.tried > 1]
    if chosen:
        sentences.append(f"Tuning chose {some(chosen)}, by the lowest mean loss.")
    return sentences


def _edges(tunings: Sequence[Tuning]) -> list[str]:
    edges = [f"{each.family.name} ({each.edges})" for each in tunings if each.edges]
    if not edges:
        return []
    return [
        f"The best setting is at the edge of the grid for {some(edges, MAX_RIVALS)}, so a "
        "better one may lie beyond it."
    ]


def _unequal_budgets(tunings: Sequence[Tuning]) -> list[str]:
    """Budgets are counted in settings or, if those are equal, in runs."""
    unit = "settings" if len({each.tried for each in tunings}) > 1 else "runs"
    families_by_budget = defaultdict(list)
    for each in tunings:
        budget = each.tried if unit == "settings" else each.runs
        families_by_budget[budget].append(each.family.name)
    if len(families_by_budget) == 1:
        return []

    largest_first = sorted(families_by_budget.items(), reverse=True)
    spent = []
    for budget, names in largest_first:
        units = unit.removesuffix("s") if budget == 1 else unit
        spent.append(f"{budget} {units} for {some(names)}")
    return [f"The tuning budgets are unequal: {'; '.join(spent)}."]


def race(contest: Contest, target: float) -> list[str]:
    """Who reaches the target soonest, in steps and then in seconds, and who never does."""
    goal = f"a validation loss of {target:g}"
    in_steps = _soonest(contest, "steps", goal) or [_nobody(contest, goal)]
    in_seconds = _soonest(contest, "seconds", "the target")
    return [*in_steps, *in_seconds, *_untimed(contest), *_missed(contest)]


def _nobody(contest: Contest, goal: str) -> str:
    if any(tuned.diverged for tuned in contest.tuned):
        return f"No arm reaches {goal} in every run without diverging."
    return f"No arm reaches {goal} in every run."


def _soonest(contest: Contest, clock: str, goal: str) -> list[str]:
    """Empty unless some arm that never diverged has arrived in every run."""
    times = {}
    for setting in contest.soonest(clock):
        time = mean_time(setting.arrivals.values(), clock)
        if time.n and not setting.diverged:
            times[setting] = time
    if not times:
        return []
    first = min(times, key=lambda setting: times[setting].mean)

    unit = "steps" if clock == "steps" else "seconds of training"
    opening = f"{first.arm} reaches {goal} in about {interval_text(times[first])} {unit}."
    speedups = _speedups(first, contest.on(clock))
    # The first speed-up belongs to the finding itself.
    sentences = [" ".join([opening, *speedups[:1]]), *speedups[1:]]

    if clock == "steps" and any(_arrive_together(first, other) for other in times):
        sentences.append(
            "Some of these arms arrive between the same two evaluations; a lower "
            "train.eval_every would time them more closely."
        )
    return sentences


def _speedups(setting: Setting, results: Sequence[Result]) -> list[str]:
    """The setting's speed-ups over its rivals, in a sentence for each kind of verdict."""
    by_reading = defaultdict(list)
    for result in results:
        if setting.arm == result.arm:
            speedup = result.speedup
        elif setting.arm == result.versus_arm:
            speedup = result.speedup.reversed()
        else:
            continue
        by_reading[speedup.verdict.reading].append(speedup)

    sentences = []
    for reading, words in _RACE_READINGS.items():
        speedups = by_reading[reading]
        if not speedups:
            continue
        factors = [f"{speedup_text(each)} over {each.versus_arm}" for each in speedups]
        if speedups[0].verdict.is_significant:
            words += f", with {holm_text(each.verdict for each in speedups)}"
        sentences.append(f"Its speed-up is {some(factors, MAX_RIVALS)}, {words}.")
    return sentences


def _arrive_together(one: Setting, other: Setting) -> bool:
    """Whether, on some seed, the evaluations cannot say which of two arms was the sooner."""
    if one is other:
        return False
    for seed in one.arrivals.keys() & other.arrivals.keys():
        ours = one.time(seed, "steps")
        theirs = other.time(seed, "steps")
        if ours.low < ours.high and ours.high == theirs.high:
            return True
    return False


def _untimed(contest: Contest) -> list[str]:
    settings = [setting for entrant in contest.entrants for setting in entrant.candidates]
    arrivals = [arrival for setting in settings for arrival in setting.arrivals.values()]
    untimed = sum(arrival.seconds is None for arrival in arrivals)
    if not untimed:
        return []
    return [
        f"{untimed} of the {len(arrivals)} runs have no record of their training times, so "
        "their families are compared in steps only."
    ]


def _missed(contest: Contest) -> list[str]:
    counts = []
    for setting in contest.soonest("steps"):
        missed = sum(not arrival.reached for arrival in setting.arrivals.values())
        if missed:
            counts.append(f"{missed} of the {len(setting.arrivals)} runs of {setting.arm}")
    if not counts:
        return []
    return [f"The target is never reached in {some(counts)}."]
