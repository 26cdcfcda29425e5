"""What a contest has shown, in words. Only a corrected test may name a winner."""

from collections import defaultdict
from collections.abc import Sequence

from ...base.console import Row, cell
from .contest import AT_LEAST, AT_MOST, LOSS, Contest
from .intervals import ONE_SEED, UNDETECTABLE, is_detected
from .target import target_row
from .tuning import Setting
from .wording import some, speedup, with_interval

MAX_RIVALS = 4
_OPPOSITE = {"sooner": "later", "later": "sooner", AT_LEAST: AT_MOST, AT_MOST: AT_LEAST}


def standing(contest: Contest) -> list[str]:
    """Who has the lowest loss. The first sentence is the finding, and the others qualify it."""
    leader, *others = (entrant.best for entrant in contest.entrants)
    if len(leader.fresh) < 2:
        which = "seed that took no part in choosing it" if leader.chosen_on else "seed"
        return [f"No arm has more than one {which}, so there is no interval and no winner."]
    rows = [row for row in contest.on(LOSS) if row["n"] > 1]
    own = [row for row in rows if row["arm"] == leader.arm]
    if not others:
        (tuned,) = (row for row in contest.tuned if row["arm"] == leader.arm)
        return [f"{leader.arm} has a best validation loss of {with_interval(tuned, 'loss')}."]
    sentences = []
    for side in ("lower", "higher"):
        if beaten := [row for row in own if row["reading"] == side]:
            gaps = some(
                [f"{r['versus_arm']} (by {abs(r['mean']):.3g})" for r in beaten], MAX_RIVALS
            )
            sentences.append(
                f"{leader.arm} has a detectably {side} best validation loss than {gaps}: "
                f"{corrected(beaten)}."
            )
    if level := [_with_gap(row) for row in own if row["reading"] == UNDETECTABLE]:
        sentences.append(
            f"In best validation loss, {leader.arm} shows no detectable difference from "
            f"{some(level, MAX_RIVALS)}, after Holm's correction."
        )
    matched = {row["versus_arm"] for row in own}
    if unpaired := [each.arm for each in others if each.arm not in matched]:
        sentences.append(
            f"{leader.arm} shares fewer than two seeds with {some(unpaired)}, so there is no "
            "interval and no winner between them."
        )
    if behind := [row for row in rows if row["arm"] != leader.arm and is_detected(row)]:
        told = [f"{r['arm']} is detectably {r['reading']} than {r['versus_arm']}" for r in behind]
        sentences.append(f"Among the others, {some(told, 3)}: {corrected(behind)}.")
    if leader.diverged:
        sentences.append(
            f"But {leader.arm} diverged in {leader.diverged} of its runs, which this leaves out."
        )
    return sentences + _confirmation(contest, leader, any(map(is_detected, own)))


def _with_gap(row: Row) -> str:
    """The rival, and where its mean lies: with few seeds even a large gap goes undetected."""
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
        sentences.append(f"That setting is detectably its family's best: {corrected([tuned])}.")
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
    bests = [entrant.best for entrant in contest.entrants]
    counts = {each.arm: target_row(list(each.arrivals.values())) for each in bests}
    goal = f"a validation loss of {target:g}"
    sentences = _soonest(contest, counts, "steps", goal) or [f"No arm reaches {goal} in every run."]
    sentences += _soonest(contest, counts, "seconds", "it")
    runs = [run for each in bests for run in each.arrivals.values()]
    if untimed := sum(run.seconds is None for run in runs):
        sentences.append(
            f"{untimed} of these {len(runs)} runs have no record of their training times, so "
            "their arms have no seconds."
        )
    if short := [
        f"{row['runs'] - row['reached']} of {row['runs']} of {arm}"
        for arm, row in counts.items()
        if row["reached"] < row["runs"]
    ]:
        sentences.append(f"Runs that never reach it: {some(short)}.")
    return sentences


def _soonest(contest: Contest, counts: dict[str, Row], clock: str, goal: str) -> list[str]:
    if not (times := {arm: row[clock] for arm, row in counts.items() if row[clock] is not None}):
        return []
    first = min(times, key=times.__getitem__)
    by_reading = defaultdict(list)
    for row in contest.on(f"{clock}_speedup"):
        if first in (row["arm"], row["versus_arm"]):
            seen = row if row["arm"] == first else reversed_speedup(row)
            by_reading[seen["reading"]].append(seen)
    clauses = []
    for reading, words in (
        ("sooner", "detectably sooner"),
        ("later", "detectably later on the seeds that they share"),
        (UNDETECTABLE, "no detectable difference, after Holm's correction"),
        (ONE_SEED, "one seed, so no winner"),
    ):
        if rows := by_reading[reading]:
            rivals = some([f"{speedup(r)} over {r['versus_arm']}" for r in rows], MAX_RIVALS)
            sure = f", {corrected(rows)}" if is_detected(rows[0]) else ""
            clauses.append(f"Its speed-up is {rivals}: {words}{sure}.")
    unit = "steps" if clock == "steps" else "seconds of training"
    opening = f"{first} reaches {goal} in {cell(times[first])} {unit}."
    return [" ".join([opening, *clauses[:1]]), *clauses[1:]]


def reversed_speedup(row: Row) -> Row:
    """A speed-up as the other arm sees it."""
    ends = {"mean": row["mean"], "low": row["high"], "high": row["low"]}
    return (
        row
        | {key: None if end is None else 1 / end for key, end in ends.items()}
        | {key: _OPPOSITE.get(row[key], row[key]) for key in ("reading", "bound")}
        | {"arm": row["versus_arm"], "versus_arm": row["arm"]}
    )
