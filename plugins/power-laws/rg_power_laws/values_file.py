"""Reads the numbers that `rg fit` is given: text, a column of a table, or .npy.

Nothing that could be a value is dropped, and nothing that could be something else is kept: where a
file can be read in two ways, it is refused with the line that shows it.
"""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from rgcore import InputError

from .cells import MISSING, refuse_summaries, to_numbers
from .tables import LAYOUT_LINES, Line, find_column, find_layout, read_column

MAX_VALUES = 10**7  # rgcore.fit's own limit, here held before the values are in memory
MAX_BYTES = 2**29
_TOO_BIG = "this is over 512 MiB, which is more than a fit takes."
_TOO_MANY = f"this has over {MAX_VALUES:,} {{}}, which is more than a fit takes."
_NOT_TEXT = "this is not UTF-8 text. Save it as UTF-8, or as .npy."


def read_values(path: Path, column: str | None = None) -> np.ndarray:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(_TOO_BIG)
        if path.suffix.lower() == ".npy":
            return _read_array(path, column)
        with path.open("rb") as file:
            twice_readable = file if file.seekable() else io.BytesIO(file.read(MAX_BYTES + 1))
            return _read_text(io.TextIOWrapper(twice_readable, encoding="utf-8-sig"), column)
    except UnicodeDecodeError:
        raise InputError(f"{path}: {_NOT_TEXT}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_array(path: Path, column: str | None) -> np.ndarray:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise InputError(f"this is not a .npy file of plain numbers ({error}).") from None
    if column is not None:
        if array.ndim != 2:
            raise InputError(f"--column needs a table, and this array has shape {array.shape}.")
        array = array[:, find_column(column, [], array.shape[1])]
    if array.size > MAX_VALUES:
        raise InputError(_TOO_MANY.format("values"))
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"value {np.argmin(np.isfinite(array)) + 1} is NaN or infinite.")
    return np.array(array)


def _read_text(file: TextIO, column: str | None) -> np.ndarray:
    _check_size(file)
    head = list(islice(_lines(file), LAYOUT_LINES))
    if len(head) == 1 and not column and re.search("[0-9]", head[0][1]):
        return to_numbers(_cells_of_one_line(*head[0]))
    layout = find_layout(head, column or "")
    table = pd.concat(read_column(_lines(file), layout))
    table = table[~table["cell"].str.lower().isin(MISSING)]
    values = to_numbers(table["cell"])
    refuse_summaries(values, table["label"])
    return values


def _check_size(file: TextIO) -> None:
    """What is past the limits is refused before any of it is kept."""
    breaks = size = 0
    while block := file.read(2**20):
        breaks, size = breaks + block.count("\n"), size + len(block)
        if "\0" in block:
            raise InputError(_NOT_TEXT)
        if size > MAX_BYTES:
            raise InputError(_TOO_BIG)
        if breaks > MAX_VALUES + LAYOUT_LINES:
            raise InputError(_TOO_MANY.format("lines"))


def _lines(file: TextIO) -> Iterator[Line]:
    file.seek(0)
    for number, text in enumerate(file, 1):
        if text.strip().strip(' \t,;|"') and not text.startswith("sep="):
            yield number, text.rstrip("\n")


def _cells_of_one_line(number: int, text: str) -> pd.Series:
    if max(map(text.count, ",; \t")) > MAX_VALUES:
        raise InputError(_TOO_MANY.format("values"))
    if re.search(r",\s|[^,]\s|;", text.strip()) and (both := re.search(r"\d+,\d+", text)):
        raise InputError(
            f'line {number}: "{both[0][:40]}" could be one number or two. Give each value a line.'
        )
    return pd.Series(re.findall(r"[^\s,;]+", text), dtype=object).rename(lambda _: number)
