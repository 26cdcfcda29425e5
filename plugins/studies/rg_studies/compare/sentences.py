"""What a contest has shown, in words. Only a corrected test may name a winner."""

from collections import defaultdict
from collections.abc import Sequence

from rgcore.base.console import Row

from .contest import AT_LEAST, AT_MOST, Contest
from .intervals import DIVERGED, NO_VARIANCE, ONE_SEED, UNDETECTABLE, is_detected
from .target import target_row
from .tuning import LOSS, Setting
from .wording import some, speedup, with_interval

MAX_RIVALS = 4
_OPPOSITE = {"sooner": "later", "later": "sooner", AT_LEAST: AT_MOST, AT_MOST: AT_LEAST}
_RACE_READINGS = {
    "sooner": "detectably sooner",
    "later": "detectably later on the seeds that they share",
    UNDETECTABLE: "no detectable difference, after Holm's correction",
    ONE_SEED: "one seed, so no winner",
    DIVERGED: "runs diverged, so no winner",
}


def standing(contest: Contest) -> list[str]:
    """Who has the lowest loss. The first sentence is the finding, and the others qualify it."""
    leader, *others = (entrant.best for entrant in contest.entrants)
    divergences = _divergences([leader, *others])
    if len(leader.fresh) < 2:
        which = "seed that took no part in choosing it" if leader.chosen_on else "seed"
        opening = f"No arm has more than one {which}, so there is no interval and no winner."
        return [opening, *divergences]
    if not others:
        (tuned,) = (row for row in contest.tuned if row["arm"] == leader.arm)
        opening = f"{leader.arm} has a best validation loss of {with_interval(tuned, 'loss')}."
        return [opening, *divergences]

    rows = [row for row in contest.on(LOSS) if row["n"] > 1]
    own = [row for row in rows if row["arm"] == leader.arm]
    sentences = _leads(leader, own) + divergences
    flattered = [_with_gap(row) for row in own if row["reading"] == DIVERGED]
    if flattered:
        sentences.append(
            f"No winner is named between {leader.arm} and {some(flattered, MAX_RIVALS)}, since "
            "the gap leaves out the seeds that diverged."
        )
    matched = {row["versus_arm"] for row in own}
    unpaired = [each.arm for each in others if each.arm not in matched]
    if unpaired:
        sentences.append(
            f"{leader.arm} shares fewer than two seeds with {some(unpaired)}, so there is no "
            "interval and no winner between them."
        )
    behind = [row for row in rows if row["arm"] != leader.arm and is_detected(row)]
    if behind:
        told = [f"{r['arm']} is detectably {r['reading']} than {r['versus_arm']}" for r in behind]
        sentences.append(f"Among the others, {some(told, 3)}: {corrected(behind)}.")
    return sentences + _confirmation(contest, leader, any(map(is_detected, own)))


def _leads(leader: Setting, rows: Sequence[Row]) -> list[str]:
    """What the leader's tests against the other entrants say."""
    by_reading = defaultdict(list)
    for row in rows:
        by_reading[row["reading"]].append(row)

    sentences = []
    for side in ("lower", "higher"):
        if by_reading[side]:
            gaps = [f"{row['versus_arm']} (by {abs(row['mean']):.3g})" for row in by_reading[side]]
            sentences.append(
                f"{leader.arm} has a detectably {side} best validation loss than "
                f"{some(gaps, MAX_RIVALS)}: {corrected(by_reading[side])}."
            )
    if by_reading[UNDETECTABLE]:
        rivals = some([_with_gap(row) for row in by_reading[UNDETECTABLE]], MAX_RIVALS)
        sentences.append(
            f"In best validation loss, {leader.arm} shows no detectable difference from "
            f"{rivals}, after Holm's correction."
        )
    if by_reading[NO_VARIANCE]:
        rivals = some([_with_gap(row) for row in by_reading[NO_VARIANCE]], MAX_RIVALS)
        sentences.append(
            f"{leader.arm} differs from {rivals} by the same in every seed, so there is no "
            "variance to test against, and no winner."
        )
    return sentences


def _divergences(settings: Sequence[Setting]) -> list[str]:
    counts = [
        f"{each.arm} diverged in {each.diverged} of its {each.diverged + len(each.losses)} runs"
        for each in settings
        if each.diverged
    ]
    if not counts:
        return []
    return [f"{some(counts, MAX_RIVALS)}, and an arm that diverges cannot win."]


def _with_gap(row: Row) -> str:
    """The rival, and where its mean lies: with few seeds even a large gap goes undetected."""
    if row["mean"] == 0:
        return f"{row['versus_arm']} (the same mean)"
    side = "lower" if row["mean"] > 0 else "higher"
    return f"{row['versus_arm']} (mean {abs(row['mean']):.3g} {side})"


def corrected(rows: Sequence[Row]) -> str:
    """The largest corrected p-value behind a sentence."""
    largest = max(row["p_holm"] for row in rows)
    size = "< 1e-06" if largest < 1e-6 else f"{'=' if len(rows) == 1 else '≤'} {largest:.2g}"
    return f"Holm's p {size}"


def _confirmation(contest: Contest, leader: Setting, has_won: bool) -> list[str]:
    if leader.chosen_on:
        return [
            f"This rests on the fresh seeds {some(list(map(str, leader.fresh)))} alone, since "
            f"{some(list(map(str, sorted(leader.chosen_on))))} chose the arms."
        ]
    if not has_won or all(len(entrant.candidates) == 1 for entrant in contest.entrants):
        return []
    sentences = ["The lead holds when each seed is scored at the settings that the others choose."]
    tuned = next(row for row in contest.tuned if row["arm"] == leader.arm)
    if tuned["rival"] and is_detected(tuned):
        sentences.append(
            f"That setting is detectably ahead of its family's runner-up, {tuned['rival']}: "
            f"{corrected([tuned])}."
        )
    elif tuned["rival"]:
        sentences.append(f"That setting cannot be told from {tuned['rival']}.")
    return sentences


