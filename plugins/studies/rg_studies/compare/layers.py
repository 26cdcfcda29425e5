"""Models, matched layer by layer. There is one of each, so nothing here is tested."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import TypeVar

import attrs
import numpy as np

from rg_reports.layer_types import type_names
from rgcore.analysis.rows import FitRow
from rgcore.base.console import Row
from rgcore.base.errors import InputError
from rgcore.plugin.analysis import Column
from rgcore.store.analyses import StoredAnalysis, StoredSpectra
from rgcore.store.folder import RunFolder
from rgcore.store.manifest import Manifest
from rgcore.store.non_finite import NonFinite, find_non_finite

from .gather import UNTRAINED, Member, Trained, distinct
from .spectral import figures_of, with_own

Key = TypeVar("Key", bound=Hashable)
Layers = Mapping[str, FitRow]  # by matrix


@attrs.define(eq=False)
class Model:
    """The fits of a recording, an inspection or a training run, at one step."""

    name: str
    run: RunFolder
    manifest: Manifest
    analysis: StoredAnalysis
    history: list[tuple[int, list[FitRow]]]  # up to that step

    @property
    def step(self) -> int:
        return self.history[-1][0]

    @functools.cached_property
    def fits(self) -> dict[str, dict[str, FitRow]]:
        """By spectrum, and then by matrix."""
        found: dict[str, dict[str, FitRow]] = {}
        for row in self.history[-1][1]:
            found.setdefault(row.spectrum, {})[row.matrix] = row
        return found

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """Of the matrices that have one, as the model's own report names them."""
        typed = {row.matrix: row.columns for row in self.history[-1][1] if row.columns.get("type")}
        return type_names(typed)

    @functools.cached_property
    def spectra(self) -> StoredSpectra:
        return self.analysis.spectra(self.step)

    @functools.cached_property
    def non_finite(self) -> NonFinite | None:
        """What has gone NaN or infinite by this step, and has stayed so."""
        found = find_non_finite(self.run, self.analysis)
        if found is None or not found.lasts:
            return None
        # A loss may have gone wrong after the last sample, which no later model covers.
        is_latest = self.step == max(step for step, _ in self.analysis.by_step())
        return found if is_latest or found.step <= self.step else None

    @functools.cached_property
    def skipped(self) -> dict[str, str]:
        return {row["tensor"]: row["reason"] for row in self.run.read_table("skipped")}


def are_models(members: Sequence[Member]) -> bool:
    """Whether to compare layer by layer. One training run may stand among the models."""
    untrained = [member for member in members if member.status == UNTRAINED]
    trained = [member for member in members if isinstance(member, Trained)]
    if any(member.sweep for member in members) or len(trained) > 1 or not untrained:
        return False
    return not trained or any(member.is_named for member in untrained)


def read_models(members: Sequence[Member]) -> list[Model]:
    """Each at its last analysed step. A series on its own gives its first step and its last."""
    paths = [member.run.path for member in members]
    names = distinct([[p.name, f"{p.parent.name}/{p.name}", str(p)] for p in paths])
    models = []
    for name, member in zip(names, members, strict=True):
        manifest = member.run.manifest()
        analysis = member.run.analysis(manifest.analysis)
        if not (history := list(analysis.by_step())):
            raise InputError(f"{member.run.path} has no fits yet, so it cannot be compared.")
        models.append(Model(name, member.run, manifest, analysis, history))
    if len(models) > 1:
        return models
    if len((only := models[0]).history) == 1:
        raise InputError(
            f"{paths[0]} holds one model at one step. Name another to compare it with."
        )
    parts = only.history[:1], only.history
    return [attrs.evolve(only, name=f"step {part[-1][0]}", history=part) for part in parts]


def shared_columns(models: Iterable[Model]) -> list[Column]:
    return with_own(column for model in models for column in model.analysis.record.columns)


def match(ours: Layers, theirs: Layers) -> dict[str, tuple[str, str]]:
    """For each of our matrices that has one, its counterpart and how that was found.

    A wrapper or a task's head often adds a prefix to every name, and another kind of model may
    keep the names within a block. Neither rule is applied where it gives a choice.
    """
    found = {name: (name, "name") for name in ours if name in theirs}
    for how, rule in (("suffix", _by_suffix), ("block and type", _by_place)):
        taken = {other for other, _ in found.values()}
        left = {name: row for name, row in ours.items() if name not in found}
        free = {name: row for name, row in theirs.items() if name not in taken}
        links = set(rule(left, free))
        counts = [Counter(link[side] for link in links) for side in (0, 1)]
        found |= {a: (b, how) for a, b in links if counts[0][a] == counts[1][b] == 1}
    return found


def _by_suffix(ours: Layers, theirs: Layers) -> Iterator[tuple[str, str]]:
    yield from _suffixes(ours, theirs)
    yield from ((short, long) for long, short in _suffixes(theirs, ours))


