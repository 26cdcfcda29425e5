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

from .cells import MISSING, line_error, refuse_summaries, to_numbers
from .splitting import has_digit
from .text_tables import LAYOUT_LINES, Line, find_column, find_layout, read_column

MAX_VALUES = 10**7  # rgcore.fit's own limit, here held before the values are in memory
MAX_BYTES = 2**29
_TOO_BIG = "this is over 512 MiB, which is more than a fit takes."
_TOO_MANY = f"this has over {MAX_VALUES:,} {{}}, which is more than a fit takes."
_NOT_TEXT = "this is not UTF-8 text. Save it as UTF-8, or as .npy."


def read_values(path: Path, column: str | None = None) -> np.ndarray:
    """The numbers in the file. Every error starts with the file's path."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(_TOO_BIG)
        if path.suffix.lower() == ".npy":
            return _read_array(path, column)
        with path.open("rb") as file:
            # Text is read more than once, so a pipe is first copied into memory.
            seekable = file if file.seekable() else io.BytesIO(file.read(MAX_BYTES + 1))
            return _read_text(io.TextIOWrapper(seekable, encoding="utf-8-sig"), column)
    except UnicodeDecodeError:
        raise InputError(f"{path}: {_NOT_TEXT}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_array(path: Path, column: str | None) -> np.ndarray:
    """Read a .npy file. It is mapped first, so that its size is checked before it is loaded."""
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
    """Read one line of numbers, or one column of a table."""
    _check_size(file)
    head = list(islice(_lines(file), LAYOUT_LINES))
    if len(head) == 1 and not column:
        number, text = head[0]
        if has_digit(text):
            return to_numbers(_cells_of_one_line(number, text))

    layout = find_layout(head, column or "")
    table = pd.concat(read_column(_lines(file), layout))
    is_missing = table["cell"].str.lower().isin(MISSING)
    table = table[~is_missing]

    values = to_numbers(table["cell"])
    refuse_summaries(values, table["label"])
    return values


def _check_size(file: TextIO) -> None:
    """Refuse a file that is too large or is not text, before any of it is kept in memory."""
    line_breaks = 0
    size = 0
    for block in iter(lambda: file.read(2**20), ""):
        line_breaks += block.count("\n")
        size += len(block)
        if "\0" in block:
            raise InputError(_NOT_TEXT)
        if size > MAX_BYTES:
            raise InputError(_TOO_BIG)
        if line_breaks > MAX_VALUES + LAYOUT_LINES:
            raise InputError(_TOO_MANY.format("lines"))


def _lines(file: TextIO) -> Iterator[Line]:
    """The file's lines from its start, without empty rows and Excel's line "sep=;"."""
    file.seek(0)
    for number, text in enumerate(file, 1):
        has_content = text.strip().strip(' \t,;|"')
        if has_content and not text.startswith("sep="):
            yield number, text.rstrip("\n")


def _cells_of_one_line(number: int, text: str) -> pd.Series:
    """Split a file's only line at commas, semicolons and white space."""
    if max(text.count(separator) for separator in ",; \t") > MAX_VALUES:
        raise InputError(_TOO_MANY.format("values"))

    # In "1,5 2,5" the commas may be decimal marks, since something else separates values too.
    has_other_separators = re.search(r",\s|[^,]\s|;", text.strip())
    if has_other_separators:
        joined = re.search(r"\d+,\d+", text)
        if joined:
            problem = "could be one number or two. Give each value a line."
            raise line_error(number, joined[0], problem)

    cells = re.findall(r"[^\s,;]+", text)
    return pd.Series(cells, index=[number] * len(cells), dtype=object)
