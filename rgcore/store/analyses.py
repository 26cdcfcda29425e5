"""One analysis of a run on disk: its settings, its fits, and the spectra behind them."""

import io
import json
import re
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.errors import DamagedError
from ..base.files import remove_if_empty, safe_name, write_bytes, write_json
from ..base.journal import Journal

if TYPE_CHECKING:
    from ..analysis.analyzer import Result

Row = dict[str, Any]
_UNREADABLE = (FileNotFoundError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile)
_SPECTRA_FILE = re.compile(r"([0-9]+)\.npz|\.[0-9]+\.npz\.[0-9]+\.tmp")


class StoredAnalysis:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.journal = Journal(folder / "fits.jsonl")
        self._latest: dict[tuple[str, str], Row] | None = None

    @classmethod
    def create(
        cls, folder: Path, settings: Mapping[str, Any], code: Mapping[str, str]
    ) -> "StoredAnalysis":
        (stored := cls(folder)).forget_after(-1)
        stored.write_settings(settings, code)
        return stored

    def write_settings(self, settings: Mapping[str, Any], code: Mapping[str, str]) -> None:
        write_json(self.folder / "settings.json", {**settings, "code": code})

    @property
    def settings(self) -> dict[str, Any]:
        """The [analysis] table."""
        return {key: value for key, value in self._record().items() if key != "code"}

    @property
    def code(self) -> dict[str, str]:
        """A digest of each plugin that made it; none if it is from 0.2.0 or before."""
        return dict(self._record().get("code", {}))

    def _record(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / "settings.json").read_bytes()))
        except (FileNotFoundError, ValueError) as error:
            raise DamagedError(f"{self.folder / 'settings.json'} is missing or corrupt.") from error

    def append(self, step: int, results: Sequence["Result"]) -> None:
        if not results:
            return
        arrays: dict[str, Any] = {}
        for sample, _ in results:
            if isinstance(sample.values, np.ndarray):
                key = _key(sample.matrix, sample.spectrum)
                arrays[key] = sample.values
                for null, draws in sample.draws.items():
                    arrays |= {f"{key}/{safe_name(null)}/{i}": d for i, d in enumerate(draws)}
        np.savez(buffer := io.BytesIO(), **arrays)
        write_bytes(self._spectra_file(step), buffer.getbuffer())
        rows = [row for _, row in results]
        self.journal.append({"step": step, "rows": rows})
        if self._latest is not None:
            self._latest |= {(row["matrix"], row["spectrum"]): row for row in rows}

    def rows(self) -> Iterator[Row]:
        return (row for record in self.journal for row in record["rows"])

    def latest(self, matrix: str, spectrum: str) -> Row | None:
        if self._latest is None:
            self._latest = {(row["matrix"], row["spectrum"]): row for row in self.rows()}
        return self._latest.get((matrix, spectrum))

    def windows(self, size: int) -> Iterator[list[Row]]:
        """The rows of `size` sampled steps at a time, so aligned that the last window is full."""
        left = len(self.journal)
        window: deque[Row] = deque()
        for record, remaining in zip(self.journal, range(left - 1, -1, -1), strict=False):
            window.extend(record["rows"])
            if remaining % size == 0:
                yield list(window)
                window.clear()

    def spectra(self, step: int) -> "StoredSpectra":
        path = self._spectra_file(step)
        try:
            with np.load(path) as archive:
                return StoredSpectra(dict(archive))
        except _UNREADABLE as error:
            raise DamagedError(f"The spectra of step {step}, in {path}, are damaged.") from error

    def forget_after(self, step: int) -> None:
        self.journal.forget_after(step)
        self._latest = None
        for file in self.folder.glob("spectra/*"):
            found = _SPECTRA_FILE.fullmatch(file.name)
            if found and (found[1] is None or int(found[1]) > step):
                file.unlink()
        remove_if_empty(self.folder / "spectra")

    def _spectra_file(self, step: int) -> Path:
        return self.folder / "spectra" / f"{step}.npz"


class StoredSpectra:
    """The arrays of one step."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays

    def values(self, matrix: str, spectrum: str) -> np.ndarray | None:
        return self._arrays.get(_key(matrix, spectrum))

    def draws(self, matrix: str, spectrum: str, null: str) -> list[np.ndarray]:
        prefix, draws = f"{_key(matrix, spectrum)}/{safe_name(null)}", list[np.ndarray]()
        while (draw := self._arrays.get(f"{prefix}/{len(draws)}")) is not None:
            draws.append(draw)
        return draws


def _key(matrix: str, spectrum: str) -> str:
    return f"{safe_name(matrix)}/{safe_name(spectrum)}"
