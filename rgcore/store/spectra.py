"""The spectra of one step, as an .npz file.

    MATRIX/SPECTRUM                 the values
    MATRIX/SPECTRUM/@THEORY         what a theory predicts for them
    MATRIX/SPECTRUM/NULL/0, 1, ...  the draws of a null
    MATRIX/SPECTRUM/NULL/groups     how many independent matrices a draw behaves like

Each name in a key is escaped, so that it holds no slash.
"""

import io
import itertools
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ..analysis.rows import FitRow, Sample
from ..base.errors import DamagedError
from ..base.files import safe_name, write_bytes
from ..contracts.analysis import Unavailable

_UNREADABLE = (FileNotFoundError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile)


def write_spectra(path: Path, samples: Iterable[Sample]) -> None:
    """Store those of the samples that have values."""
    arrays: dict[str, np.ndarray] = {}
    for sample in samples:
        if not isinstance(sample.values, np.ndarray):
            continue
        key = _key(sample.matrix, sample.spectrum)
        arrays[key] = sample.values
        for theory, predicted in sample.predictions.items():
            arrays[f"{key}/@{safe_name(theory)}"] = predicted
        for null, draws in sample.draws.items():
            for index, draw in enumerate(draws):
                arrays[f"{key}/{safe_name(null)}/{index}"] = draw
        for null, groups in sample.groups.items():
            arrays[f"{key}/{safe_name(null)}/groups"] = np.array([groups])

    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    write_bytes(path, buffer.getbuffer())


def read_spectra(path: Path, step: int) -> "StoredSpectra":
    try:
        with np.load(path) as archive:
            return StoredSpectra(dict(archive))
    except _UNREADABLE as error:
        raise DamagedError(f"The spectra of step {step}, in {path}, are damaged.") from error


class StoredSpectra:
    """The arrays of one step, looked up by the rows that were fitted to them."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._predictions: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for name, values in arrays.items():
            key, separator, theory = name.partition("/@")
            if separator:
                self._predictions[key][unquote(theory)] = values

    def sample(self, row: FitRow) -> Sample:
        """What the row was fitted from, without its draws."""
        key = _key(row.matrix, row.spectrum)
        values = self._arrays.get(key, Unavailable(row.fit.status, row.fit.reason))
        columns = {name: row.columns[name] for name in row.measured}
        sample = Sample(row.step, row.matrix, row.spectrum, columns, values)
        sample.predictions = self._predictions[key]
        return sample

    def draws(self, row: FitRow, null: str) -> list[np.ndarray]:
        """The spectra that were drawn from that null, in order."""
        prefix = _key(row.matrix, row.spectrum, null)
        draws = []
        for index in itertools.count():
            draw = self._arrays.get(f"{prefix}/{index}")
            if draw is None:
                break
            draws.append(draw)
        return draws

    def groups(self, row: FitRow, null: str) -> float | None:
        """How many independent matrices a draw behaves like, if that is more than one."""
        stored = self._arrays.get(_key(row.matrix, row.spectrum, null, "groups"))
        return None if stored is None else float(stored[0])


def _key(*names: str) -> str:
    return "/".join(map(safe_name, names))
