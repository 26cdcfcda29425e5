"""The tables of a comparison. The run is the unit of replication throughout."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from rgcore.analysis.rows import TRIMMED_ALPHA
from rgcore.base.console import Row, note
from rgcore.base.errors import InputError
from rgcore.plugin.analysis import Column
from rgcore.spec.draft import flatten
from rgcore.spec.values import show
from rgcore.store.recipe import differences

from .contest import Contest
from .evaluations import SharedEvaluations
from .gather import CODE, CONTROL, TEST, Member, Trained, complete, ended
from .intervals import decide, exponential, interval, paired_tests, pairs, withhold_verdict
from .pooled import pooled_rows
from .spectral import curve_rows, figure_contrasts, read_figures
from .target import Arrival, arrival, target_row
from .tuning import Family, Setting

SELECTION = ("best", "val_loss")
# Following a spectrum reads every fit of a run. Past the first number of arms, only the families'
# best settings are followed, and at most the second number of them.
FEW_ARMS, MAX_FOLLOWED = 6, 12
# Of metrics.csv. They say how the last few steps went, and are no outcome of the run.
_NO_OUTCOMES = ("step", "epoch", "batch_loss", "grad_norm", "update_ratio")
_SCORES, _WHOLE_RUN = ("train_", "val_", "test_"), ("clip_fraction", "max_")
Quantity = tuple[str, str]  # (checkpoint, metric)


class Comparison:
    """An arm's figures are over its complete runs, and a pair's over the seeds that it shares."""

    def __init__(self, arms: dict[str, list[Member]], target: float | None = None) -> None:
        self.members = arms
        self.target = target
        self.complete = {name: complete(runs) for name, runs in arms.items() if complete(runs)}
        used = [member for runs in self.complete.values() for member in runs]
        _check_data(used)
        self.seeds = list(dict.fromkeys(member.seed for member in used))
        # The plugins' columns that any of the runs summarises.
        self.columns = list({c.name: c for member in used for c in member.record.columns}.values())

        self.evaluations = SharedEvaluations(arms)
        self._outcomes = {
            name: {member.seed: outcomes(member, self.evaluations.of(member)) for member in runs}
            for name, runs in self.complete.items()
        }
        self._diverged = {
            name for name, runs in arms.items() if len(ended(runs)) > len(complete(runs))
        }
        self.ranking = sorted(self.complete, key=self._rank)
        self.arrivals = {} if target is None else self._arrivals(target)

        self.contest = Contest(self._families(), has_target=target is not None)
        entered = [entrant.best.arm for entrant in self.contest.entrants]
        self.followed = self.ranking if len(self.ranking) <= FEW_ARMS else entered[:MAX_FOLLOWED]

    def _rank(self, arm: str) -> tuple[bool, bool, float]:
        """An arm of one run has no interval, and one that has diverged shows its luckier runs."""
        mean_loss = fmean(self._values(arm)[SELECTION])
        return len(self.complete[arm]) == 1, arm in self._diverged, mean_loss

    def _arrivals(self, target: float) -> dict[str, dict[Any, Arrival]]:
        """By arm, and then by seed."""
        found: dict[str, dict[Any, Arrival]] = defaultdict(dict)
        for arm, runs in self.members.items():
            for member in ended(runs):
                found[arm][member.seed] = arrival(member, self.evaluations.of(member), target)
        return dict(found)

    def _families(self) -> list[Family]:
        families = defaultdict(list)
        for arm, members in self.members.items():
            if runs := ended(members):
                losses = {s: run[SELECTION] for s, run in self._outcomes.get(arm, {}).items()}
                diverged, arrivals = len(runs) - len(losses), self.arrivals.get(arm, {})
                families[runs[0].family].append(
                    Setting(arm, losses, runs[0].recipe, diverged, arrivals, runs[0].chosen_on)
                )
        return [Family(name, settings) for name, settings in families.items()]

    def _values(self, arm: str, seeds: Sequence[Any] = ()) -> dict[Quantity, list[float]]:
        """Each quantity that all of those runs have; by default, of all the arm's runs."""
        runs = [self._outcomes[arm][seed] for seed in seeds or self._outcomes[arm]]
        return {key: [run[key] for run in runs] for key in runs[0] if all(key in r for r in runs)}

    def tables(self) -> dict[str, list[Row]]:
        """By the name of each one's file."""
        columns = {arm: self._columns_of(arm) for arm in self.complete}
        spectra = [
            {"arm": arm} | row
            for arm, runs in self.complete.items()
            for row in pooled_rows(runs, columns[arm])
        ]
        figures = {arm: read_figures(self.complete[arm], columns[arm]) for arm in self.followed}
        tables = {
            "runs": list(self._runs()),
            "differences": list(self._differences()),
            "arms": list(self._arms()),
            "contrasts": list(self._contrasts(figures)),
            "tuned": self.contest.tuned,
            "winners": self.contest.rows,
            "spectra": [row for row in spectra if row["matrix"]],
            "blocks": [
                {k: v for k, v in row.items() if k not in ("matrix", "type")}
                for row in spectra
                if not row["matrix"]
            ],
            "curves": list(curve_rows(figures)),
        }
        if self.target is not None:
            tables["target"] = [
                {"arm": arm, "target": self.target} | target_row(list(arrivals.values()))
                for arm, arrivals in self.arrivals.items()
            ]
        return tables

    def _runs(self) -> Iterator[Row]:
        for arm, runs in self.members.items():
            for member in runs:
                used = member.status == "complete"
                values = self._outcomes[arm][member.seed] if used else {}
                arrived = self.arrivals.get(arm, {}).get(member.seed) if ended([member]) else None
                yield (
                    {"arm": arm, "seed": member.seed, "status": member.status, "used": used}
                    | {"note": member.note, "folder": str(member.run.path)}
                    | {f"{checkpoint}_{name}": x for (checkpoint, name), x in values.items()}
                    | (arrived.columns() if arrived else {})
                )

    def _differences(self) -> Iterator[Row]:
        specs = {}
        codes = {}
        for arm, runs in self.members.items():
            trained = [member for member in runs if isinstance(member, Trained)]
            if not trained:
                continue
            known = next((member for member in trained if member.pools_spectra), trained[0])
            specs[arm] = known.settings
            codes[arm] = known.code
            if known.pools_spectra:
                codes[arm] |= {k: v for k, v in known.analysis.items() if k.startswith(CODE)}
                codes[arm][TEST] = str(known.record.test)

        by_key: dict[str, dict[str, str]] = defaultdict(dict)
        for key in dict.fromkeys(key for spec in specs.values() for key in spec):
            by_key[key] = {arm: show(x[key]) if key in x else "" for arm, x in specs.items()}
        for arm, code in codes.items():  # an arm that does not use a plugin does not differ in it
            for key, digest in code.items():
                by_key[key][arm] = digest
        for key, values in by_key.items():
            if len(set(values.values())) > 1:
                yield from ({"key": key, "arm": arm, "value": x} for arm, x in values.items())

    def _arms(self) -> Iterator[Row]:
        for arm in self.complete:
            for (checkpoint, metric), numbers in self._values(arm).items():
                label = {"arm": arm, "checkpoint": checkpoint, "metric": metric}
                yield from self._with_perplexity(label | interval(numbers))

    def _contrasts(self, figures: Mapping[str, Any]) -> Iterator[Row]:
        """Holm's correction is over the pairs of arms, for each checkpoint and metric."""
        listed, unlisted = pairs(self.ranking)
        outcome_rows = _tested(self._outcome_differences(listed))
        _decide_each_metric(outcome_rows, unlisted)
        for row in outcome_rows:
            if row["n"] > 1 and self._diverged & {row["arm"], row["versus"]}:
                withhold_verdict(row)
            yield from self._with_perplexity(row, "_ratio")

        followed_pairs, _ = pairs(self.followed)
        spectral_rows = figure_contrasts(figures, followed_pairs)
        _decide_each_metric(spectral_rows, 0)
        yield from spectral_rows

    def _outcome_differences(
        self, listed: Sequence[tuple[str, str]]
    ) -> Iterator[tuple[Row, list[float]]]:
        """For each pair and each quantity that both arms have: a label, and the seeds' gaps."""
        for arm, other in listed:
            seeds = [seed for seed in self._outcomes[arm] if seed in self._outcomes[other]]
            if not seeds:
                continue
            theirs = self._values(other, seeds)
            for (checkpoint, metric), ours in self._values(arm, seeds).items():
                if (checkpoint, metric) in theirs:
                    label = {"arm": arm, "versus": other}
                    label |= {"checkpoint": checkpoint, "metric": metric}
                    matched = zip(ours, theirs[checkpoint, metric], strict=True)
                    yield label, [own - rival for own, rival in matched]

    def _with_perplexity(self, row: Row, suffix: str = "") -> Iterator[Row]:
        yield row
        perplexity = row["metric"].replace("_loss", "_perplexity")
        if perplexity != row["metric"] and perplexity in self.complete[row["arm"]][0].metrics[-1]:
            yield exponential(row) | {"metric": perplexity + suffix}

    def _columns_of(self, arm: str) -> list[Column]:
        """Runs that were trimmed differently share all their figures but the trimmed one."""
        pooled = (member.record.settings for member in self.complete[arm] if member.pools_spectra)
        if len({settings["drop_largest"] for settings in pooled} - {0}) < 2:
            return self.columns
        note(f"The runs of {arm} differ in analysis.drop_largest, so it has no trimmed alpha.")
        return [column for column in self.columns if column.name != TRIMMED_ALPHA.name]


