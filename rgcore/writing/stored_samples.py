"""Spectra that an earlier analysis stored, where they can stand in for the weights."""

import functools
from collections.abc import Callable, Iterator

import attrs

from ..analysis.rows import FitRow, Sample
from ..spec.structure import Table
from ..store.analyses import StoredAnalysis, StoredSpectra
from ..store.recipe import label_of


@attrs.frozen
class StoredSample:
    """One row's spectrum, read only if it is used."""

    row: FitRow
    spectra: Callable[[], StoredSpectra]
    stale_code: dict[str, str] = attrs.Factory(dict)  # of plugins edited since they made it

    def load(self, settings: Table) -> Sample:
        sample = self.spectra().sample(self.row)
        for null in map(label_of, settings["nulls"]):
            draws = self.spectra().draws(self.row, null)
            if draws:
                count = settings["null_draws"]
                sample.draws[null] = draws if count == "auto" else draws[:count]
            groups = self.spectra().groups(self.row, null)
            if groups is not None:
                sample.groups[null] = groups
        return sample


def samples_of(
    stored: StoredAnalysis, entry: int, rows: list[FitRow], stale_code: dict[str, str]
) -> Iterator[StoredSample]:
    """Of one line of its journal."""
    spectra = functools.cache(functools.partial(stored.spectra, entry))
    return (StoredSample(row, spectra, stale_code) for row in rows if row.fit.status != "damaged")


class EarlierAnalysis:
    """A stored analysis, read once from start to end for the spectra that `wanted` would make."""

    def __init__(self, stored: StoredAnalysis, wanted: Table, code: dict[str, str]) -> None:
        self._stored, old = stored, stored.record.settings
        serves = (
            all(item in old[key] for key in ("nulls", "metrics") for item in wanted[key])
            and (_enough(old["null_draws"], wanted["null_draws"]) or not wanted["nulls"])
            and old["max_rounding"] == wanted["max_rounding"]
        )
        self._labels = {label_of(x) for x in wanted["spectra"] if serves and x in old["spectra"]}
        self._stale_code = stored.record.edited(code)
        self._lines = stored.by_step()
        self._line: tuple[float, list[FitRow]] = (-1, [])

    def at(self, step: int) -> Iterator[StoredSample]:
        while self._line[0] < step:
            self._line = next(self._lines, (float("inf"), []))
        rows = self._line[1] if self._line[0] == step else []
        usable = [row for row in rows if row.spectrum in self._labels]
        return samples_of(self._stored, step, usable, self._stale_code)


def _enough(draws: int | str, wanted: int | str) -> bool:
    return wanted == "auto" or (isinstance(draws, int) and draws >= int(wanted))
