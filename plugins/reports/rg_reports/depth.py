"""The one plot of a figure against depth, for reports, comparisons and papers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from .figures import Cells, Numbers, Panel, Series, colour
from .fits import medians

MAX_LINES = 10  # as many as there are colours
MIN_BLOCKS_TO_SMOOTH = 12
SMOOTHING_REACH = 2  # blocks on each side, so the running median is of five


@attrs.frozen
class DepthLine:
    """A figure in each block, of one layer type, one run or one arm."""

    label: str
    blocks: Numbers  # ascending
    values: Numbers
    colour: str | None = None  # by default, the next one
    low: Numbers | None = None  # a band around the values
    high: Numbers | None = None

    @classmethod
    def of_medians(
        cls, label: str, blocks: Iterable[int], values: Iterable[float], colour: str | None = None
    ) -> "DepthLine":
        """From a block and a value for each matrix. A block may have many, such as its experts."""
        by_block = defaultdict(list)
        for block, value in zip(blocks, values, strict=True):
            by_block[block].append(value)
        ordered = sorted(by_block)
        centres = [_median(by_block[block]) for block in ordered]
        return cls(label, np.array(ordered), np.array(centres), colour)


def depth_panel(
    title: str,
    lines: Sequence[DepthLine],
    y_label: str = "",
    level: float | None = None,
    log: bool = False,
    smooth: bool = False,
) -> Panel:
    """The lines against the block; or, if there are more lines than colours, a map of them.

    Fits jump from block to block. With `smooth`, a deep model's are faint dots under their running
    median, and have no band.
    """
    if len(lines) > MAX_LINES:
        return _map(title, lines, log)

    is_deep = any(len(line.blocks) >= MIN_BLOCKS_TO_SMOOTH for line in lines)
    if smooth and is_deep:
        x_label = "block (lines: running median of five)"
        series = _smoothed_series(lines)
    else:
        x_label = "block"
        series = [
            Series(line.label, line.blocks, line.values, "line", line.colour, line.low, line.high)
            for line in lines
        ]
    return Panel(title, series, x_label, y_label, log_y=log, level=level)


def _map(title: str, lines: Sequence[DepthLine], log: bool) -> Panel:
    """A row of cells for each line."""
    blocks = np.unique(np.concatenate([line.blocks for line in lines]))
    grid = np.full((len(lines), len(blocks)), np.nan)
    for row, line in enumerate(lines):
        grid[row, np.searchsorted(blocks, line.blocks)] = line.values
    labels = [line.label for line in lines]
    return Panel(title, [], "block", rows=labels, cells=Cells(list(blocks), grid, log))


def _smoothed_series(lines: Sequence[DepthLine]) -> list[Series]:
    dots = []
    trends = []
    for index, line in enumerate(lines):
        shade = line.colour or colour(index)
        smoothed = _running_median(np.asarray(line.values, dtype=float))
        dots.append(Series("", line.blocks, line.values, "faint", shade))
        trends.append(Series(line.label, line.blocks, smoothed, "trend", shade))
    return dots + trends  # so that no dot is drawn over a line


def _running_median(values: np.ndarray) -> np.ndarray:
    """The window narrows at the ends, where the first and last blocks often stand apart."""
    centres = []
    for index in range(len(values)):
        reach = min(SMOOTHING_REACH, index, len(values) - 1 - index)
        centres.append(medians(values[index - reach : index + reach + 1]))
    return np.array(centres)


def _median(values: Sequence[float]) -> float:
    if len(values) == 1:  # the usual case, and far quicker
        return values[0]
    return float(medians(np.array(values, dtype=float)))
