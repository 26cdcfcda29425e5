"""The plots of a comparison of models."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rg_reports.api import MAX_LINES, DepthLine, Panel, Series, colour, depth_panel, figure_of
from rgcore import Column

from ..phrases import cut_title
from .changes import OTHER, LayerChange
from .snapshots import Snapshot

MAX_LAYERS_DRAWN = 24


class Measured(NamedTuple):
    """A matched layer with one number: its distance, or the change in a figure."""

    layer: LayerChange
    value: float


def change_panel(measured: Sequence[Measured], title: str, axis_label: str) -> Panel:
    """One model's changes against depth, for each layer type; without blocks, layer by layer."""
    title = f"{measured[0].layer.model}: {title}"
    blocks = defaultdict(list)
    values = defaultdict(list)
    for layer, value in measured:
        if layer.block is not None:
            blocks[layer.type or OTHER].append(layer.block)
            values[layer.type or OTHER].append(value)

    if len(set().union(*blocks.values())) < 2:
        return _largest_changes(measured, title, axis_label)
    lines = [DepthLine.of_medians(kind, blocks[kind], values[kind]) for kind in sorted(blocks)]
    return depth_panel(title, lines, level=0)


def _largest_changes(measured: Sequence[Measured], title: str, axis_label: str) -> Panel:
    title = cut_title(title, MAX_LAYERS_DRAWN, len(measured), "layers")
    largest = sorted(measured, key=lambda each: -abs(each.value))[:MAX_LAYERS_DRAWN]
    points = Series("", [each.value for each in largest], range(len(largest)), "intervals")
    names = [each.layer.matrix for each in largest]
    return Panel(title, [points], axis_label, level=0, rows=names)


def by_depth(
    models: Sequence[Snapshot], spectrum: str, column: Column, layer_type: str | None = None
) -> Panel | None:
    """A line for each model, matched or not: the median in each block, of one type or of all."""
    lines = []
    for index, model in enumerate(models[:MAX_LINES]):
        blocks = []
        values = []
        for name, row in model.fits.get(spectrum, {}).items():
            block = row.columns.get("block")
            value = figure_of(row, column.name)
            is_wanted = layer_type is None or layer_type == model.types.get(name)
            if is_wanted and block is not None and value is not None:
                blocks.append(block)
                values.append(value)
        if blocks:
            lines.append(DepthLine.of_medians(model.name, blocks, values, colour(index)))

    if not lines:
        return None
    return depth_panel(f"{spectrum}, {layer_type or 'all layers'}: {column.title}", lines)


def by_step(models: Sequence[Snapshot], columns: Sequence[Column]) -> Iterator[Panel]:
    """For models with several steps: each figure's mean over the matrices, and the losses."""
    titles = {column.name: column.title for column in columns}
    lines = defaultdict(list)
    for index, model in enumerate(models[:MAX_LINES]):
        if len(model.steps) < 2:
            continue
        for (source, name), curve in _curves_of(model).items():
            line = Series(model.name, list(curve), list(curve.values()), colour=colour(index))
            lines[source, name].append(line)

    for (source, name), series in lines.items():
        yield Panel(f"{source} by step: {titles.get(name, name)}", series)


def _curves_of(model: Snapshot) -> dict[tuple[str, str], dict[int, float]]:
    """Values by step, for each figure of each spectrum, and for each loss of "metrics"."""
    curves: dict[tuple[str, str], dict[int, float]] = {}
    for key, means in model.means.items():
        if key.type is None:
            curves[key.spectrum, key.figure] = means

    for row in model.run.rows("metrics"):
        for name, value in row.items():
            if "loss" in name and isinstance(value, int | float):
                curves.setdefault(("metrics", name), {})[row["step"]] = value
    return curves