def _suffixes(longer: Layers, shorter: Layers) -> Iterator[tuple[str, str]]:
    for name, row in longer.items():
        parts = name.split(".")
        for end in (".".join(parts[at:]) for at in range(1, len(parts))):
            if end in shorter and shorter[end].columns.get("shape") == row.columns.get("shape"):
                yield name, end


def _by_place(ours: Layers, theirs: Layers) -> Iterator[tuple[str, str]]:
    places = defaultdict(list)
    for name, row in theirs.items():
        places[row.columns.get("block"), row.columns.get("type")].append(name)
    for name, row in ours.items():
        if (block := row.columns.get("block")) is not None:
            yield from ((name, other) for other in places[block, row.columns.get("type")])


def layer_tables(models: Sequence[Model]) -> dict[str, list[Row]]:
    """Each model against the first."""
    base, *others = models
    columns, layers, unmatched = shared_columns(models), list[Row](), list[Row]()
    for model in others:
        for spectrum in model.fits | base.fits:
            ours, theirs = (each.fits.get(spectrum, {}) for each in (model, base))
            found = match(ours, theirs)
            for name in filter(found.__contains__, ours):
                other, how = found[name]
                label = {"model": model.name, "versus": base.name, "spectrum": spectrum}
                label |= {"matrix": name, "versus_matrix": other, "matched_by": how}
                layers.append(label | _layer(model, ours[name], base, theirs[other], columns))
            taken = {other for other, _ in found.values()}
            unmatched += _unmatched(model, base, spectrum, (n for n in ours if n not in found))
            unmatched += _unmatched(base, model, spectrum, (n for n in theirs if n not in taken))
    return {
        "models": list(map(_describe, models)),
        "layers": layers,
        "types": list(_types(layers, columns)),
        "unmatched": unmatched,
    }


def _describe(model: Model) -> Row:
    matrices = {name for rows in model.fits.values() for name in rows}
    return {
        "model": model.name,
        "kind": model.manifest.kind,
        "step": model.step,
        "status": "non-finite" if model.non_finite else model.run.status(model.manifest),
        "matrices": len(matrices),
        "folder": str(model.run.path),
    }


def _layer(model: Model, ours: FitRow, base: Model, theirs: FitRow, columns: list[Column]) -> Row:
    row: Row = {"type": model.types.get(ours.matrix)}
    row |= {key: ours.columns.get(key) for key in ("block", "shape")}
    row |= {"versus_shape": theirs.columns.get("shape"), "distance": None}
    row |= {"status": ours.fit.status, "versus_status": theirs.fit.status}
    if row["shape"] == row["versus_shape"]:
        values = model.spectra.sample(ours).values, base.spectra.sample(theirs).values
        if isinstance(values[0], np.ndarray) and isinstance(values[1], np.ndarray):
            row["distance"] = distance(values[0], values[1])
    now, was = figures_of(ours, columns), figures_of(theirs, columns)
    for name in now | was:
        change = now[name] - was[name] if name in now and name in was else None
        row |= {name: now.get(name), f"versus_{name}": was.get(name), f"{name}_change": change}
    return row


def distance(values: np.ndarray, base: np.ndarray) -> float | None:
    """Of ascending values, matched from the largest: the summed changes over the base's sum."""
    count = max(len(values), len(base))
    values, base = (np.pad(each, (count - len(each), 0)) for each in (values, base))
    return float(np.abs(values - base).sum() / base.sum()) if base.sum() > 0 else None


def _unmatched(owner: Model, other: Model, spectrum: str, names: Iterable[str]) -> Iterator[Row]:
    for name in names:
        if spectrum not in other.fits:
            reason = f"{other.name} has no {spectrum}"
        elif name in other.skipped:
            reason = f"{other.name} skipped it: {other.skipped[name]}"
        else:
            reason = f"{other.name} has no counterpart among its analysed matrices"
        label = {"model": owner.name, "versus": other.name, "spectrum": spectrum, "matrix": name}
        yield label | {"shape": owner.fits[spectrum][name].columns.get("shape"), "reason": reason}


def _types(layers: Sequence[Row], columns: Sequence[Column]) -> Iterator[Row]:
    """Medians over the matched layers of each type that have the figure in both models."""
    keys = ("model", "versus", "spectrum", "type")
    for label, rows in grouped(layers, lambda row: tuple(row[key] for key in keys)).items():
        for name in (column.name for column in columns):
            if both := [row for row in rows if row.get(f"{name}_change") is not None]:
                changes = [row[f"{name}_change"] for row in both]
                yield dict(zip(keys, label, strict=True)) | {
                    "figure": name,
                    "layers": len(both),
                    "median": median(row[name] for row in both),
                    "versus_median": median(row[f"versus_{name}"] for row in both),
                    "median_change": median(changes),
                    "higher": sum(change > 0 for change in changes),
                    "lower": sum(change < 0 for change in changes),
                }


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
