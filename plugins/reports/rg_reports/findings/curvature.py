"""The sharpness of the whole model against its optimizer's edge of stability."""

from collections import defaultdict

from rgcore import WHOLE_MODEL, FitRow

from ..figures import Panel, Series
from ..training_panels import is_finite
from .claim import Claim
from .evidence import Evidence


def about_edge(evidence: Evidence) -> Claim | None:
    """Of the first spectrum whose rows have an edge. It reports measurements, and tests nothing."""
    if not any(row["matrix"] == WHOLE_MODEL for row in evidence.summary):
        return None
    by_spectrum: dict[str, list[FitRow]] = defaultdict(list)
    for _, rows in evidence.run.fits_by_step():
        for row in rows:
            if row.matrix == WHOLE_MODEL and is_finite(row.columns.get("sharpness_over_edge")):
                by_spectrum[row.spectrum].append(row)
    if not by_spectrum:
        return None

    spectrum, rows = next(iter(by_spectrum.items()))
    last = rows[-1]
    text = (
        f"At step {last.step:,} the sharpness ({spectrum}) is {last.columns['sharpness']:.4g}, "
        f"which is {last.columns['sharpness_over_edge']:.3g} times the edge of stability."
    )
    peak = max(rows, key=lambda row: row.columns["sharpness_over_edge"])
    if peak is not last:
        ratio = peak.columns["sharpness_over_edge"]
        text += f" That ratio was highest at step {peak.step:,}, at {ratio:.3g}."
    return Claim("sharpness", WHOLE_MODEL, text, _panel(spectrum, rows))


def _panel(spectrum: str, rows: list[FitRow]) -> Panel | None:
    if len(rows) < 2:
        return None
    steps = [row.step for row in rows]
    series = [
        Series("sharpness", steps, [row.columns["sharpness"] for row in rows]),
        Series("edge of stability", steps, [row.columns["edge"] for row in rows]),
    ]
    # A schedule moves the edge over decades.
    is_positive = all(row.columns["sharpness"] > 0 for row in rows)
    return Panel(f"{spectrum}: sharpness and the edge of stability", series, log_y=is_positive)