def tuning(contest: Contest) -> list[str]:
    """Warnings first, if there are any. Empty unless some family has several settings."""
    rows = contest.tuned
    if all(row["tried"] == 1 for row in rows):
        return []
    sentences = []
    if edges := [f"{row['family']} ({row['edge']})" for row in rows if row["at_edge"]]:
        sentences.append(
            f"The best setting is at the edge of the grid for {some(edges, MAX_RIVALS)}, so a "
            "better one may lie beyond it."
        )
    unit = "settings" if len({row["tried"] for row in rows}) > 1 else "runs"
    budgets = defaultdict(list)
    for row in rows:
        budgets[row["tried" if unit == "settings" else "runs"]].append(row["family"])
    if len(budgets) > 1:
        spent = (f"{count} for {some(budgets[count])}" for count in sorted(budgets, reverse=True))
        sentences.append(f"The tuning budgets are unequal, in {unit}: {'; '.join(spent)}.")
    if not sentences:
        each = "Each family was" if len(rows) > 1 else f"{rows[0]['family']} was"
        sentences.append(
            f"{each} tried at {rows[0]['tried']} settings, and no best one is at a grid's edge."
        )
    if lost := [row["family"] for row in rows if row["arm"] is None]:
        sentences.append(f"Every run of {some(lost)} diverged.")
    if bests := [row["arm"] for row in rows if row["arm"] and row["tried"] > 1]:
        sentences.append(f"The settings of least mean loss: {some(bests)}.")
    return sentences


def race(contest: Contest, target: float) -> list[str]:
    """Who reaches the target soonest, in steps and then in seconds, and who never does."""
    goal = f"a validation loss of {target:g}"
    sentences = _soonest(contest, "steps", goal) or [_nobody(contest, goal)]
    sentences += _soonest(contest, "seconds", "it")

    candidates = [each for entrant in contest.entrants for each in entrant.candidates]
    runs = [run for each in candidates for run in each.arrivals.values()]
    untimed = sum(run.seconds is None for run in runs)
    if untimed:
        sentences.append(
            f"{untimed} of the {len(runs)} runs have no record of their training times, so "
            "their families are not raced in seconds."
        )
    short = []
    for setting in contest.soonest("steps"):
        missed = sum(not run.reached for run in setting.arrivals.values())
        if missed:
            short.append(f"{missed} of {len(setting.arrivals)} of {setting.arm}")
    if short:
        sentences.append(f"Runs that never reach it: {some(short)}.")
    return sentences


def _nobody(contest: Contest, goal: str) -> str:
    settings = (each for family in contest.families for each in family.settings)
    if any(each.diverged for each in settings):
        return f"No arm reaches {goal} in every run without diverging."
    return f"No arm reaches {goal} in every run."


def _soonest(contest: Contest, clock: str, goal: str) -> list[str]:
    """Empty unless some arm that never diverged has arrived in every run."""
    times = {}
    for setting in contest.soonest(clock):
        row = target_row(list(setting.arrivals.values()))
        if row[clock] is not None and not setting.diverged:
            times[setting] = row
    if not times:
        return []
    first = min(times, key=lambda setting: times[setting][clock])

    by_reading = defaultdict(list)
    for row in contest.on(f"{clock}_speedup"):
        if first.arm in (row["arm"], row["versus_arm"]):
            seen = row if row["arm"] == first.arm else reversed_speedup(row)
            by_reading[seen["reading"]].append(seen)
    clauses = []
    for reading, words in _RACE_READINGS.items():
        rows = by_reading[reading]
        if rows:
            rivals = some([f"{speedup(r)} over {r['versus_arm']}" for r in rows], MAX_RIVALS)
            sure = f", {corrected(rows)}" if is_detected(rows[0]) else ""
            clauses.append(f"Its speed-up is {rivals}: {words}{sure}.")

    unit = "steps" if clock == "steps" else "seconds of training"
    opening = f"{first.arm} reaches {goal} in about {with_interval(times[first], clock)} {unit}."
    sentences = [" ".join([opening, *clauses[:1]]), *clauses[1:]]
    if clock == "steps" and any(_arrive_together(first, other) for other in times):
        sentences.append(
            "Some of these arms arrive between the same two evaluations; a lower "
            "train.eval_every would time them more closely."
        )
    return sentences


def _arrive_together(one: Setting, other: Setting) -> bool:
    """Whether, on some seed, the evaluations cannot say which of two arms was the sooner."""
    if one is other:
        return False
    for seed in one.arrivals.keys() & other.arrivals.keys():
        ours = one.time(seed, "steps")
        if ours.low < ours.high == other.time(seed, "steps").high:
            return True
    return False


def reversed_speedup(row: Row) -> Row:
    """A speed-up as the other arm sees it."""
    ends = {"mean": row["mean"], "low": row["high"], "high": row["low"]}
    return (
        row
        | {key: None if end is None else 1 / end for key, end in ends.items()}
        | {key: _OPPOSITE.get(row[key], row[key]) for key in ("reading", "bound")}
        | {"arm": row["versus_arm"], "versus_arm": row["arm"]}
    )
