"""The three-stage qualification: screen, rank, replicate.

Judging sees a run only as a `Trace`, which has no room for a test metric or a spectrum.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, cast

import attrs
import tomli_w

from rgcore.base.console import Row
from rgcore.base.errors import InputError
from rgcore.base.files import write_bytes
from rgcore.plugin.registry import Registry
from rgcore.spec.draft import Draft, dotted
from rgcore.spec.sections import Spec
from rgcore.training.resume import ResumeCheck

from ..arms import surviving
from ..sweep.folder import CHOSEN_ON, RANK_SEEDS, Record, SweepFolder, earlier_seeds
from .comparison import unequal_lengths
from .contest import Contest
from .evaluations import SharedEvaluations
from .gather import Member, Trained, find, full_name, gather, method_of
from .intervals import named_interval
from .sentences import standing
from .tuning import Family, Setting, setting_contrasts

NEXT_STAGE = {"screen": "rank", "rank": "replicate"}
SEEDS = {"rank": RANK_SEEDS, "replicate": [*RANK_SEEDS, 5003, 6007, 7013, 8017, 9011]}
RANKED_BY = {
    "mean_best": "mean best validation loss",
    "worst_seed": "worst seed",
    "deviation": "standard deviation",
    "drift": "drift",
}
ROWS_BEFORE_A_JUMP = 3


@attrs.frozen
class Trace:
    """All of a run that qualification may look at."""

    seed: int | None
    diverged: bool
    val_losses: list[float]
    update_ratios: list[tuple[int, float]]  # the largest since the row before, by step

    @classmethod
    def of(cls, member: Trained, evaluations: Sequence[Row]) -> "Trace":
        """As the run would have been logged with only those evaluations."""
        steps = {row["step"] for row in evaluations}
        ratios = []
        largest = 0.0
        for row in member.metrics:
            largest = max(largest, row.get("update_ratio") or 0.0)
            if row["step"] in steps and largest:
                ratios.append((row["step"], largest))
                largest = 0.0
        losses = [row["val_loss"] for row in evaluations]
        return cls(member.seed, member.status == "diverged", losses, ratios)

    @property
    def drift(self) -> float:
        return self.val_losses[-1] - min(self.val_losses)

    def fault(self, max_drift: float, max_jump: float) -> str | None:
        if self.diverged:
            return "went non-finite"
        if self.drift > max_drift:
            return f"ended {self.drift:.3g} above its lowest validation loss"
        for at, (step, ratio) in enumerate(self.update_ratios[1:], 1):
            usual = max(r for _, r in self.update_ratios[max(0, at - ROWS_BEFORE_A_JUMP) : at])
            if ratio > max_jump * usual:
                return f"its update-to-weight ratio jumped {ratio / usual:.3g}-fold by step {step}"
        return None


def qualify(
    path: Path,
    out: Path | None,
    registry: Registry,
    *,
    max_drift: float,
    max_jump: float,
    allow_changed_code: bool,
) -> dict[str, Any]:
    record = SweepFolder(path).record()
    stage = record["settings"].get("stage", "screen")
    arms = _finished(gather(find([path]), allow_changed_code))
    if lengths := unequal_lengths(arms):
        raise InputError(
            f"The arms trained for different lengths, so none can be ranked: {lengths}."
        )
    for name, runs in arms.items():  # so that only a recipe which has run is promoted
        spec = Draft(record["base"], name).override(record["arms"][name]["changes"])
        for member in runs:
            seeded = spec.override({"seed": member.seed}).check(Spec, registry)
            ResumeCheck(member.run).continuation(seeded, allow_changed_code)

    evaluations = SharedEvaluations(arms)
    traces = {
        name: [Trace.of(member, evaluations.of(member)) for member in runs]
        for name, runs in arms.items()
    }
    # An intervention makes another method of an optimizer, with a profile of its own.
    rows = [
        {"arm": name, "optimizer": method_of(runs[0].manifest.spec, full_name)}
        | judge(traces[name], max_drift, max_jump)
        for name, runs in arms.items()
    ]
    rows.sort(
        key=lambda row: (row["optimizer"], not row["passed"], *(row.get(k, 0) for k in RANKED_BY))
    )
    families = []
    for optimizer, own in itertools.groupby(rows, key=lambda row: row["optimizer"]):
        passed = [row for row in own if row["passed"]]
        if passed:
            _rank(passed, keep_one=stage == "rank")
            names = [row["arm"] for row in passed]
            settings = [_setting(name, traces[name], arms[name][0].chosen_on) for name in names]
            families.append(Family(optimizer, settings))
    result: dict[str, Any] = {"stage": stage, "candidates": rows, "next_spec": None}
    if stage in NEXT_STAGE:
        _test_ranks(rows, families)
    elif families:
        result |= _replicated(rows, families)
    survivors = [row for row in rows if row["passed"]]
    if stage in NEXT_STAGE and survivors:
        result["next_spec"] = out = out or path / f"{NEXT_STAGE[stage]}.toml"
        _write_spec(out, _next_spec(record, NEXT_STAGE[stage], survivors, registry))
    return result


def judge(traces: Sequence[Trace], max_drift: float, max_jump: float) -> Row:
    faults = [f"seed {t.seed}: {fault}" for t in traces if (fault := t.fault(max_drift, max_jump))]
    row: Row = {"passed": not faults, "rank": None, "reason": "; ".join(faults)}
    if any(trace.diverged for trace in traces):
        return row
    bests = [min(trace.val_losses) for trace in traces]
    spread, drift = stdev(bests) if len(bests) > 1 else 0.0, fmean(trace.drift for trace in traces)
    return row | dict(zip(RANKED_BY, (fmean(bests), max(bests), spread, drift), strict=True))


def _rank(ordered: list[Row], keep_one: bool) -> None:
    for place, row in enumerate(ordered, 1):
        row["rank"] = place
        if keep_one and place > 1:
            apart = (words for key, words in RANKED_BY.items() if row[key] != ordered[0][key])
            row["passed"] = False
            row["reason"] = f"behind {ordered[0]['arm']} on {next(apart, 'order alone')}"


def _setting(arm: str, traces: Sequence[Trace], chosen_on: frozenset[int]) -> Setting:
    losses = {trace.seed: min(trace.val_losses) for trace in traces}
    return Setting(arm, losses, chosen_on=chosen_on)


def _test_ranks(rows: Sequence[Row], families: Sequence[Family]) -> None:
    """A rank is only an order. This says whether the first is detectably ahead of each other."""
    firsts = {family.best.arm for family in families}
    tests = {test["versus"]: test for test in setting_contrasts(families) if test["arm"] in firsts}
    for row in rows:
        test = tests.get(row["arm"], {})
        reading = "detectably behind" if test.get("reading") == "lower" else test.get("reading")
        row |= {"p_holm": test.get("p_holm"), "reading": reading}


def _replicated(rows: Sequence[Row], families: Sequence[Family]) -> dict[str, Any]:
    """The seeds that chose a profile flatter it, so the others stand apart, and alone decide."""
    settings = {each.arm: each for family in families for each in family.settings}
    for row in rows:
        if each := settings.get(row["arm"]):
            chosen = [loss for seed, loss in each.losses.items() if seed in each.chosen_on]
            row |= named_interval("chosen", chosen) | named_interval(
                "fresh", [*each.fresh.values()]
            )
    contest = Contest(families)
    return {
        "fresh_seeds": list(families[0].best.fresh),
        "winners": contest.rows,
        "findings": [" ".join(standing(contest))],
    }


def _finished(arms: dict[str, list[Member]]) -> dict[str, list[Trained]]:
    """The same arms, or a refusal if any run has not ended."""
    unfinished = [
        f"\n  {arm}, seed {member.seed}: {member.status} {member.note}".rstrip()
        for arm, runs in arms.items()
        for member in runs
        if member.status not in ("complete", "diverged")
    ]
    if unfinished:
        raise InputError("Finish the sweep first, by running it again:" + "".join(unfinished[:20]))
    if len({frozenset(member.seed for member in runs) for runs in arms.values()}) > 1:
        raise InputError("The arms have run on different seeds. Run the sweep again with them all.")
    return cast(dict[str, list[Trained]], arms)


def _next_spec(
    record: Record, stage: str, survivors: Sequence[Row], registry: Registry
) -> dict[str, Any]:
    settings, base = record["settings"], Draft(record["base"], "")
    later = dotted(settings["next"].get(stage, {}))
    seeds = later.pop("sweep.seeds", SEEDS[stage])
    later.pop(CHOSEN_ON, None)
    arms = {}
    for row in survivors:
        changes = record["arms"][row["arm"]]["changes"]
        # TOML cannot say "unset", which only --set can have asked for, and so for every arm.
        base = base.override({key: None for key, value in changes.items() if value is None})
        kept = {key: value for key, value in changes.items() if value is not None}
        spec = base.override(kept, later).check(Spec, registry)
        arms[row["optimizer"] if stage == "replicate" else row["arm"]] = surviving(
            kept | later, spec
        )
    sweep = {"stage": stage, "seeds": seeds, "slurm": settings["slurm"], "arms": arms}
    sweep["next"] = {name: table for name, table in settings["next"].items() if name != stage}
    used = {*earlier_seeds(settings), *(s for arm in record["arms"].values() for s in arm["seeds"])}
    # The last stage must know which of its seeds are not fresh, wherever it could not tell.
    if not (used <= set(seeds) if stage == "rank" else used == set(RANK_SEEDS)):
        sweep["next"]["replicate"] = sweep["next"].get("replicate", {}) | {CHOSEN_ON: sorted(used)}
    return base.table | {"sweep": {key: value for key, value in sweep.items() if value}}


def _write_spec(path: Path, table: dict[str, Any]) -> None:
    text = (
        f"# The {table['sweep']['stage']} stage, from rg qualify.\n{tomli_w.dumps(table)}".encode()
    )
    if path.exists() and path.read_bytes() != text:
        raise InputError(f"{path} exists, and says something else. Remove it, or choose --out.")
    write_bytes(path, text)
