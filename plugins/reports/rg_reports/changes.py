"""What changed between the last two checkpoints of an inspection: as records, tables and plots."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median

import attrs
import numpy as np

from rgcore import FitRow, Run
from rgcore.base.console import Row

from .depth import DepthLine, depth_panel
from .figures import Panel, Series
from .layer_types import type_names
from .page import Section

RANK_SHARE = 0.9  # as in the column rank_90
UNRELATED_COSINE = 0.05
MAX_BARS = 20
CHANGE_HEADINGS = {
    "matrix": "matrix",
    "type": "type",
    "block": "block",
    "matrices": "matrices",
    "moved": "moved, % of norm",
    "rank_90": "rank of change",
    "noise_rank": "rank of noise",
    "intruders": "intruders",
    "stored_as": "stored as",
}


@attrs.frozen
class Move:
    """The change of one matrix that both checkpoints have."""

    matrix: str
    type: str
    block: int | None
    sides: tuple[int, int]  # the shorter and the longer
    dtypes: tuple[str, str]  # before and after
    ratio: float  # the norm of the change over that of the earlier matrix
    cosine: float | None  # between the two matrices
    rounding_share: float  # the error that storage is expected to make, over the change
    rank_90: int | None  # None in a quick look
    intruders: int | None

    @property
    def is_unrelated(self) -> bool:
        """Whether the two matrices have no more in common than independent ones do."""
        by_chance = min(0.5, 4 / math.sqrt(math.prod(self.sides)))
        return self.cosine is not None and abs(self.cosine) < max(UNRELATED_COSINE, by_chance)

    @property
    def noise_rank(self) -> int:
        """What `rank_90` would be if the change were random noise."""
        return _rank_90_of_noise(*self.sides)


@attrs.frozen
class Changes:
    """All that differs between two checkpoints. It is empty for any other kind of run."""

    steps: Sequence[int] = ()  # of all the checkpoints, of which these are the last two
    moves: Sequence[Move] = ()
    n_matched: int = 0  # which counts those whose change could not be measured too
    added: Sequence[str] = ()  # the matrices that only the later one has
    removed: Sequence[str] = ()
    reshaped: Sequence[str] = ()
    # These have changed, but had no norm that the change could be a share of.
    were_zero: Sequence[str] = ()
    were_not_finite: Sequence[str] = ()
    is_selection: bool = False  # whether --matrices may have left some out

    @property
    def moved(self) -> list[Move]:
        """The moves of the matrices that are not equal in both, the largest first."""
        return sorted((move for move in self.moves if move.ratio > 0), key=lambda move: -move.ratio)


def read_changes(run: Run, last_fits: Iterable[FitRow]) -> Changes:
    """From health.csv, which a quick look has too, and from the fits of the updates."""
    if run.kind != "inspection":
        return Changes()
    by_step: dict[int, dict[str, Row]] = defaultdict(dict)
    for row in run.rows("health"):
        by_step[row["step"]][row["matrix"]] = row
    steps = sorted(by_step)
    if len(steps) < 2:
        return Changes()

    before = by_step[steps[-2]]
    after = by_step[steps[-1]]
    updates = {
        fit.matrix: fit.columns
        for fit in last_fits
        if "rank_90" in fit.columns and fit.columns.get("step_before") == steps[-2]
    }
    types = type_names(after)
    in_both = [name for name in after if name in before]
    reshaped = [name for name in in_both if after[name]["shape"] != before[name]["shape"]]
    moves = [
        _move(before[name], after[name], updates.get(name, {}), types[name])
        for name in in_both
        if after[name].get("update_ratio") is not None
    ]
    old_norms = {
        name: before[name].get("norm")
        for name in in_both
        if name not in reshaped and after[name].get("update_ratio") is None
    }
    # A live model lists its adapters too, though its layers' own rows include them already.
    factored = {matrix.name for matrix in run.matrices if matrix.is_factored}
    return Changes(
        steps=steps,
        moves=moves,
        n_matched=len(in_both) - len(reshaped),
        added=[name for name in after if name not in before and name not in factored],
        removed=[name for name in before if name not in after],
        reshaped=reshaped,
        were_zero=[name for name, norm in old_norms.items() if norm == 0 and after[name]["norm"]],
        were_not_finite=[name for name, norm in old_norms.items() if not math.isfinite(norm or 0)],
        is_selection=list(run.spec["analysis"]["matrices"]) != ["*"],
    )


def _move(before: Row, after: Row, update: Row, layer_type: str) -> Move:
    rows, *others = map(int, after["shape"].split("x"))
    columns = math.prod(others)
    return Move(
        matrix=after["matrix"],
        type=layer_type,
        block=after.get("block"),
        sides=(min(rows, columns), max(rows, columns)),
        dtypes=(before["dtype"], after["dtype"]),
        ratio=after["update_ratio"],
        cosine=after.get("cosine"),
        rounding_share=after.get("rounding_share") or 0.0,
        rank_90=update.get("rank_90"),
        intruders=update.get("intruders"),
    )


@functools.cache
def _rank_90_of_noise(short: int, long: int) -> int:
    """By the Marchenko-Pastur law, whose eigenvalues are taken here from the largest down."""
    aspect = short / long
    angles = (np.arange(2000) + 0.5) * np.pi / 2000
    eigenvalues = 1 + aspect + 2 * math.sqrt(aspect) * np.cos(angles)
    squared_norm = np.sin(angles) ** 2  # that lies at each angle
    counts = squared_norm / eigenvalues
    is_held = squared_norm.cumsum() <= RANK_SHARE * squared_norm.sum()
    return math.ceil(short * counts[is_held].sum() / counts.sum())


def change_rows(moves: Iterable[Move]) -> list[Row]:
    """A row for each matrix."""
    return [{"matrix": move.matrix, "block": move.block, **_figures(move)} for move in moves]


def change_table(moves: Iterable[Move]) -> list[Row]:
    """Medians over each type's matrices, with the type that moved most first."""
    rows = []
    for layer_type, members in _by_type(moves).items():
        row: Row = {"type": layer_type, "matrices": len(members)}
        figures = [_figures(move) for move in members]
        for name in figures[0]:
            present = [each[name] for each in figures if each[name] is not None]
            row[name] = median(present) if present else None
        rows.append(row)
    return sorted(rows, key=lambda row: -row["moved"])


