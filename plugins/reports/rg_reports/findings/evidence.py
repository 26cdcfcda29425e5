"""What the findings of a run are made from."""

import attrs

from rgcore import Run
from rgcore.base.console import Row
from rgcore.seams.runs import NonFinite

from ..figures import Panel
from ..overview import Overview


@attrs.frozen(kw_only=True)
class Evidence:
    """What the report has read of a run, and the plots that a finding may show."""

    run: Run
    summary: list[Row]
    metrics: list[Row]
    non_finite: NonFinite | None
    overviews: list[Overview]  # one for each spectrum
    loss_panel: Panel | None
