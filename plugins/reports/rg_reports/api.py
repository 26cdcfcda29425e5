"""What the studies application may import of this one: the fits, the plots and the page."""

from .depth import MAX_LINES, DepthLine, depth_panel
from .figures import GREY, Cells, Panel, Series, colour
from .fits import ALPHA, HILL, FigureKey, Fits, figure_of, read_fits
from .layer_types import type_names
from .page import Finding, Section, render
from .wording import tally

__all__ = [
    "ALPHA",
    "GREY",
    "HILL",
    "MAX_LINES",
    "Cells",
    "DepthLine",
    "FigureKey",
    "Finding",
    "Fits",
    "Panel",
    "Section",
    "Series",
    "colour",
    "depth_panel",
    "figure_of",
    "read_fits",
    "render",
    "tally",
    "type_names",
]