def change_section(changes: Changes, matches: Iterable[Row]) -> Section:
    """A row for each matrix that moved. `matches` are the rows of matches.csv."""
    moved = changes.moved
    if not moved:
        return Section("What changed")

    stored_as = {row["matrix"]: row["stored_as"] for row in matches}
    rows = [row | {"stored_as": stored_as.get(row["matrix"])} for row in change_rows(moved)]

    text = "Each matrix that differs between the last two checkpoints, the largest change first."
    panels = []
    if any(move.rank_90 is not None for move in moved):
        text += (
            " The rank of a change is the fewest directions that hold 90% of its squared norm. The "
            "rank of noise is the same count for a random change. An intruder is one of the ten "
            "top left singular vectors that is unlike all those of the earlier matrix."
        )
        panels.append(_panel(moved, "rank that holds 90% of the change", lambda move: move.rank_90))
    return Section("What changed", text, rows, CHANGE_HEADINGS, panels)


def movement_panel(moves: Sequence[Move]) -> Panel:
    """How far each matrix moved."""
    return _panel(moves, "change, in % of the norm", lambda move: 100 * move.ratio)


def intruder_panel(moves: Sequence[Move]) -> Panel:
    """How many intruder directions each matrix gained."""
    return _panel(moves, "intruders among the top 10 directions", lambda move: move.intruders)


def _figures(move: Move) -> Row:
    return {
        "moved": 100 * move.ratio,
        "rank_90": move.rank_90,
        "noise_rank": None if move.rank_90 is None else move.noise_rank,
        "intruders": move.intruders,
    }


def _panel(moves: Sequence[Move], title: str, figure: Callable[[Move], float | None]) -> Panel:
    """Against depth, with a line for each type. A model without blocks gets a row for each."""
    values = {move.matrix: figure(move) for move in moves}
    known = [move for move in moves if values[move.matrix] is not None]
    in_blocks = [move for move in known if move.block is not None]
    if len({move.block for move in in_blocks}) < 2:
        names = [move.matrix for move in known[:MAX_BARS]]
        points = Series("", [values[name] for name in names], range(len(names)), "large")
        return Panel(title, [points], x_label=title, rows=names)

    lines = []
    for layer_type, members in _by_type(in_blocks).items():
        blocks = [move.block or 0 for move in members]
        heights = [values[move.matrix] or 0 for move in members]
        lines.append(DepthLine.of_medians(layer_type, blocks, heights))
    return depth_panel(f"{title}, by depth", lines, title)


def _by_type(moves: Iterable[Move]) -> dict[str, list[Move]]:
    by_type = defaultdict(list)
    for move in moves:
        by_type[move.type].append(move)
    return by_type
