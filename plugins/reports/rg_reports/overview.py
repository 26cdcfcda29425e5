"""One spectrum over a whole model: which plots a report has of it."""

from collections.abc import Sequence

import numpy as np

from rgcore import Column
from rgcore.base.console import Row

from . import wording
from .depth import MAX_LINES
from .figures import Panel
from .fits import ALPHA, EFFECT, HILL, KS, NULL_ALPHA, OWN_COLUMNS, SIZES, TAIL_EXCESS, TAIL_SIZE
from .history import History
from .layer_panels import LayerPanels
from .page import Section

# Each plot takes time to draw, so the reader's browser draws those of these columns.
_IN_BROWSER = (TAIL_EXCESS, *SIZES, TAIL_SIZE, KS)


class Overview:
    """The plots of one spectrum. Those by depth and by type are of the summary: the last steps.

    Each plot is made once, since the page draws a panel only once however often it shows it.
    """

    def __init__(
        self, history: History, summary: Sequence[Row], plugin_columns: Sequence[Column]
    ) -> None:
        self.history = history
        self.spectrum = history.spectrum
        self.panels = LayerPanels(history)
        self.by_matrix = {row["matrix"]: row for row in summary if row["spectrum"] == self.spectrum}
        self.rows = list(self.by_matrix.values())
        columns = [*OWN_COLUMNS, *plugin_columns]
        self._browser_columns = [each for each in _IN_BROWSER if each in columns]
        self._plugin_columns = [each for each in plugin_columns if each not in _IN_BROWSER]
        self._columns = [each for each in columns if each not in _IN_BROWSER]

        # An embedding or a head is no match for a type that has a matrix in every block.
        self.comparable_types = list(self.panels.types)
        if len(self.panels.deep_types) > 1:
            self.comparable_types = self.panels.deep_types

        self.alpha_by_type = self.panels.by_type(
            ALPHA, self.final(ALPHA), self.comparable_types, nulls=self.final(NULL_ALPHA)
        )
        self.effect_by_type = self.panels.by_type(EFFECT, self.final(EFFECT), self.panels.types)
        self.by_depth = self._depth_panels()
        self.by_step = self._step_panels()
        self.maps = self._map_panels()

    def final(self, column: Column) -> np.ndarray:
        """Each layer's figure in the summary, or NaN."""
        key = column.name if column == EFFECT else f"{column.name}_median"
        rows = [self.by_matrix.get(layer.name, {}) for layer in self.history.layers]
        return np.array([row.get(key) for row in rows], dtype=float)

    def section(self) -> Section:
        """Every plot that has something in it."""
        in_browser = self._browser_panels()
        panels = [
            *(each for each in in_browser if each.cells),  # the browser draws no maps
            *self.by_depth.values(),
            *self._type_panels(),
            *self.by_step.values(),
            *self.maps.values(),
        ]
        sentences = wording.unfitted(self.rows)
        if self.maps and self.panels.deep_types:
            sentences.append("In a map of layer by step, each type's blocks run downwards.")

        text = " ".join(sentences).strip()
        return Section(
            self.spectrum,
            text,
            panels=[each for each in panels if each.has_content],
            browser_panels=[each for each in in_browser if each.series],
        )

    def _browser_panels(self) -> list[Panel]:
        panels = []
        for column in self._browser_columns:
            if self.panels.deep_types:
                panels.append(self.panels.by_depth(column, self.final(column)))
            if self._is_series:
                panels.append(self.panels.by_step(column))
        return panels

    @property
    def _n_layers(self) -> int:
        return len(self.history.layers)

    @property
    def _is_series(self) -> bool:
        return len(self.history.steps) > 1

    def _depth_panels(self) -> dict[Column, Panel]:
        if not self.panels.deep_types:
            return {}
        return {each: self.panels.by_depth(each, self.final(each)) for each in self._columns}

    def _type_panels(self) -> list[Panel]:
        """Only where neither the plots by depth nor those by step tell the layers apart."""
        has_line_per_matrix = self._is_series and self._n_layers <= MAX_LINES
        if self._n_layers == 1 or self.panels.deep_types or has_line_per_matrix:
            return []
        panels = [self.alpha_by_type, self.effect_by_type]
        for column in self._plugin_columns:
            panels.append(self.panels.by_type(column, self.final(column), self.panels.types))
        return panels

    def _step_panels(self) -> dict[Column, Panel]:
        if not self._is_series:
            return {}
        columns = self._columns
        if self._n_layers == 1:  # each plot takes time, and the viewer has all of one matrix's
            columns = [ALPHA, *self._plugin_columns]
        return {column: self.panels.by_step(column) for column in columns}

    def _map_panels(self) -> dict[Column, Panel]:
        if not self._is_series or self._n_layers == 1:
            return {}
        columns = [ALPHA]
        if self._n_layers > MAX_LINES:  # the plots by step then show only medians
            columns += [HILL, EFFECT, *self._plugin_columns]
        return {column: self.panels.map(column) for column in columns}
