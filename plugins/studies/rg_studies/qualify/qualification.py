"""Judges one stage of a qualification."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from rgcore import InputError
from rgcore.base.console import Row
from rgcore.seams.specs import Draft, Registry, Spec, has_ended

from ..compare.by_seed.evaluations import SharedEvaluations, unequal_lengths
from ..compare.by_seed.sentences import standing
from ..compare.grouping import Arms, full_method_of, group_into_arms
from ..compare.members import Trained, ended, find
from ..compare.phrases import interval_text
from ..stats.contest import Contest
from ..stats.families import Family, Setting
from ..stats.intervals import Interval, t_interval
from ..stats.multiplicity import Reading, Verdict
from ..stats.tuning import compare_settings
from ..sweep.folder import Record, SweepFolder
from .judging import Scores, Trace, judge
from .next_spec import NEXT_STAGE, next_spec, write_spec

MAX_RUNS_LISTED = 20
_NO_SCORES = Scores(0, 0, 0, 0)  # for sorting an arm that has diverged


@attrs.define(kw_only=True)
class Candidate:
    """An arm at one stage. Its later fields are filled in as the stage is judged."""

    arm: str
    optimizer: str  # with its interventions, which make another method of it
    passed: bool
    reason: str
    scores: Scores | None
    setting: Setting | None  # None unless every run was free of faults
    rank: int | None = None  # among the arms of its optimizer
    against_first: Verdict | None = None  # of the first-ranked arm's loss minus this one's
    chosen: Interval | None = None  # in the last stage, its loss on the seeds that chose it
    fresh: Interval | None = None  # and on the others

    @property
    def p_holm(self) -> float | None:
        return self.against_first.p_holm if self.against_first else None

    @property
    def reading(self) -> str | None:
        if self.against_first is None:
            return None
        if self.against_first.reading == Reading.LOWER:
            return "detectably behind"
        return self.against_first.reading.value


@attrs.frozen
class Qualification:
    """The result of one stage."""

    stage: str
    candidates: list[Candidate]
    next_spec: Path | None = None  # the file that has been written
    contest: Contest | None = None  # of the last stage, on its fresh seeds

    @property
    def findings(self) -> list[str]:
        return [" ".join(standing(self.contest))] if self.contest else []

    def to_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "stage": self.stage,
            "candidates": [self._json_row(candidate) for candidate in self.candidates],
            "next_spec": self.next_spec,
        }
        if self.contest:
            result["fresh_seeds"] = list(self.contest.families[0].best.fresh)
            result["winners"] = [each.row() for each in self.contest.results]
            result["findings"] = self.findings
        return result

    def _json_row(self, candidate: Candidate) -> Row:
        row: Row = {
            "arm": candidate.arm,
            "optimizer": candidate.optimizer,
            "passed": candidate.passed,
            "rank": candidate.rank,
            "reason": candidate.reason,
        }
        if candidate.scores:
            row |= candidate.scores._asdict()
        if self.stage in NEXT_STAGE:
            row |= {"p_holm": candidate.p_holm, "reading": candidate.reading}
        if candidate.chosen and candidate.fresh:
            row |= candidate.chosen.named_columns("chosen")
            row |= candidate.fresh.named_columns("fresh")
        return row

    def table(self) -> list[Row]:
        """The candidates, for the terminal."""
        return [_table_row(candidate) for candidate in self.candidates]


def _table_row(candidate: Candidate) -> Row:
    scores = candidate.scores._asdict() if candidate.scores else {}
    return {
        "arm": candidate.arm,
        "passed": "yes" if candidate.passed else "no",
        "rank": candidate.rank,
        **{name.replace("_", " "): scores.get(name) for name in Scores._fields},
        "seeds that chose": candidate.chosen.mean_or_none if candidate.chosen else None,
        "fresh seeds": interval_text(candidate.fresh),
        "Holm's p": candidate.p_holm,
        "against the first": candidate.reading,
        "reason": candidate.reason,
    }


def qualify(
    path: Path,
    out: Path | None,
    registry: Registry,
    *,
    max_drift: float,
    max_jump: float,
    allow_changed_code: bool,
) -> Qualification:
    """Judges the sweep at `path`. If any arm goes on, writes the next stage's spec to `out`."""
    record = SweepFolder(path).record()
    stage = record["settings"].get("stage", "screen")
    arms = _finished(group_into_arms(find([path]), allow_changed_code))
    _check_recipes(arms, record, registry, allow_changed_code)

    candidates = _judge_arms(arms, max_drift, max_jump)
    families = _rank_each_optimizer(candidates, keep_one=stage == "rank")
    if not families:
        return Qualification(stage, candidates)
    if stage not in NEXT_STAGE:
        _split_by_seeds(candidates)
        return Qualification(stage, candidates, contest=Contest(families))

    _test_against_first(candidates, families)
    following = NEXT_STAGE[stage]
    survivors = {each.arm: each.optimizer for each in candidates if each.passed}
    out = out or path / f"{following}.toml"
    write_spec(out, next_spec(record, following, survivors, registry))
    return Qualification(stage, candidates, next_spec=out)


