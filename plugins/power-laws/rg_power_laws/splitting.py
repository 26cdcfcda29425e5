"""Splits lines of text into cells, with pandas' parser, and finds the separator between them."""

import csv
import io
import re
from collections.abc import Sequence

import pandas as pd

from .cells import is_number

MAX_COLUMNS = 10_000
END_OF_ROW = "\x1e"  # ASCII's record separator, added to each line as a last cell
PADDING = ' \t\xa0"'
_SEPARATORS = "\t;|, "  # in order of preference; a space stands for any run of white space


def has_digit(text: str) -> bool:
    return bool(re.search("[0-9]", text))


def split_lines(texts: Sequence[str], separator: str, width: int) -> pd.DataFrame:
    """A row for each line: its first `width` cells, then END_OF_ROW if there is room for it."""
    if separator == " ":
        texts = [" ".join(text.split()) for text in texts]

    # pandas pads a short row in silence, and lets an open quote swallow the next lines. A quoted
    # last cell shows where each row ends, and closes such a quote. Tabs need no quoting.
    is_quoted = separator != "\t"
    last_cell = f'"{END_OF_ROW}"' if is_quoted else END_OF_ROW
    ending = f"{separator}{last_cell}\n"
    header = separator.join(map(str, range(width)))
    body = ending.join([*texts, ""])
    return pd.read_csv(
        io.StringIO(f"{header}\n{body}"),
        sep=separator,
        usecols=range(width),
        index_col=False,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    )


def cells_of_lines(texts: Sequence[str], separator: str) -> list[list[str]]:
    """All the cells of each line, without padding. It is meant for a table's first lines."""
    most_cells = 1 + max(text.count(separator) + text.count("\t") for text in texts)
    table = split_lines(texts, separator, min(most_cells, MAX_COLUMNS) + 1)
    rows = []
    for row in table.to_numpy().tolist():
        end = row.index(END_OF_ROW) if END_OF_ROW in row else len(row)
        rows.append([cell.strip(PADDING) for cell in row[:end]])
    return rows


def cells_of_line(text: str, separator: str) -> list[str]:
    return cells_of_lines([text], separator)[0]


def find_separator(texts: Sequence[str]) -> str:
    """The first separator that splits most lines into a number and something else."""
    with_digits = [text for text in texts if has_digit(text)]
    for separator in _SEPARATORS:
        if not any(separator in text for text in with_digits):
            continue
        rows = cells_of_lines(with_digits, separator)
        well_split = sum(len(row) > 1 and any(map(is_number, row)) for row in rows)
        if 2 * well_split > len(rows):
            return separator
    return "\t"  # there is one column
