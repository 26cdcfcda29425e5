"""Turns cells of text into numbers.

Cells come as a pandas Series whose index is their line numbers, so that an error can name the line.
"""

import math
import re
from itertools import islice

import numpy as np
import pandas as pd

from rgcore import InputError

MISSING = ("", "na", "n/a", "#n/a", "null", "none")
VOTERS = 200  # how many cells decide a column's decimal mark
FOOTER_ROWS = 10  # how far from the end of a table a summary row is expected


def _notation(decimal_mark: str, thousands: str) -> re.Pattern[str]:
    """The pattern of a number that is written with these two marks."""
    ungrouped = rf"[-+]?(?:\d+(?:{decimal_mark}\d*)?|{decimal_mark}\d+)(?:[eE][-+]?\d+)?"
    grouped = rf"[-+]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+(?:{decimal_mark}\d*)?"
    return re.compile(f"{ungrouped}|{grouped}", re.ASCII)


_DECIMAL_POINT = _notation(r"\.", ",")
_DECIMAL_COMMA = _notation(",", r"\.")
_AMBIGUOUS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 is also how 1234 is written
_SUMMARY_LABEL = (
    r"(?:grand |sub-?)?(?:totals?|sum|mean|average|avg|median|std|min|max|count|all|overall)\W*"
    r"|.* total|total .*"
)
_TWO_READINGS = "could have a decimal mark or a thousands separator. Write it as 1234 or 1.2340."


def is_number(cell: str) -> bool:
    return bool(_DECIMAL_POINT.fullmatch(cell) or _DECIMAL_COMMA.fullmatch(cell))


def line_error(line_number: int, text: str, problem: str) -> InputError:
    """An error that quotes the start of a line or a cell."""
    return InputError(f'line {line_number}: "{text[:40]}" {problem}')


def refuse_any(cells: pd.Series, problem: str) -> None:
    """Raise an error about the first of the cells, unless there are none."""
    if len(cells):
        raise line_error(cells.index[0], cells.iloc[0], problem)


def to_numbers(cells: pd.Series) -> np.ndarray:
    """Parse a column. All of its cells must have the same decimal mark."""
    if cells.empty:
        raise InputError("that column holds no numbers.")

    thousands = _thousands_separator(cells)
    plain = (cell.replace(thousands, "").replace(",", ".") for cell in cells)
    values = np.fromiter(map(float, plain), float, len(cells))
    refuse_any(cells[np.isinf(values)], "is too large a number. Remove it.")
    return values


def _thousands_separator(cells: pd.Series) -> str:
    """Whichever of "." and "," is not the column's decimal mark.

    Raises an error if a cell does not follow the column's notation, or could be read in two ways.
    """
    is_ambiguous = cells.str.fullmatch(_AMBIGUOUS)
    clear = cells[~is_ambiguous]

    with_a_mark = (cell for cell in clear if "." in cell or "," in cell)
    voters = list(islice(with_a_mark, VOTERS))
    votes_for_comma = sum(bool(_DECIMAL_COMMA.fullmatch(cell)) for cell in voters)
    if 2 * votes_for_comma > len(voters):
        notation = _DECIMAL_COMMA
        thousands = "."
    else:
        notation = _DECIMAL_POINT
        thousands = ","

    is_malformed = [not notation.fullmatch(cell) for cell in cells]
    refuse_any(
        cells[is_malformed],
        "is not a plain number like the others. Write each as 1234.5, or remove the line.",
    )

    # A column has thousands separators only if a clear cell, such as 1,234,567, proves it.
    if not any(thousands in cell for cell in clear):
        refuse_any(cells[cells.str.contains(thousands, regex=False)], _TWO_READINGS)

    # Among whole numbers such as 629, the cell 1.186 may well mean 1186.
    are_small_counts = not voters and clear.str.len().max() <= 3
    if are_small_counts and (clear != "0").any():
        refuse_any(cells[is_ambiguous], _TWO_READINGS)
    return thousands


def refuse_summaries(values: np.ndarray, labels: pd.Series) -> None:
    """Refuse a row that may be a total or a mean of the others, since it would join the tail."""
    _refuse_labelled_summaries(values, labels)
    if len(values) > FOOTER_ROWS:
        _refuse_unlabelled_total(values, labels.index)


def _refuse_labelled_summaries(values: np.ndarray, labels: pd.Series) -> None:
    """A row labelled "total" is a value only amid the others, as in a list of words."""
    lowered = labels[labels != ""].str.lower()
    suspects = lowered[lowered.str.fullmatch(_SUMMARY_LABEL)]
    rows = labels.index.get_indexer(suspects.index)

    is_at_an_end = (rows < 2) | (rows >= len(values) - FOOTER_ROWS)
    two_above = values.take(rows - 1, mode="clip") + values.take(rows - 2, mode="clip")
    could_be_a_subtotal = values[rows] >= two_above
    is_repeated = suspects.duplicated(keep=False)
    refuse_any(
        labels[suspects.index][is_at_an_end | could_be_a_subtotal | is_repeated],
        "could be a value or a summary of other rows. Remove the line, or change its label.",
    )


def _refuse_unlabelled_total(values: np.ndarray, line_numbers: pd.Index) -> None:
    """Refuse a first or last value that is the sum of all the others."""
    for end in (0, -1):
        if values[end] and math.isclose(2 * values[end], values.sum(), rel_tol=1e-6):
            raise InputError(
                f"line {line_numbers[end]} holds the sum of all the other values, so it could be "
                "a total. Remove it; or if it is a value, move it among the others."
            )
