"""Cells of text as numbers. A series of cells is indexed by the lines that they are on."""

import math
import re
from itertools import islice

import numpy as np
import pandas as pd

from rgcore import InputError

MISSING = ("", "na", "n/a", "#n/a", "null", "none")
VOTERS = 200  # cells that decide a column's decimal mark
FOOTER_ROWS = 10
_POINT, _COMMA = (
    re.compile(
        rf"[-+]?(?:\d+(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?"
        rf"|[-+]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+(?:{mark}\d*)?",
        re.ASCII,
    )
    for mark, thousands in ((r"\.", ","), (",", r"\."))
)
_EITHER_MARK = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # 1.234 is also how 1234 is written
_SUMMARY = (
    r"(?:grand |sub-?)?(?:totals?|sum|mean|average|avg|median|std|min|max|count|all|overall)\W*"
    r"|.* total|total .*"
)


def is_number(cell: str) -> bool:
    return bool(_POINT.fullmatch(cell) or _COMMA.fullmatch(cell))


def refuse(cells: pd.Series, problem: str) -> None:
    """The first of these cells, if there is one."""
    if len(cells):
        raise InputError(f'line {cells.index[0]}: "{cells.iloc[0][:40]}" {problem}')


def to_numbers(cells: pd.Series) -> np.ndarray:
    """A column has one decimal mark, and thousands separators only if a cell proves it."""
    if cells.empty:
        raise InputError("that column holds no numbers.")
    unsure = cells.str.fullmatch(_EITHER_MARK)
    sure = cells[~unsure]
    marked = list(islice((cell for cell in sure if "." in cell or "," in cell), VOTERS))
    decimal_comma = 2 * sum(bool(_COMMA.fullmatch(cell)) for cell in marked) > len(marked)
    notation, thousands = (_COMMA, ".") if decimal_comma else (_POINT, ",")
    problem = "is not a plain number like the others. Write each as 1234.5, or remove the line."
    refuse(cells[[not notation.fullmatch(cell) for cell in cells]], problem)
    two_ways = "could have a decimal mark or a thousands separator. Write it as 1234 or 1.2340."
    if not any(thousands in cell for cell in sure):
        refuse(cells[cells.str.contains(thousands, regex=False)], two_ways)
    if not marked and sure.str.len().max() <= 3 and (sure != "0").any():  # as in 629 and 1.186
        refuse(cells[unsure], two_ways)
    plain = (cell.replace(thousands, "").replace(",", ".") for cell in cells)
    values = np.fromiter(map(float, plain), float, len(cells))
    refuse(cells[np.isinf(values)], "is too large a number. Remove it.")
    return values


def refuse_summaries(values: np.ndarray, labels: pd.Series) -> None:
    """A row labelled "total" is a value only amid the others, as in a list of words."""
    problem = "could be a value or a summary of other rows. Remove the line, or change its label."
    words = labels[labels != ""].str.lower()
    words = words[words.str.fullmatch(_SUMMARY)]
    at = labels.index.get_indexer(words.index)
    at_an_end = (at < 2) | (at >= len(values) - FOOTER_ROWS)
    subtotal = values[at] >= values.take(at - 1, mode="clip") + values.take(at - 2, mode="clip")
    refuse(labels[words.index][at_an_end | subtotal | words.duplicated(keep=False)], problem)
    for end in (0, -1) if len(values) > FOOTER_ROWS else ():
        if values[end] and math.isclose(2 * values[end], values.sum(), rel_tol=1e-6):
            raise InputError(
                f"line {labels.index[end]} holds the sum of all the other values, so it could be "
                "a total. Remove it; or if it is a value, move it among the others."
            )
