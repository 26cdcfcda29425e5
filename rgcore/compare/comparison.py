"""The tables of a comparison. The run is the unit of replication throughout."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ..analysis.contracts import DIFFERS, INCONCLUSIVE
from ..errors import InputError
from ..folder.files import read_csv
from ..spec.draft import flatten
from ..spec.values import show
from ..training.resume import differences
from .gather import Member, Row
from .intervals import contrast, exponential, interval

MAX_ARMS_FOR_ALL_PAIRS = 20
SELECTION = ("best", "val_loss")
SPECTRAL = {"alpha": "alpha_last", "erg_gap": "erg_gap_last", "num_traps": "num_traps_last"}
Quantity = tuple[str, str]  # (checkpoint, metric)


class Comparison:
    def __init__(self, arms: dict[str, list[Member]]) -> None:
        self.members = arms
        complete = {
            name: by_seed
            for name, runs in arms.items()
            if (by_seed := {m.seed: m for m in runs if m.status == "complete"})
        }
        _check_data([member for runs in complete.values() for member in runs.values()])
        first = next(iter(complete.values()), {})
        self.seeds = [seed for seed in first if all(seed in runs for runs in complete.values())]
        if complete and not self.seeds:
            have = "".join(f"\n  {name}: {list(runs)}" for name, runs in complete.items())
            raise InputError(f"No seed is complete in every arm, so nothing can be paired:{have}")
        self.matched = {name: [runs[s] for s in self.seeds] for name, runs in complete.items()}
        self._values = {
            name: _across(list(map(outcomes, runs))) for name, runs in self.matched.items()
        }
        self.ranking = sorted(self.matched, key=lambda name: fmean(self._values[name][SELECTION]))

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
                complete = member.status == "complete"
                used = complete and member.seed in self.seeds
                note = "another arm lacks this seed" if complete and not used else member.note
                row = {"arm": arm, "seed": member.seed, "status": member.status, "used": used}
                values = outcomes(member) if complete else {}
                yield (
                    row
                    | {"note": note, "folder": str(member.run.path)}
                    | {f"{checkpoint}_{name}": x for (checkpoint, name), x in values.items()}
                )

    def _differences(self) -> Iterator[Row]:
        specs = {}
        for arm, runs in self.members.items():
            if known := next((m for m in (*self.matched.get(arm, ()), *runs) if m.manifest), None):
                specs[arm] = known.recipe | flatten(known.manifest["spec"]["analysis"], "analysis")
        for key in dict.fromkeys(key for spec in specs.values() for key in spec):
            values = {arm: show(spec[key]) if key in spec else "" for arm, spec in specs.items()}
            if len(set(values.values())) > 1:
                yield from ({"key": key, "arm": arm, "value": x} for arm, x in values.items())

    def _arms(self) -> Iterator[Row]:
        for arm, values in self._values.items():
            for quantity, numbers in values.items():
                yield from self._rows({"arm": arm}, quantity, interval(numbers), "")

    def _contrasts(self) -> Iterator[Row]:
        pairs = itertools.combinations(self.ranking, 2)
        if len(self.ranking) > MAX_ARMS_FOR_ALL_PAIRS:
            pairs = itertools.islice(pairs, len(self.ranking) - 1)  # type: ignore[assignment]
        for arm, other in pairs:
            ours, theirs = self._values[arm], self._values[other]
            for quantity in filter(theirs.__contains__, ours):
                result = contrast(ours[quantity], theirs[quantity])
                yield from self._rows({"arm": arm, "versus": other}, quantity, result, "_ratio")

    def _rows(self, who: Row, quantity: Quantity, result: Row, suffix: str) -> Iterator[Row]:
        checkpoint, metric = quantity
        yield who | {"checkpoint": checkpoint, "metric": metric} | result
        perplexity = metric.replace("_loss", "_perplexity")
        if perplexity != metric and perplexity in self.matched[who["arm"]][0].metrics[-1]:
            label = {"checkpoint": checkpoint, "metric": perplexity + suffix}
            yield who | label | exponential(result)

    def _spectra(self) -> Iterator[Row]:
        """By matrix, and by block; a run's figure for a block is the mean over its matrices."""
        for arm, runs in self.matched.items():
            groups: dict[Any, list[list[Row]]] = defaultdict(lambda: [[] for _ in self.seeds])
            for at, member in enumerate(runs):
                for row in read_csv(
                    member.run.path / "summary.csv", ("matrix", "spectrum", "type")
                ):
                    block = None if row.get("block") is None else int(row["block"])
                    groups[row["spectrum"], row["matrix"], row.get("type"), block][at].append(row)
                    if block is not None:
                        groups[row["spectrum"], None, None, block][at].append(row)
            for key, by_run in groups.items():
                label = dict(zip(("spectrum", "matrix", "type", "block"), key, strict=True))
                yield {"arm": arm} | label | _spectral_columns(by_run)


def outcomes(member: Member) -> dict[Quantity, float]:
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
    for event in member.run.table("events"):
        values.setdefault(("run", f"{event['event']}_step"), event["step"])
    return {key: value for key, value in values.items() if value is not None}


def _across(runs: Sequence[dict[Quantity, float]]) -> dict[Quantity, list[float]]:
    return {key: [run[key] for run in runs] for key in runs[0] if all(key in run for run in runs)}


def _spectral_columns(by_run: list[list[Row]]) -> Row:
    columns: Row = {}
    windowed = {"window_alpha": "alpha_median", "null_alpha": "null_alpha_median"}
    for name, source in (SPECTRAL | windowed).items():
        # A window that mostly has no fits would be judged by the few steps that have.
        sound = ([r for r in rows if name in SPECTRAL or r["status"] == "ok"] for rows in by_run)
        present = ([row[source] for row in rows if row.get(source) is not None] for rows in sound)
        if means := [fmean(values) for values in present if values]:
            for key, value in interval(means).items():
                columns[name if key == "mean" else f"{name}_{key}"] = value
    rows = [row for rows in by_run for row in rows]
    statuses = Counter(row["status"] for row in rows)
    columns["status"] = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    for verdict in ("verdict", "spectrum_verdict"):
        tested = [row[verdict] for row in rows if row[verdict] != INCONCLUSIVE]
        differing = tested.count(DIFFERS)
        columns[verdict] = f"{differing} of {len(tested)} differ" if tested else INCONCLUSIVE
    return columns


def _check_data(members: Sequence[Member]) -> None:
    for first, second in itertools.pairwise(members):
        one, other = first.manifest["data"], second.manifest["data"]
        if one["identity"] != other["identity"]:
            changes = differences(flatten(one["details"]), flatten(other["details"]))
            raise InputError(
                f"{first.run.path} and {second.run.path} ran on different data or probes, so they "
                "cannot be paired. From the first to the second:\n" + "\n".join(changes)
            )
