"""The options of the `overlap` metric, apart from its code so that listing it loads no torch."""

import attrs

from ..plugin.analysis import Metric
from ..plugin.options import option


@attrs.frozen(kw_only=True)
class Overlap:
    """For update-esd: the overlap of the top singular vectors, and the update's relative size."""

    k: int = option(8, "How many singular vectors to compare; at most the matrix's rank.", ge=1)

    def build(self) -> Metric:
        from . import overlap

        return overlap.Overlap(self.k)
