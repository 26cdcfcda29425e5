"""What the studies application may import of this one: the fits, the plots and the page."""

from .depth import MAX_LINES, DepthLine, depth_panel
from .figures import GREY, Cells, Panel, Series, colour
from .findings.claim import COLUMNS as FINDING_COLUMNS
from .findings.claim import LEVEL, NOTHING, Claim, or_nothing
from .findings.estimates import Estimate, decimals, pooled
from .findings.tails import NOTABLE, tail_change
from .findings.training import about_alerts
from .fits import ALPHA, HILL, TAIL_EXCESS, WEIGHTS, FigureKey, Fits, figure_of, read_fits
from .layer_types import type_names
from .page import Finding, Section, render
from .terminal import print_findings
from .wording import tally

__all__ = [
    "ALPHA",
    "FINDING_COLUMNS",
    "GREY",
    "HILL",
    "LEVEL",
    "MAX_LINES",
    "NOTABLE",
    "NOTHING",
    "TAIL_EXCESS",
    "WEIGHTS",
    "Cells",
    "Claim",
    "DepthLine",
    "Estimate",
    "FigureKey",
    "Finding",
    "Fits",
    "Panel",
    "Section",
    "Series",
    "about_alerts",
    "colour",
    "decimals",
    "depth_panel",
    "figure_of",
    "or_nothing",
    "pooled",
    "print_findings",
    "read_fits",
    "render",
    "tail_change",
    "tally",
    "type_names",
]
