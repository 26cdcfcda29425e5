"""Finds a column in a table of text, from the table's first lines, and reads its cells."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

import attrs
import pandas as pd

from rgcore import InputError, suggest

from .cells import MISSING, is_number, refuse

MAX_COLUMNS = 10_000
LAYOUT_LINES = 200
BLOCK_CELLS = 200_000
Line = tuple[int, str]  # its number, and its text
_END = "\x1e"
_COMMENT = "# "
_PADDING = ' \t\xa0"'
_NO_NUMBERS = f"there are no numbers, such as 1234.5, in its first {LAYOUT_LINES} lines."
_COMMA_ADVICE = "If a comma is part of a number, write that as 1234.5 instead."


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
        if 2 * sum(len(row) > 1 and any(map(is_number, row)) for row in rows) > len(rows):
            return separator
    return "\t"  # one column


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


def find_layout(head: Sequence[Line], column: str) -> Layout:
    """`column` is a heading, a position counted from 1, or "" for the only one with numbers."""
    lines = {number: text for number, text in head if not text.startswith(_COMMENT)}
    if not any(re.search("[0-9]", text) for text in lines.values()):
        raise InputError(_NO_NUMBERS)
    separator = _separator(list(lines.values()))
    rows = dict(zip(lines, _cells(list(lines.values()), separator), strict=True))
    is_position = column.isdecimal() and int(column) <= max(map(len, rows.values()))
    name = "" if is_position else column
    heading, first = _start(rows, name)
    body = [row for number, row in rows.items() if number >= first]
    above = [line for line in reversed(head) if line[0] < first]  # the nearest comes first
    indent = len(lines[first]) - len(lines[first].lstrip()) + len(body[0][0])
    headings = [_headings(text, separator, body, indent) for _, text in above]
    names = next((x for x in headings if _matches(column, x)), headings[0] if above else [])
    if above and not names and (name or not _is_title(above[0][1], separator, column)):
        raise InputError(
            f"line {above[0][0]} does not have one heading for each column of line {first}. Mend "
            f"it, or remove it and give --column a number. {_COMMA_ADVICE}"
        )
    width = max(len(names), statistics.mode(map(len, body)))
    passed_over = {number: text for number, text in lines.items() if heading < number < first}
    _refuse_broken_rows(passed_over, separator, width, is_headed=bool(heading))
    at = find_column(column, names, width) if column else _only_column(names, body, width)
    if not names and (separator, width) == (",", 2) and (above or not column):
        _refuse_decimal_commas([line for line in lines.items() if line[0] >= first])
    cells = pd.Series({n: [*row[at:], ""][0] for n, row in rows.items() if n > heading})
    _check_start(cells.astype(object), first, bool(heading or (names and names[at])))
    return Layout(separator, first, width, at)


def _refuse_broken_rows(lines: dict[int, str], separator: str, width: int, is_headed: bool) -> None:
    """Lines above the first values are passed over, so none may be a row that has lost its form."""
    for number, text in lines.items():
        cells = _cells([text], separator)[0]
        has_open_quote = any(_END in cell for cell in cells)
        is_short_row = is_headed and len(cells) < width and any(map(is_number, cells))
        if has_open_quote or is_short_row:
            refuse(pd.Series({number: text}, dtype=object), _not_a_row(width))
        is_headed = is_headed or len(cells) == width  # the titles have ended


def _not_a_row(width: int) -> str:
    columns = "1 column" if width == 1 else f"{width} columns"
    return (
        f"does not have the table's {columns}, so it is not clear what its value is. Write NA for "
        "a blank, quote a cell that holds the separator, and close each quote on its own line; or "
        "remove the line."
    )


def _is_title(text: str, separator: str, column: str) -> bool:
    """Whether a line that does not head the columns can be passed over."""
    could_be_split_otherwise = "," in text and separator in ";|"
    return bool(column or text.startswith(_COMMENT)) and not could_be_split_otherwise


def _refuse_decimal_commas(body: Sequence[Line]) -> None:
    """Two columns with no headings may be one column of numbers such as 1,5."""
    if all(re.search(r"(?<![\w.])\d+,\d+$", text) for _, text in body):
        number, text = body[0]
        raise InputError(
            f'line {number}: "{text[:40]}" could end in one number or two. Give each column a '
            f"heading. {_COMMA_ADVICE}"
        )


def _start(rows: dict[int, list[str]], name: str) -> tuple[int, int]:
    """The lines of the heading, if that is certain or else 0, and of the first numbers below."""
    places = {n: {at for at, cell in enumerate(row) if is_number(cell)} for n, row in rows.items()}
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
    refuse(
        above[above.str.contains(r"\b\d|^#[A-Z]|^(?i:nan|[-+]?inf|[-+]?infinity)$")],
        'is not a plain number. If it is a heading, give it to --column; start a title with "# ".',
    )
    cell, others = cells[first], [x for x in cells[cells.index > first] if is_number(x)]
    lone_whole = cell.isdecimal() and len(others) > 1 and not any(map(str.isdecimal, others))
    year = bool(re.fullmatch(r"(19|20)\d\d", cell))
    if sum([lone_whole, year, not headed]) > 1 and cell != "0":
        advice = f"If it is a heading, say --column {cell}; if a value, write it as {cell}.0."
        refuse(cells[[first]], f"could be a heading or a value. {advice}")


def _matches(column: str, names: Sequence[str]) -> list[int]:
    """Where that heading is. Letter case counts only where it tells two apart."""
    wanted = column.strip().casefold()
    loose = [at for at, name in enumerate(names) if name and name.casefold() == wanted]
    return [at for at in loose if names[at] == column] or loose


def find_column(column: str, names: list[str], width: int) -> int:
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
    """The one column that holds numbers."""
    numeric = sorted({at for row in rows for at, x in enumerate(row[:width]) if is_number(x)})
    if len(numeric) > 1 and names[:1] == [""] and all(row[0].isdecimal() for row in rows):
        numeric.remove(0)  # an index, which pandas and R leave unnamed
    if len(numeric) == 1:
        return numeric[0]
    choices = ", ".join(dict(enumerate(names)).get(at) or str(at + 1) for at in numeric[:20])
    advice = "" if names else f" {_COMMA_ADVICE}"
    raise InputError(f"several columns hold numbers. Choose with --column: {choices}.{advice}")


def read_column(lines: Iterator[Line], layout: Layout) -> Iterator[pd.DataFrame]:
    """Block by block: the chosen cell of each line, and the label that the line starts with."""
    width, separator = layout.width, layout.separator
    body = (x for x in lines if x[0] >= layout.first_line and not x[1].startswith(_COMMENT))
    while block := dict(islice(body, max(1, BLOCK_CELLS // width))):
        rows = _split(list(block.values()), separator, width + 1).set_axis(list(block))
        # Blanks at the end of a row may be left off, but between spaces a blank could be anywhere.
        fewest = width if separator == " " else layout.column + 1
        refuse(
            pd.Series(block, dtype=object)[~rows.iloc[:, fewest:].eq(_END).any(axis=1)],
            _not_a_row(width),
        )
        label = rows.iloc[:, int(layout.column == 0)]
        table = pd.DataFrame({"cell": rows.iloc[:, layout.column], "label": label}, dtype=object)
        yield table.apply(lambda cells: cells.str.strip(_PADDING + _END))
