"""Reads the numbers that `rg fit` is given: text, a column of a table, or .npy.

Nothing that could be a value is dropped, and nothing that could be something else is kept: where a
file can be read in two ways, it is refused with the line that shows it.
"""

import csv
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import TextIO

import attrs
import numpy as np
import pandas as pd

from rgcore import InputError, suggest

MAX_VALUES = 10**7  # rgcore.fit's own limit, here held before the values are in memory
MAX_BYTES = 2**29
MISSING = ("", "na", "n/a", "#n/a", "null", "none")
MAX_COLUMNS = 10_000
LAYOUT_LINES = 200
FOOTER_ROWS = 10
BLOCK_CELLS = 200_000
Line = tuple[int, str]  # its number, and its text
_END = "\x1e"
_COMMENT = "# "
_PADDING = ' \t\xa0"'
_POINT, _COMMA = (
    re.compile(
        rf"[-+]?(?:\d+(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?"
        rf"|[-+]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+(?:{mark}\d*)?",
        re.ASCII,
    )
    for mark, thousands in ((r"\.", ","), (",", r"\."))
)
_TOO_BIG = "this is over 512 MiB, which is more than a fit takes."
_TOO_MANY = f"this has over {MAX_VALUES:,} {{}}, which is more than a fit takes."
_NOT_TEXT = "this is not UTF-8 text. Save it as UTF-8, or as .npy."
_NO_NUMBERS = f"there are no numbers, such as 1234.5, in its first {LAYOUT_LINES} lines."
_COMMA_ADVICE = "If a comma is part of a number, write that as 1234.5 instead."
_EITHER_MARK = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 is also how 1234 is written
_SUMMARY = (
    r"(?:grand |sub-?)?(?:totals?|sum|mean|average|avg|median|std|min|max|count|all|overall)\W*"
    r"|.* total|total .*"
)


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
        array = array[:, _find_column(column, [], array.shape[1])]
    if array.size > MAX_VALUES:
        raise InputError(_TOO_MANY.format("values"))
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"value {np.argmin(np.isfinite(array)) + 1} is NaN or infinite.")
    return np.array(array)


def _read_text(file: TextIO, column: str | None) -> np.ndarray:
    _check_size(file)
    head = list(islice(_lines(file), LAYOUT_LINES))
    if len(head) == 1 and not column and re.search("[0-9]", head[0][1]):
        return _numbers(_cells_of_one_line(*head[0]))
    layout = _layout(head, column or "")
    table = pd.concat(_read_column(_lines(file), layout))
    table = table[~table["cell"].str.lower().isin(MISSING)]
    values = _numbers(table["cell"])
    _refuse_summaries(values, table["label"])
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


@attrs.frozen
class Layout:
    """Where the values are in a table."""

    separator: str
    first_line: int
    width: int
    column: int


def _split(texts: Sequence[str], separator: str, width: int) -> pd.DataFrame:
    """A row for each line: its first `width` cells, with _END after its last if there is room."""
    if separator == " ":
        texts = [" ".join(text.split()) for text in texts]
    # pandas pads a short row in silence, and lets an open quote swallow the next lines. A quoted
    # last cell shows where each row ends, and closes such a quote. Tabs need no quoting.
    end = separator + (f"{_END}\n" if separator == "\t" else f'"{_END}"\n')
    return pd.read_csv(
        io.StringIO(separator.join(map(str, range(width))) + "\n" + end.join([*texts, ""])),
        sep=separator,
        usecols=range(width),
        index_col=False,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL,
    )


def _cells(texts: Sequence[str], separator: str) -> list[list[str]]:
    most = max(text.count(separator) + text.count("\t") for text in texts) + 1
    rows = _split(texts, separator, min(most, MAX_COLUMNS) + 1).to_numpy().tolist()
    return [[cell.strip(_PADDING) for cell in takewhile(_END.__ne__, row)] for row in rows]


def _separator(texts: Sequence[str]) -> str:
    """The first that parts most lines into a number and something else."""
    with_digits = [text for text in texts if re.search("[0-9]", text)]
    for separator in (s for s in "\t;|, " if any(s in text for text in with_digits)):
        rows = _cells(with_digits, separator)
        if 2 * sum(len(row) > 1 and any(map(_is_number, row)) for row in rows) > len(rows):
            return separator
    return "\t"  # one column


def _is_number(cell: str) -> bool:
    return bool(_POINT.fullmatch(cell) or _COMMA.fullmatch(cell))


