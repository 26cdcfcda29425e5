"""Finds a column in a table of text, from the table's first lines, and reads its cells.

From the top, a table may have titles and comments, a line of headings, and rows of values. Nothing
marks which line is which, so each guess here comes with a check that refuses the doubtful cases.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import attrs
import pandas as pd

from rgcore import InputError, suggest

from .cells import MISSING, is_number, line_error, refuse_any
from .splitting import (
    END_OF_ROW,
    PADDING,
    cells_of_line,
    cells_of_lines,
    find_separator,
    has_digit,
    split_lines,
)

LAYOUT_LINES = 200  # how many lines decide the layout
BLOCK_CELLS = 200_000  # how many cells are parsed at a time
Line = tuple[int, str]  # a line's number, counted from 1, and its text
Rows = dict[int, list[str]]  # the cells of each line, by the line's number

_COMMENT = "# "
_SPOILT_NUMBER = r"\b\d|^#[A-Z]|^(?i:nan|[-+]?inf|[-+]?infinity)$"  # such as "12 kg" or "#DIV/0!"
_NO_NUMBERS = f"there are no numbers, such as 1234.5, in its first {LAYOUT_LINES} lines."
_COMMA_ADVICE = "If a comma is part of a number, write that as 1234.5 instead."


@attrs.frozen
class Layout:
    """Where the values are in a table."""

    separator: str
    first_line: int  # the number of the first line of values
    width: int  # the number of columns
    column: int  # the index of the column to read


def find_layout(head: Sequence[Line], column: str) -> Layout:
    """Work out a table's layout from its first lines.

    `column` is a heading, a position counted from 1, or "" for the only column with numbers.
    """
    lines = {number: text for number, text in head if not text.startswith(_COMMENT)}
    texts = list(lines.values())
    if not any(map(has_digit, texts)):
        raise InputError(_NO_NUMBERS)
    separator = find_separator(texts)
    rows = dict(zip(lines, cells_of_lines(texts, separator), strict=True))

    # Find where the values start.
    is_position = column.isdecimal() and int(column) <= max(map(len, rows.values()))
    wanted_heading = "" if is_position else column
    heading_line = _certain_heading_line(rows, wanted_heading)
    first_line = _first_line_of_values(rows, heading_line)
    body = [row for number, row in rows.items() if number >= first_line]

    # Find the headings, among the lines above the values.
    above = [(number, text) for number, text in reversed(head) if number < first_line]
    first_text = lines[first_line]
    first_cell_end = len(first_text) - len(first_text.lstrip()) + len(body[0][0])
    possible = [_as_headings(text, separator, body, first_cell_end) for _, text in above]
    headings = _choose_headings(possible, column)
    if above and not headings:
        number, text = above[0]
        if wanted_heading or not _is_title(text, separator, column):
            raise InputError(
                f"line {number} does not have one heading for each column of line {first_line}. "
                f"Mend it, or remove it and give --column a number. {_COMMA_ADVICE}"
            )
    width = max(len(headings), _usual_width(body))
    passed_over = {n: text for n, text in lines.items() if heading_line < n < first_line}
    _refuse_broken_rows(passed_over, separator, width, is_headed=bool(heading_line))

    # Choose the column.
    if column:
        index = find_column(column, headings, width)
    else:
        index = _only_numeric_column(headings, body, width)
    is_unheaded_pair = not headings and separator == "," and width == 2
    if is_unheaded_pair and (above or not column):
        _refuse_decimal_commas({n: text for n, text in lines.items() if n >= first_line})

    cells = {n: _cell(row, index) for n, row in rows.items() if n > heading_line}
    is_headed = bool(heading_line or (headings and headings[index]))
    _check_first_value(pd.Series(cells, dtype=object), first_line, is_headed)
    return Layout(separator, first_line, width, index)


def find_column(column: str, headings: list[str], width: int) -> int:
    """The index of the column that the user gave by its heading or by its position."""
    matches = _matching_headings(column, headings)
    if len(matches) > 1:
        raise InputError(f'{len(matches)} columns are headed "{column}". Give its number instead.')
    if matches:
        return matches[0]
    if column.isdecimal() and 1 <= int(column) <= width:
        return int(column) - 1

    choices = headings or [str(index + 1) for index in range(width)]
    raise InputError(f'there is no column "{column}". {suggest(column, choices)}')


def read_column(lines: Iterator[Line], layout: Layout) -> Iterator[pd.DataFrame]:
    """Yield blocks of rows: the chosen "cell" of each line, and the line's "label"."""
    # Blanks at the end of a row may be left off, but between spaces a blank could be anywhere.
    fewest_cells = layout.width if layout.separator == " " else layout.column + 1
    label_column = 1 if layout.column == 0 else 0
    block_size = max(1, BLOCK_CELLS // layout.width)
    body = (
        (number, text)
        for number, text in lines
        if number >= layout.first_line and not text.startswith(_COMMENT)
    )

    while True:
        block = dict(islice(body, block_size))
        if not block:
            return
        rows = split_lines(list(block.values()), layout.separator, layout.width + 1)
        rows = rows.set_axis(list(block))

        ends_rightly = rows.iloc[:, fewest_cells:].eq(END_OF_ROW).any(axis=1)
        refuse_any(pd.Series(block, dtype=object)[~ends_rightly], _not_a_row(layout.width))

        columns = {"cell": rows.iloc[:, layout.column], "label": rows.iloc[:, label_column]}
        table = pd.DataFrame(columns, dtype=object)
        yield table.apply(lambda cells: cells.str.strip(PADDING + END_OF_ROW))


def _cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def _usual_width(rows: Sequence[list[str]]) -> int:
    return statistics.mode(map(len, rows))


def _numeric_columns(row: list[str]) -> set[int]:
    return {index for index, cell in enumerate(row) if is_number(cell)}


def _certain_heading_line(rows: Rows, wanted_heading: str) -> int:
    """The number of the line of headings, or 0 if no line is certain to be it."""
    top_line, top_cells = next(iter(rows.items()))
    positions = [str(index) for index in range(len(top_cells))]
    # pandas heads unnamed columns 0, 1, 2 and so on, and leaves its index without a heading.
    if top_cells in (positions, ["", *positions[:-1]]):
        return top_line

    for number, row in rows.items():
        if _matching_headings(wanted_heading, row):
            return number
    return 0


def _first_line_of_values(rows: Rows, heading_line: int) -> int:
    """The first line below the headings with a number in a column that usually holds one."""
    numeric = {number: _numeric_columns(row) for number, row in rows.items()}
    counts: Counter[int] = Counter()
    for columns in numeric.values():
        counts.update(columns)
    most = max(counts.values(), default=0)
    usually_numeric = {index for index, count in counts.items() if 2 * count >= most}

    for number, columns in numeric.items():
        if number > heading_line and columns & usually_numeric:
            return number
    raise InputError(_NO_NUMBERS)


def _as_headings(
    text: str, separator: str, body: Sequence[list[str]], first_cell_end: int
) -> list[str]:
    """The line's cells if it has one for each column of the body, and otherwise no cells."""
    text = re.sub("^# ?", "", text)  # numpy writes its headings as a comment
    width = _usual_width(body)
    if separator == " ":
        return _as_spaced_headings(text, width, first_cell_end)

    cells = cells_of_line(text, separator)
    has_too_few = any(any(row[len(cells) :]) for row in body if len(row) == width)
    has_too_many = any(cells[max(map(len, body)) :])
    return [] if has_too_few or has_too_many else cells


def _as_spaced_headings(text: str, width: int, first_cell_end: int) -> list[str]:
    """Between spaces, a heading may hold single spaces, if wider gaps separate the columns."""
    words = cells_of_line(text, " ")
    phrases = re.split(r"\s{2,}", text.strip())

    if text[:first_cell_end].isspace():  # the first column is an index, which has no heading
        readings = [["", *words], ["", *phrases]]
    elif len(phrases) > 1 and len(phrases) == width - 1:  # some other heading is missing
        readings = []
    else:
        readings = [words, phrases]

    for headings in readings:
        if len(headings) == width:
            return headings
    return []


def _choose_headings(possible: list[list[str]], column: str) -> list[str]:
    """Of the lines above the values, nearest first: one that names the column, or the nearest."""
    for headings in possible:
        if _matching_headings(column, headings):
            return headings
    return possible[0] if possible else []


def _matching_headings(column: str, headings: Sequence[str]) -> list[int]:
    """The indices of the columns with this heading. Case counts only where it tells two apart."""
    wanted = column.strip().casefold()
    in_any_case = [
        index for index, heading in enumerate(headings) if heading and heading.casefold() == wanted
    ]
    exact = [index for index in in_any_case if headings[index] == column]
    return exact or in_any_case


def _is_title(text: str, separator: str, column: str) -> bool:
    """Whether a line that does not head the columns can be passed over."""
    could_be_split_otherwise = "," in text and separator in ";|"
    if could_be_split_otherwise:
        return False
    return bool(column) or text.startswith(_COMMENT)


def _only_numeric_column(headings: list[str], body: Sequence[list[str]], width: int) -> int:
    """The index of the one column that holds numbers. If there are several, the user must say."""
    numeric: set[int] = set()
    for row in body:
        numeric |= _numeric_columns(row[:width])

    # pandas and R write an index as a first column with no heading.
    has_index = headings[:1] == [""] and all(row[0].isdecimal() for row in body)
    if len(numeric) > 1 and has_index:
        numeric.remove(0)
    if len(numeric) == 1:
        return numeric.pop()

    choices = ", ".join(_cell(headings, index) or str(index + 1) for index in sorted(numeric)[:20])
    advice = "" if headings else f" {_COMMA_ADVICE}"
    raise InputError(f"several columns hold numbers. Choose with --column: {choices}.{advice}")


def _refuse_broken_rows(lines: dict[int, str], separator: str, width: int, is_headed: bool) -> None:
    """Lines above the first values are passed over, so none may be a row that has lost its form."""
    for number, text in lines.items():
        cells = cells_of_line(text, separator)
        has_open_quote = any(END_OF_ROW in cell for cell in cells)
        is_short_row = is_headed and len(cells) < width and any(map(is_number, cells))
        if has_open_quote or is_short_row:
            raise line_error(number, text, _not_a_row(width))
        if len(cells) == width:  # the titles have ended
            is_headed = True


def _not_a_row(width: int) -> str:
    columns = "1 column" if width == 1 else f"{width} columns"
    return (
        f"does not have the table's {columns}, so it is not clear what its value is. Write NA for "
        "a blank, quote a cell that holds the separator, and close each quote on its own line; or "
        "remove the line."
    )


def _refuse_decimal_commas(body: dict[int, str]) -> None:
    """Two columns with no headings may be one column of numbers such as 1,5."""
    if all(re.search(r"(?<![\w.])\d+,\d+$", text) for text in body.values()):
        number, text = next(iter(body.items()))
        problem = f"could end in one number or two. Give each column a heading. {_COMMA_ADVICE}"
        raise line_error(number, text, problem)


def _check_first_value(cells: pd.Series, first_line: int, is_headed: bool) -> None:
    """Refuse a column whose values might start a line earlier or a line later."""
    # The cell above the first value could be a value that is spoilt.
    is_missing = cells.str.lower().isin(MISSING)
    cell_above = cells[(cells.index < first_line) & ~is_missing].tail(1)
    refuse_any(
        cell_above[cell_above.str.contains(_SPOILT_NUMBER)],
        'is not a plain number. If it is a heading, give it to --column; start a title with "# ".',
    )

    # The first value could be a heading, such as 2024. Any two of three signs raise that doubt.
    first = cells[first_line]
    others = [cell for cell in cells[cells.index > first_line] if is_number(cell)]
    others_are_fractions = len(others) > 1 and not any(map(str.isdecimal, others))
    is_the_only_whole_number = first.isdecimal() and others_are_fractions
    is_a_year = bool(re.fullmatch(r"(19|20)\d\d", first))
    signs = [is_the_only_whole_number, is_a_year, not is_headed]
    if signs.count(True) >= 2 and first != "0":
        advice = f"If it is a heading, say --column {first}; if a value, write it as {first}.0."
        raise line_error(first_line, first, f"could be a heading or a value. {advice}")