def _finished(arms: Arms) -> dict[str, list[Trained]]:
    """The same arms, or a refusal unless all have run to their ends, alike in seeds and length."""
    unfinished = []
    for arm, members in arms.items():
        for run in members:
            if not run.has_ended:
                unfinished.append(f"\n  {arm}, seed {run.seed}: {run.status} {run.note}".rstrip())
    if unfinished:
        listed = "".join(unfinished[:MAX_RUNS_LISTED])
        raise InputError(f"Finish the sweep first, by running it again:{listed}")

    seed_sets = {frozenset(run.seed for run in members) for members in arms.values()}
    if len(seed_sets) > 1:
        raise InputError("The arms have run on different seeds. Run the sweep again with them all.")

    finished = {arm: ended(members) for arm, members in arms.items()}
    lengths = unequal_lengths(finished)
    if lengths:
        raise InputError(
            f"The arms trained for different lengths, so none can be ranked: {lengths}."
        )
    return finished


def _check_recipes(
    arms: dict[str, list[Trained]], record: Record, registry: Registry, allow_changed_code: bool
) -> None:
    """Only a recipe that has run may be promoted, so each run must be what sweep.json says."""
    for arm, runs in arms.items():
        draft = Draft(record["base"], arm).override(record["arms"][arm]["changes"])
        for run in runs:
            spec = draft.override({"seed": run.seed}).check(Spec, registry)
            # This raises InputError for a run that the spec would not have made.
            has_ended(run.path, spec, allow_changed_code=allow_changed_code)


def _judge_arms(
    arms: dict[str, list[Trained]], max_drift: float, max_jump: float
) -> list[Candidate]:
    """The candidates by optimizer. Of each, those that passed come first, from the best down."""
    evaluations = SharedEvaluations(arms)
    candidates = []
    for arm, runs in arms.items():
        traces = [Trace.of(run, evaluations.of(run)) for run in runs]
        judgement = judge(traces, max_drift, max_jump)
        setting = None
        if judgement.passed:
            losses = {trace.seed: trace.best_loss for trace in traces}
            setting = Setting(arm, losses, chosen_on=runs[0].chosen_on)
        candidate = Candidate(
            arm=arm,
            optimizer=full_method_of(runs[0].manifest.spec),
            passed=judgement.passed,
            reason=judgement.reason,
            scores=judgement.scores,
            setting=setting,
        )
        candidates.append(candidate)

    candidates.sort(key=lambda each: (each.optimizer, not each.passed, each.scores or _NO_SCORES))
    return candidates


def _rank_each_optimizer(candidates: Sequence[Candidate], keep_one: bool) -> list[Family]:
    """Numbers the sorted candidates that passed, and gives a family of them for each optimizer."""
    families = []
    passed = [candidate for candidate in candidates if candidate.passed]
    for optimizer, group in itertools.groupby(passed, key=lambda each: each.optimizer):
        ranked = list(group)
        for rank, candidate in enumerate(ranked, 1):
            candidate.rank = rank
            if keep_one and rank > 1:
                _eliminate(candidate, ranked[0])
        families.append(Family(optimizer, [each.setting for each in ranked if each.setting]))
    return families


def _eliminate(candidate: Candidate, first: Candidate) -> None:
    assert candidate.scores is not None and first.scores is not None  # both have passed
    candidate.passed = False
    candidate.reason = f"behind {first.arm} on {candidate.scores.first_difference(first.scores)}"


def _test_against_first(candidates: Sequence[Candidate], families: Sequence[Family]) -> None:
    """A rank is only an order. This says whether the first is detectably ahead of each other."""
    verdicts = compare_settings(families)
    firsts = {family.name: family.best.arm for family in families}
    for candidate in candidates:
        if candidate.optimizer in firsts:
            candidate.against_first = verdicts.get((firsts[candidate.optimizer], candidate.arm))


def _split_by_seeds(candidates: Sequence[Candidate]) -> None:
    """The seeds that chose an arm flatter it, so its loss on the others is given apart."""
    for candidate in candidates:
        setting = candidate.setting
        if setting:
            chosen = [loss for seed, loss in setting.losses.items() if seed in setting.chosen_on]
            candidate.chosen = t_interval(chosen)
            candidate.fresh = t_interval(list(setting.fresh.values()))