def _headings(text: str, separator: str, rows: Sequence[list[str]], indent: int) -> list[str]:
    """The line's cells, if it has one for each column of these rows."""
    text = re.sub("^# ?", "", text)
    names = _cells([text], separator)[0]
    width = statistics.mode(map(len, rows))
    if separator != " ":
        longest = max(map(len, rows))
        lacking = any(any(row[len(names) :]) for row in rows if len(row) == width)
        return [] if lacking or any(names[longest:]) else names
    # A heading may hold single spaces where wider gaps part the columns; an index may have none.
    phrases = re.split(r"\s{2,}", text.strip())
    if text[:indent].isspace():
        return next((["", *each] for each in (names, phrases) if len(each) == width - 1), [])
    if len(phrases) == width - 1 > 1:
        return []
    return next((each for each in (names, phrases) if len(each) == width), [])


def _layout(head: Sequence[Line], column: str) -> Layout:
    lines = {number: text for number, text in head if not text.startswith(_COMMENT)}
    if not any(re.search("[0-9]", text) for text in lines.values()):
        raise InputError(_NO_NUMBERS)
    separator = _separator(list(lines.values()))
    rows = dict(zip(lines, _cells(list(lines.values()), separator), strict=True))
    is_position = column.isdecimal() and int(column) <= max(map(len, rows.values()))
    name = "" if is_position else column
    heading, first = _start(rows, name)
    body = [row for number, row in rows.items() if number >= first]
    above = [line for line in reversed(head) if line[0] < first]
    indent = len(lines[first]) - len(lines[first].lstrip()) + len(body[0][0])
    fitting = [_headings(text, separator, body, indent) for _, text in above]
    names = next((x for x in fitting if _matches(column, x)), fitting[0] if above else [])
    width = max(len(names), statistics.mode(map(len, body)))
    if above and not names:
        number, text = above[0]
        is_title = (column or text.startswith(_COMMENT)) and not ("," in text and separator in ";|")
        if name or not is_title:
            raise InputError(
                f"line {number} does not have one heading for each column of line {first}. Mend "
                f"it, or remove it and give --column a number. {_COMMA_ADVICE}"
            )
    at = _find_column(column, names, width) if column else _only_column(names, body, width)
    in_two = (re.search(r"(?<![\w.])\d+,\d+$", lines[n]) for n in lines if n >= first)
    if not names and (separator, width) == (",", 2) and (above or not column) and all(in_two):
        raise InputError(
            f'line {first}: "{lines[first][:40]}" could end in one number or two. Give each column '
            f"a heading. {_COMMA_ADVICE}"
        )
    cells = pd.Series({n: [*row[at:], ""][0] for n, row in rows.items() if n > heading})
    _check_start(cells.astype(object), first, bool(heading or (names and names[at])))
    return Layout(separator, first, width, at)


def _start(rows: dict[int, list[str]], name: str) -> tuple[int, int]:
    """The lines of the heading, if that is certain or else 0, and of the first numbers below."""
    places = {n: {at for at, cell in enumerate(row) if _is_number(cell)} for n, row in rows.items()}
    counts = Counter(at for found in places.values() for at in found)
    usual = {at for at, count in counts.items() if 2 * count >= max(counts.values())}
    heading = next((number for number, row in rows.items() if _matches(name, row)), 0)
    top, cells = next(iter(rows.items()))
    positions = [str(at) for at in range(len(cells))]
    if cells in (positions, ["", *positions[:-1]]):  # how pandas heads unnamed columns
        heading = top
    for number, found in places.items():
        if number > heading and found & usual:
            return heading, number
    raise InputError(_NO_NUMBERS)


def _check_start(cells: pd.Series, first: int, headed: bool) -> None:
    """That the line above the values is not a spoilt one, and that the first is no heading."""
    above = cells[(cells.index < first) & ~cells.str.lower().isin(MISSING)].tail(1)
    _refuse(
        above[above.str.contains(r"\b\d|^#[A-Z]|^(?i:nan|[-+]?inf|[-+]?infinity)$")],
        'is not a plain number. If it is a heading, give it to --column; start a title with "# ".',
    )
    cell, others = cells[first], [x for x in cells[cells.index > first] if _is_number(x)]
    lone_whole = cell.isdecimal() and len(others) > 1 and not any(map(str.isdecimal, others))
    year = bool(re.fullmatch(r"(19|20)\d\d", cell))
    if sum([lone_whole, year, not headed]) > 1 and cell != "0":
        advice = f"If it is a heading, say --column {cell}; if a value, write it as {cell}.0."
        _refuse(cells[[first]], f"could be a heading or a value. {advice}")


def _matches(column: str, names: Sequence[str]) -> list[int]:
    wanted = column.strip().casefold()
    loose = [at for at, name in enumerate(names) if name and name.casefold() == wanted]
    return [at for at in loose if names[at] == column] or loose


def _find_column(column: str, names: list[str], width: int) -> int:
    matches = _matches(column, names)
    if len(matches) > 1:
        raise InputError(f'{len(matches)} columns are headed "{column}". Give its number instead.')
    if matches:
        return matches[0]
    if column.isdecimal() and 1 <= int(column) <= width:
        return int(column) - 1
    choices = names or [str(at + 1) for at in range(width)]
    raise InputError(f'there is no column "{column}". {suggest(column, choices)}')