def _tested(labelled: Iterable[tuple[Row, list[float]]]) -> list[Row]:
    listed = list(labelled)
    tests = paired_tests([sample for _, sample in listed])
    return [label | test for (label, _), test in zip(listed, tests, strict=True)]


def _decide_each_metric(rows: Sequence[Row], unlisted: int) -> None:
    sets = defaultdict(list)
    for row in rows:
        sets[row["checkpoint"], row["metric"]].append(row)
    for members in sets.values():
        decide(members, unlisted)


def unequal_lengths(arms: Mapping[str, Sequence[Trained]]) -> str:
    """How long the arms trained, unless that is the same in steps or in epochs."""
    by_steps, epochs = defaultdict(list), []
    for name, runs in arms.items():
        steps, per_epoch = runs[0].recipe["steps"], runs[0].recipe["steps_per_epoch"]
        by_steps[steps].append(name)
        epochs.append(((steps - 1) / per_epoch, steps / per_epoch))
    if len(by_steps) < 2 or max(low for low, _ in epochs) < min(high for _, high in epochs):
        return ""
    return "; ".join(
        f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)} for {steps:,} steps"
        for steps, names in sorted(by_steps.items())
    )


def outcomes(member: Trained, evaluations: Sequence[Row]) -> dict[Quantity, float]:
    """Validation loss alone selects the best checkpoint, from among those evaluations."""
    final = member.metrics[-1]
    best = min(evaluations, key=lambda row: row["val_loss"])
    values = {
        (checkpoint, key): value
        for checkpoint, row in (("best", best), ("final", final))
        for key, value in row.items()
        if key.startswith(_SCORES) and not key.endswith("_perplexity")
    }
    values["run", "best_step"] = best["step"]
    values["run", "drift"] = final["val_loss"] - best["val_loss"]
    values |= {("run", k): x for k, x in final.items() if k.startswith(_WHOLE_RUN)}
    values |= {("final", key): final[key] for key in plugin_metrics(final)}
    for event in member.run.read_table("events"):
        values.setdefault(("run", f"{event['event']}_step"), event["step"])
    return {key: value for key, value in values.items() if value is not None}


def plugin_metrics(row: Row) -> list[str]:
    """The columns that interventions gave a row of metrics, but for those of the whole run."""
    others = (*_SCORES, *_WHOLE_RUN, "lr_")
    return [key for key in row if key not in _NO_OUTCOMES and not key.startswith(others)]


def _check_data(members: Sequence[Trained]) -> None:
    for first, second in itertools.pairwise(members):
        one, other = (each.manifest.data["details"] | {CONTROL: None} for each in (first, second))
        if changes := differences(flatten(one), flatten(other)):
            raise InputError(
                f"{first.run.path} and {second.run.path} ran on different data or probes, so they "
                "cannot be paired. From the first to the second:\n" + "\n".join(changes)
            )
