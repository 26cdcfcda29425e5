"""Reads the numbers that `rg fit` is given: text, a column of a table, or .npy."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .errors import InputError, suggest

MAX_BYTES = 2**29
LINES_THAT_SHOW_THE_LAYOUT = 200
MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}(,\d{3})+\.\d+")
_SPOILT = re.compile(r"\d[.,\uff0e]\d|^#[A-Z]")
Row = tuple[int, list[str]]  # line number, cells


def read_values(path: Path, column: str | None = None) -> np.ndarray:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 512 MiB, which is more than a fit takes.")
    try:
        if path.suffix.lower() == ".npy":
            return _read_array(path, column)
        return _read_table(path.read_text(encoding="utf-8-sig"), column)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or as .npy.") from None
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None


def _read_array(path: Path, column: str | None) -> np.ndarray:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise InputError(f"this is not a .npy file of plain numbers ({error}).") from None
    if column is not None:
        if array.ndim != 2:
            raise InputError(f"--column needs a table, and this array has shape {array.shape}.")
        array = array[:, _named_column(column, [], array.shape[1])]
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"value {np.argmin(np.isfinite(array)) + 1} is NaN or infinite.")
    return array


def _read_table(text: str, column: str | None) -> np.ndarray:
    if "\0" in text:
        raise InputError(
            "this holds a NUL byte, so it is not UTF-8 text. Save it as UTF-8, or as .npy."
        )
    rows = _rows(text.split("\n"))
    head = list(itertools.islice(rows, LINES_THAT_SHOW_THE_LAYOUT))
    first = _first_data_row(head)
    above, body = [cells for _, cells in head[:first]], head[first:]
    # The nearest line above the numbers, unless that is a line of units under the one asked for.
    asked = [cells for cells in above if str(column).casefold() in map(str.casefold, cells)]
    names = [[], *above, *asked][-1]
    if len(body) == 1 and column is None and len(names) <= 1:  # every value on one line
        return _parse([(body[0][0], cell) for cell in body[0][1]])
    width = max(len(cells) for _, cells in body)
    if len(names) < width:
        names = _widen(names, width, body)
    index = _only_column(names, body) if column is None else _named_column(column, names, width)
    found = []
    for line, cells in itertools.chain(body, rows):
        if any(cells[max(width, len(names)) :]):
            raise InputError(f"line {line} has more columns than the lines before it.")
        if cells[0].lower().rstrip(":") in ("total", "sum", "grand total"):
            raise InputError(f"line {line} looks like a total, not a value. Remove it.")
        found.append((line, cells[index] if index < len(cells) else ""))
    return _parse(found)


def _rows(lines: list[str]) -> Iterator[Row]:
    """The lines that hold something, split at the separator that the numbers are written with."""
    lines = ["" if line.startswith(("# ", "sep=")) or line == "#" else line for line in lines]
    with_digits = (line for line in lines if re.search(r"\d", line))
    sample = list(itertools.islice(with_digits, LINES_THAT_SHOW_THE_LAYOUT))
    unquoted = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in sample]
    common = (s for s in "\t;|," if 2 * sum(s in line for line in unquoted) > len(unquoted))
    if (separator := next(common, " ")) == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield reader.line_num, cells


def _first_data_row(rows: list[Row]) -> int:
    """Titles and headings end where a row has numbers in the places that most rows have them."""
    shapes = [{i for i, c in enumerate(cells) if _NUMBER.fullmatch(c)} for _, cells in rows]
    with_numbers = [shape for shape in shapes if shape]
    if not with_numbers:
        raise InputError("there are no numbers in it.")
    columns = set().union(*with_numbers)
    usual = {i for i in columns if 2 * sum(i in s for s in with_numbers) > len(with_numbers)}
    for at, ((_, cells), shape) in enumerate(zip(rows, shapes, strict=True)):
        words = {i for i, cell in enumerate(cells) if cell.lower() not in MISSING} - shape
        # Under a heading, a spoilt number is bad data, not one more heading.
        spoilt = at > 0 and (shape & usual or (words & usual and any(map(_SPOILT.search, cells))))
        if spoilt or (shape & (usual or columns) and not words & usual):
            # pandas heads unnamed columns with their positions, after a blank for its index.
            return at + (cells == ["", *map(str, range(len(cells) - 1))] and at + 1 < len(rows))
    raise InputError("no column holds only numbers.")


def _widen(names: list[str], width: int, body: list[Row]) -> list[str]:
    """Headings that are too few are a title, unless they leave it open what a comma means."""
    if len(names) == 1 and width == 2 and all(c.isdecimal() for _, cells in body for c in cells):
        line, cells = next(row for row in body if len(row[1]) == 2)
        raise InputError(
            f'line {line}: "{",".join(cells)}" could be one number or two columns. Write numbers '
            "as 1234.5, or give each column a heading."
        )
    return names if not any(any(cells[len(names) :]) for _, cells in body) else []


def _only_column(names: list[str], body: list[Row]) -> int:
    numeric = sorted({i for _, row in body for i, c in enumerate(row) if _NUMBER.fullmatch(c)})
    named = [i for i in numeric if not names or names[i]] or numeric  # not an unnamed index
    if len(named) == 1:
        return named[0]
    choices = ", ".join(names[i] if names else str(i + 1) for i in named[:20])
    advice = "" if names else " If a comma is part of a number, write that as 1234.5 instead."
    raise InputError(f"several columns hold numbers. Choose with --column: {choices}.{advice}")


def _named_column(column: str, names: list[str], width: int) -> int:
    matches = [i for i, name in enumerate(names) if name == column] or [
        i for i, name in enumerate(names) if name.casefold() == column.strip().casefold()
    ]
    if len(matches) > 1:
        raise InputError(f'{len(matches)} columns are headed "{column}". Give its number instead.')
    if matches:
        return matches[0]
    if column.isdecimal() and 1 <= int(column) <= width:
        return int(column) - 1
    choices = names or [str(i + 1) for i in range(width)]
    raise InputError(f'there is no column "{column}". {suggest(column, choices)}')


def _parse(cells: list[tuple[int, str]]) -> np.ndarray:
    cells = [(line, cell) for line, cell in cells if cell.lower() not in MISSING]
    decimal_comma = not any("." in cell for _, cell in cells) and any(
        "," in cell and not _THOUSANDS.fullmatch(cell) for _, cell in cells
    )
    values = np.empty(len(cells))
    for at, (line, cell) in enumerate(cells):
        try:
            plain = cell.replace(",", "") if _GROUPED.fullmatch(cell) else cell
            value = float(plain.replace(",", ".") if decimal_comma else plain)
        except ValueError:
            problem = "could have a decimal comma or a thousands separator"
            problem = problem if _THOUSANDS.fullmatch(cell) else "is not a plain number"
            raise InputError(f'line {line}: "{cell[:40]}" {problem}. Write it as 1234.5.') from None
        if not math.isfinite(value):
            raise InputError(f'line {line}: "{cell[:40]}" is not a finite number. Remove it.')
        values[at] = value
    if not cells:
        raise InputError("that column holds no numbers.")
    return values
