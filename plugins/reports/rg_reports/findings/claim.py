"""A finding before it is shown, and the chance of a false one that a report may take."""

from collections.abc import Sequence

import attrs

from rgcore.base.console import Row

from ..figures import Panel

COLUMNS = ("kind", "where", "text")  # of findings.csv
NOTHING = "nothing"  # the kind of the one row of a report in which no test has passed

# The chance that pure noise gets any finding. A run's report asks at most this many questions whose
# answer could be chance, and each divides its equal share among the tests that it makes.
FALSE_FINDINGS = 0.02
QUESTIONS = 8
LEVEL = FALSE_FINDINGS / QUESTIONS


@attrs.frozen
class Claim:
    """A statement that has passed its test. This is a row of findings.csv."""

    kind: str  # such as "alert", "unusual" or "depth"
    where: str  # the matrices, layer types or arms that it is about; empty for the whole
    text: str  # one or two sentences, with the size of the effect
    panel: Panel | None = None
    detail: str = ""  # for a contest of arms: what its other tests have shown

    def row(self) -> Row:
        """As in findings.csv."""
        return {"kind": self.kind, "where": self.where, "text": self.text}


def or_nothing(claims: Sequence[Claim | None], text: str) -> list[Claim]:
    """The claims that were made. Without any, one row that says so in these words."""
    made = [claim for claim in claims if claim is not None]
    return made or [Claim(NOTHING, "", text)]
