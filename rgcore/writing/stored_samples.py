"""Spectra that an earlier analysis stored, where they can stand in for the weights."""

import functools
import math
from collections.abc import Callable, Container, Iterator

import attrs

from ..analysis.probed import OWN_NULL
from ..analysis.rows import FitRow, Sample
from ..spec.structure import Table
from ..store.analyses import StoredAnalysis
from ..store.recipe import label_of
from ..store.spectra import StoredSpectra


@attrs.frozen
class StoredSample:
    """One row's spectrum, which is read only if it is used."""

    row: FitRow
    spectra: Callable[[], StoredSpectra]  # of the row's step
    stale_code: dict[str, str] = attrs.Factory(dict)  # of plugins edited since they made it

    def load(self, settings: Table) -> Sample:
        """The sample, with the nulls and the number of draws that these settings ask for."""
        spectra = self.spectra()
        sample = spectra.sample(self.row)
        count = settings["null_draws"]
        nulls = [label_of(null) for null in settings["nulls"]]
        if OWN_NULL in sample.columns:
            nulls = [sample.columns[OWN_NULL]]
        for null in nulls:
            draws = spectra.draws(self.row, null)
            if draws:
                sample.draws[null] = draws if count == "auto" else draws[:count]
            groups = spectra.groups(self.row, null)
            if groups is not None:
                sample.groups[null] = groups
        return sample


def samples_of(
    stored: StoredAnalysis, line: int, rows: list[FitRow], stale_code: dict[str, str]
) -> Iterator[StoredSample]:
    """The samples behind one line of an analysis's journal. They share one read of its file."""
    spectra = functools.cache(functools.partial(stored.spectra, line))
    for row in rows:
        if row.fit.status != "damaged":
            yield StoredSample(row, spectra, stale_code)


class EarlierAnalysis:
    """Gives those spectra of a stored analysis that the `wanted` settings would make again.

    Its journal is read once from start to end, so steps must be asked for in rising order.
    """

    def __init__(
        self, stored: StoredAnalysis, wanted: Table, code: dict[str, str], probed: Container[str]
    ) -> None:
        """`probed` has the labels of the model spectra, which no null or metric bears on."""
        old = stored.record.settings
        unchanged = [label_of(each) for each in wanted["spectra"] if each in old["spectra"]]
        self._stored = stored
        self._labels = _reusable_spectra(old, wanted)
        self._labels.update(label for label in unchanged if label in probed)
        self._stale_code = stored.record.edited(code)
        self._lines = stored.by_step()
        self._step: float = -1  # of the line that was read last
        self._rows: list[FitRow] = []

    def at(self, step: int) -> Iterator[StoredSample]:
        while self._step < step:
            self._step, self._rows = next(self._lines, (math.inf, []))
        if self._step == step:
            usable = [row for row in self._rows if row.spectrum in self._labels]
            yield from samples_of(self._stored, step, usable, self._stale_code)


def _reusable_spectra(old: Table, wanted: Table) -> set[str]:
    """The labels of the wanted spectra whose samples, made under `old`, hold all that is wanted."""
    for key in ("nulls", "metrics"):
        if not all(component in old[key] for component in wanted[key]):
            return set()
    if wanted["nulls"] and not _has_enough_draws(old["null_draws"], wanted["null_draws"]):
        return set()
    if old["max_rounding"] != wanted["max_rounding"]:
        return set()
    return {label_of(spectrum) for spectrum in wanted["spectra"] if spectrum in old["spectra"]}


def _has_enough_draws(stored: int | str, wanted: int | str) -> bool:
    if wanted == "auto":
        return True
    return isinstance(stored, int) and stored >= int(wanted)
