"""The tables of a comparison. The run is the unit of replication throughout."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from ...analysis.rows import TRIMMED_ALPHA
from ...base.console import Row, note
from ...base.errors import InputError
from ...base.files import read_csv
from ...plugin.analysis import Column
from ...report.wording import tally
from ...spec.draft import flatten
from ...spec.values import show
from ...store.folder import RunFolder
from ...store.recipe import deciding, differences
from .gather import CODE, CONTROL, TEST, Member, Trained, complete
from .intervals import contrast, exponential, interval

MAX_ARMS_FOR_ALL_PAIRS = 20
SELECTION = ("best", "val_loss")
Quantity = tuple[str, str]  # (checkpoint, metric)


class Comparison:
    """An arm's figures are over its complete runs, and a pair's over the seeds that it shares."""

    def __init__(self, arms: dict[str, list[Member]]) -> None:
        self.members = arms
        self.complete = {name: complete(runs) for name, runs in arms.items() if complete(runs)}
        used = [member for runs in self.complete.values() for member in runs]
        _check_data(used)
        self.seeds = list(dict.fromkeys(member.seed for member in used))
        # The plugins' columns that any of the runs summarises.
        self.columns = list({c.name: c for member in used for c in member.record.columns}.values())
        self._outcomes = {
            name: {member.seed: outcomes(member) for member in runs}
            for name, runs in self.complete.items()
        }
        # An arm of one run has no interval, so it cannot lead those that have.
        self.ranking = sorted(
            self.complete,
            key=lambda arm: (len(self.complete[arm]) == 1, fmean(self._values(arm)[SELECTION])),
        )

    def _values(self, arm: str, seeds: Sequence[Any] = ()) -> dict[Quantity, list[float]]:
        """Each quantity that all of those runs have; by default, of all the arm's runs."""
        runs = [self._outcomes[arm][seed] for seed in seeds or self._outcomes[arm]]
        return {key: [run[key] for run in runs] for key in runs[0] if all(key in r for r in runs)}

    def tables(self) -> dict[str, list[Row]]:
        spectra = list(self._spectra())
        return {
            "runs": list(self._runs()),
            "differences": list(self._differences()),
            "arms": list(self._arms()),
            "contrasts": list(self._contrasts()),
            "spectra": [row for row in spectra if row["matrix"]],
            "blocks": [
                {k: v for k, v in row.items() if k not in ("matrix", "type")}
                for row in spectra
                if not row["matrix"]
            ],
        }

    def _runs(self) -> Iterator[Row]:
        for arm, runs in self.members.items():
            for member in runs:
                used = member.status == "complete"
                values = self._outcomes[arm][member.seed] if used else {}
                yield (
                    {"arm": arm, "seed": member.seed, "status": member.status, "used": used}
                    | {"note": member.note, "folder": str(member.run.path)}
                    | {f"{checkpoint}_{name}": x for (checkpoint, name), x in values.items()}
                )

    def _differences(self) -> Iterator[Row]:
        specs, codes = {}, {}
        for arm, runs in self.members.items():
            trained = [member for member in runs if isinstance(member, Trained)]
            if trained:
                known = next((member for member in trained if member.pools_spectra), trained[0])
                analysis = flatten(deciding(known.manifest.spec["analysis"]), "analysis")
                specs[arm], codes[arm] = analysis | known.recipe, known.code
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
            for quantity, numbers in self._values(arm).items():
                yield from self._rows({"arm": arm}, quantity, interval(numbers), "")

    def _contrasts(self) -> Iterator[Row]:
        many = len(self.ranking) > MAX_ARMS_FOR_ALL_PAIRS
        for arm, other in itertools.combinations(self.ranking, 2):
            if many and arm != self.ranking[0]:
                return
            if not (seeds := [s for s in self._outcomes[arm] if s in self._outcomes[other]]):
                continue
            ours, theirs = self._values(arm, seeds), self._values(other, seeds)
            for quantity in filter(theirs.__contains__, ours):
                result = contrast(ours[quantity], theirs[quantity])
                yield from self._rows({"arm": arm, "versus": other}, quantity, result, "_ratio")

    def _rows(self, who: Row, quantity: Quantity, result: Row, suffix: str) -> Iterator[Row]:
        checkpoint, metric = quantity
        yield who | {"checkpoint": checkpoint, "metric": metric} | result
        perplexity = metric.replace("_loss", "_perplexity")
        if perplexity != metric and perplexity in self.complete[who["arm"]][0].metrics[-1]:
            label = {"checkpoint": checkpoint, "metric": perplexity + suffix}
            yield who | label | exponential(result)

    def _spectra(self) -> Iterator[Row]:
        """By matrix, and by block; a run's figure for a block is the mean over its matrices."""
        for arm, runs in self.complete.items():
            groups: dict[Any, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
            for at, member in enumerate(runs):
                for row in _summary(member.run) if member.pools_spectra else ():
                    block = None if row.get("block") is None else int(row["block"])
                    groups[row["spectrum"], row["matrix"], row.get("type"), block][at].append(row)
                    if block is not None:
                        groups[row["spectrum"], None, None, block][at].append(row)
            followed = self._followed(arm)
            for key, by_run in groups.items():
                label = dict(zip(("spectrum", "matrix", "type", "block"), key, strict=True))
                yield {"arm": arm} | label | _spectral_columns(list(by_run.values()), followed)

    def _followed(self, arm: str) -> list[Column]:
        """Runs that were trimmed differently share all their figures but the trimmed one."""
        pooled = (member.record.settings for member in self.complete[arm] if member.pools_spectra)
        if len({settings["drop_largest"] for settings in pooled} - {0}) < 2:
            return self.columns
        note(f"The runs of {arm} differ in analysis.drop_largest, so it has no trimmed alpha.")
        return [column for column in self.columns if column.name != TRIMMED_ALPHA.name]


def _summary(run: RunFolder) -> list[Row]:
    """From summary.csv, which is far quicker to read than to derive."""
    if (file := run.path / "summary.csv").exists() and file.name in run.ledger.names():
        return read_csv(file, ("matrix", "spectrum", "type"))
    return run.summary()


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


def outcomes(member: Trained) -> dict[Quantity, float]:
    """Validation loss alone selects the best checkpoint."""
    final, best = member.metrics[-1], min(member.metrics, key=lambda row: row["val_loss"])
    values = {
        (checkpoint, key): value
        for checkpoint, row in (("best", best), ("final", final))
        for key, value in row.items()
        if key.startswith(("train_", "val_", "test_")) and not key.endswith("_perplexity")
    }
    values["run", "best_step"] = best["step"]
    values["run", "drift"] = final["val_loss"] - best["val_loss"]
    values |= {("run", k): x for k, x in final.items() if k.startswith(("clip_fraction", "max_"))}
    for event in member.run.read_table("events"):
        values.setdefault(("run", f"{event['event']}_step"), event["step"])
    return {key: value for key, value in values.items() if value is not None}


def _spectral_columns(by_run: list[list[Row]], followed: Sequence[Column]) -> Row:
    columns: Row = {}
    last = {name: f"{name}_last" for name in ("alpha", *(column.name for column in followed))}
    windowed = {"window_alpha": "alpha_median", "null_alpha": "null_alpha_median"}
    for name, source in (last | windowed).items():
        # A window that mostly has no fits would be judged by the few steps that have.
        sound = ([r for r in rows if name in last or r["status"] == "ok"] for rows in by_run)
        present = ([row[source] for row in rows if row.get(source) is not None] for rows in sound)
        if means := [fmean(values) for values in present if values]:
            for key, value in interval(means).items():
                columns[name if key == "mean" else f"{name}_{key}"] = value
    rows = [row for rows in by_run for row in rows]
    statuses = Counter(row["status"] for row in rows)
    columns["status"] = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    columns["short_tails"] = sum(row.get("tail") == "short" for row in rows)
    for verdict in ("verdict", "spectrum_verdict"):
        columns[verdict] = tally([row[verdict] for row in rows])
    return columns


def _check_data(members: Sequence[Trained]) -> None:
    for first, second in itertools.pairwise(members):
        one, other = (each.manifest.data["details"] | {CONTROL: None} for each in (first, second))
        if changes := differences(flatten(one), flatten(other)):
            raise InputError(
                f"{first.run.path} and {second.run.path} ran on different data or probes, so they "
                "cannot be paired. From the first to the second:\n" + "\n".join(changes)
            )
