"""Figures for a paper, of chosen runs and layers."""

import functools
import io
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rgcore.base.errors import InputError, suggest
from rgcore.base.files import user_path, write_bytes
from rgcore.base.links import refuse_links_in
from rgcore.store.folder import RunFolder
from rgcore.store.run import Run

from . import paper_panels
from .figures import STYLE, Panel, height_of_rows, legend_columns, paint
from .layer_panels import MAX_LINES
from .paper_panels import KINDS, Choice, Selection, Selections
from .spectrum_panels import TAIL_AXIS

RunOrPath = Run | str | os.PathLike[str]
WIDTHS = (2, 40)  # inches
_UNDATED: dict[str, dict[str, None]] = {
    ".pdf": {"CreationDate": None},
    ".svg": {"Date": None},
    ".png": {},
}
# Publishers refuse Type 3 fonts, which are matplotlib's default in a PDF.
_STYLE: Any = STYLE | {"pdf.fonttype": 42, "ps.fonttype": 42, "axes.titlesize": 9}


class PaperFigure(Figure):
    """A figure that keeps its style whenever it is saved, without changing anybody else's."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """As matplotlib's."""
        with matplotlib.rc_context(_STYLE):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")  # a notebook needs no pyplot to show it
        return buffer.getvalue()


def figure(
    runs: RunOrPath | Sequence[RunOrPath] | Mapping[str, RunOrPath],
    kind: str | Sequence[str] = (),
    *,
    column: str | None = None,
    spectrum: str | None = None,
    matrices: str | Sequence[str] = (),
    step: int | None = None,
    width: float = 5.5,
    out: str | os.PathLike[str] | None = None,
) -> Figure:
    """A matplotlib figure of one run, or of several; a dict gives them their labels.

    `kind` is one or more of "depth", "steps", "types", "map", "tail", "density" and "metric"; by
    default the first of those that suits the runs. `column` is any numeric column of fits.csv
    (by default alpha), or for "metric" of metrics.csv (val_loss). `matrices` are globs of names or
    of layer types. `step` is by default the last. `width` is in inches. With `out`, the figure is
    also saved there as .pdf, .svg or .png.
    """
    kinds = [kind] if isinstance(kind, str) else list(kind)
    for name in kinds:
        if name not in (names := [*KINDS, "metric"]):
            raise InputError(f'There is no kind of figure "{name}". {suggest(name, names)}')
    if not WIDTHS[0] <= width <= WIDTHS[1]:
        raise InputError(f"The width must be from {WIDTHS[0]} to {WIDTHS[1]} inches, not {width}.")
    path = None if out is None else user_path(out)
    if path and (path.suffix.lower() not in _UNDATED or path.is_dir()):
        raise InputError(f"{out} must be a file whose name ends in {' or '.join(_UNDATED)}.")
    folders = _labelled(runs)
    if out is not None:
        refuse_links_in([folder.path for folder in folders.values()], out)
    choice = Choice(column, spectrum, [matrices] if isinstance(matrices, str) else matrices, step)

    @functools.cache
    def selections() -> Selections:
        return {label: Selection(folder, choice) for label, folder in folders.items()}

    panels = []
    for name in kinds or [_usual_kind(selections())]:
        if name == "metric":  # beside other kinds, the column is theirs
            key = column if column and len(kinds) == 1 else "val_loss"
            panels.append(paper_panels.metric(folders, key))
        else:
            panels += [x for x in KINDS[name](selections()) if x.series or x.cells]
    if not panels:
        raise InputError("The chosen matrices have no values at that step; fits.csv says why.")
    paper_panels.check_count(len(panels))
    with matplotlib.rc_context(_STYLE):
        drawn = _arrange(panels, width)
    if path:
        _save(drawn, path)
    return drawn


def _labelled(
    runs: RunOrPath | Sequence[RunOrPath] | Mapping[str, RunOrPath],
) -> dict[str, RunFolder]:
    """Without labels, each is called by as much of its path's end as tells them all apart."""
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else runs
    items = given.values() if isinstance(given, Mapping) else given
    folders = [each.folder if isinstance(each, Run) else RunFolder.open(each) for each in items]
    if not 0 < len(folders) <= MAX_LINES:
        raise InputError(f"A figure takes from 1 to {MAX_LINES} runs, not {len(folders)}.")
    if isinstance(given, Mapping):
        return dict(zip(map(str, given), folders, strict=True))
    for parts in range(1, max(len(folder.path.parts) for folder in folders) + 1):
        labelled = {"/".join(folder.path.parts[-parts:]): folder for folder in folders}
        if len(labelled) == len(folders):
            return labelled
    raise InputError("The same run is given twice.")


def _usual_kind(runs: Selections) -> str:
    if all(run.layers.deep_types for run in runs.values()):
        return "depth"
    return "steps" if all(len(run.history.steps) > 1 for run in runs.values()) else "types"


def _arrange(panels: Sequence[Panel], width: float) -> Figure:
    """A grid with one legend above it. A tail has its own, since that gives its fit."""
    least = 2.7 if any(panel.rows or panel.y_label == TAIL_AXIS for panel in panels) else 1.8
    down = math.ceil(len(panels) / max(1, int(width / least)))
    across = math.ceil(len(panels) / down)
    height = max(min(2.7, 0.55 * width / across + 0.7), 0.7 + max(map(height_of_rows, panels)))
    drawn = PaperFigure(figsize=(width, down * height), dpi=150, layout="constrained")
    shared: dict[str, Line2D] = {}
    for place, panel in enumerate(panels, 1):
        lines = paint(axes := drawn.add_subplot(down, across, place), panel)
        labels = [str(line.get_label()) for line in lines]
        if panel.y_label == TAIL_AXIS:
            axes.legend(lines, labels, loc="lower left", fontsize=6.5)
        else:
            shared |= dict(zip(labels, lines, strict=True))
        left = panels[place - 2] if (place - 1) % across else None
        if left and left.y_label == panel.y_label:
            axes.set_ylabel("")
        if left and panel.rows and left.rows == panel.rows:
            axes.tick_params(labelleft=False)
        if len({panel.x_label for panel in panels}) == 1 and across > 1:
            axes.set_xlabel("")
            drawn.supxlabel(panel.x_label, fontsize=STYLE["font.size"])
    if len(shared) > 1:
        columns = legend_columns(list(shared), width)
        drawn.legend(shared.values(), list(shared), loc="outside upper center", ncols=columns)
        drawn.set_figheight(down * height + 0.17 * math.ceil(len(shared) / columns))
    return drawn


def _save(drawn: Figure, path: Path) -> None:
    suffix = path.suffix.lower()
    drawn.savefig(buffer := io.BytesIO(), format=suffix[1:], metadata=_UNDATED[suffix])
    write_bytes(path, buffer.getvalue())