def _only_column(names: list[str], rows: Sequence[list[str]], width: int) -> int:
    numeric = sorted({at for row in rows for at, x in enumerate(row[:width]) if _is_number(x)})
    if len(numeric) > 1 and names[:1] == [""] and all(row[0].isdecimal() for row in rows):
        numeric.remove(0)  # an index, which pandas and R leave unnamed
    if len(numeric) == 1:
        return numeric[0]
    choices = ", ".join(dict(enumerate(names)).get(at) or str(at + 1) for at in numeric[:20])
    advice = "" if names else f" {_COMMA_ADVICE}"
    raise InputError(f"several columns hold numbers. Choose with --column: {choices}.{advice}")


def _read_column(lines: Iterator[Line], layout: Layout) -> Iterator[pd.DataFrame]:
    """Block by block: the chosen cell of each line, and the label that the line starts with."""
    width, separator = layout.width, layout.separator
    body = (x for x in lines if x[0] >= layout.first_line and not x[1].startswith(_COMMENT))
    while block := dict(islice(body, max(1, BLOCK_CELLS // width))):
        rows = _split(list(block.values()), separator, width + 1).set_axis(list(block))
        # Blanks at the end of a row may be left off, but between spaces a blank could be anywhere.
        fewest = width if separator == " " else layout.column + 1
        _refuse(
            pd.Series(block, dtype=object)[~rows.iloc[:, fewest:].eq(_END).any(axis=1)],
            f"does not have the table's {width} column{'s' * (width > 1)}, so it is not clear "
            "what its value is. Write NA for a blank, quote a cell that holds the separator, and "
            "close each quote on its own line; or remove the line.",
        )
        label = rows.iloc[:, int(layout.column == 0)]
        table = pd.DataFrame({"cell": rows.iloc[:, layout.column], "label": label}, dtype=object)
        yield table.apply(lambda cells: cells.str.strip(_PADDING + _END))


def _refuse(cells: pd.Series, problem: str) -> None:
    """The first of these cells, if there is one. They are indexed by line."""
    if len(cells):
        raise InputError(f'line {cells.index[0]}: "{cells.iloc[0][:40]}" {problem}')


def _numbers(cells: pd.Series) -> np.ndarray:
    """A column has one decimal mark, and thousands separators only if a cell proves it."""
    if cells.empty:
        raise InputError("that column holds no numbers.")
    unsure = cells.str.fullmatch(_EITHER_MARK)
    sure = cells[~unsure]
    marked = list(islice((cell for cell in sure if "." in cell or "," in cell), LAYOUT_LINES))
    decimal_comma = 2 * sum(bool(_COMMA.fullmatch(cell)) for cell in marked) > len(marked)
    notation, thousands = (_COMMA, ".") if decimal_comma else (_POINT, ",")
    problem = "is not a plain number like the others. Write each as 1234.5, or remove the line."
    _refuse(cells[[not notation.fullmatch(cell) for cell in cells]], problem)
    two_ways = "could have a decimal mark or a thousands separator. Write it as 1234 or 1.2340."
    if not any(thousands in cell for cell in sure):
        _refuse(cells[cells.str.contains(thousands, regex=False)], two_ways)
    if not marked and sure.str.len().max() <= 3 and (sure != "0").any():  # as in 629 and 1.186
        _refuse(cells[unsure], two_ways)
    plain = (cell.replace(thousands, "").replace(",", ".") for cell in cells)
    values = np.fromiter(map(float, plain), float, len(cells))
    _refuse(cells[np.isinf(values)], "is too large a number. Remove it.")
    return values


def _refuse_summaries(values: np.ndarray, labels: pd.Series) -> None:
    """A row labelled "total" is a value only amid the others, as in a list of words."""
    problem = "could be a value or a summary of other rows. Remove the line, or change its label."
    words = labels[labels != ""].str.lower()
    words = words[words.str.fullmatch(_SUMMARY)]
    at = labels.index.get_indexer(words.index)
    at_an_end = (at < 2) | (at >= len(values) - FOOTER_ROWS)
    subtotal = values[at] >= values.take(at - 1, mode="clip") + values.take(at - 2, mode="clip")
    _refuse(labels[words.index][at_an_end | subtotal | words.duplicated(keep=False)], problem)
    for end in (0, -1) if len(values) > FOOTER_ROWS else ():
        if values[end] and math.isclose(2 * values[end], values.sum(), rel_tol=1e-6):
            raise InputError(
                f"line {labels.index[end]} holds the sum of all the other values, so it could be "
                "a total. Remove it; or if it is a value, move it among the others."
            )
