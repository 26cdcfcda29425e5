"""The findings that a run's report opens with. `findings_of` alone chooses and orders them.

A finding is a claim that has passed a test. Each `about_` function of the modules beside this one
asks one question, and gives a `Claim` only if the answer is beyond chance and large enough to
matter. `claim.py` has the chance of a false finding that they share.
"""

from ..fits import WEIGHTS
from . import claim, spectra, tails, training, unusual
from .claim import Claim, or_nothing
from .evidence import Evidence

__all__ = ["Claim", "Evidence", "findings_of", "write_tables"]


def findings_of(evidence: Evidence) -> list[Claim]:
    """What is wrong now, what is unusual, what changed, and then the tails."""
    wrong = training.about_alerts(evidence.run.rows("alerts"))
    non_finite = training.about_non_finite(evidence)
    if non_finite:  # any other finding would read as if the model were sound
        return [*wrong, non_finite]

    outliers = unusual.about_outliers(unusual.find_outliers(evidence.weights))
    changes = [training.about_loss(evidence), tails.about_steps(evidence)]
    # What a fine-tune changed goes here: [*wrong, about_change(evidence.run), *outliers, ...].
    claims = [*wrong, *outliers, *changes, *_about_tails(evidence)]
    return or_nothing(claims, _nothing_in_words(evidence))


def _about_tails(evidence: Evidence) -> list[Claim | None]:
    weights = evidence.weights
    of_weights = tails.about_types(weights) or tails.about_excess(weights)
    # If the tail excess has shown that the weights are no noise, their nulls add nothing.
    others = [row for row in evidence.summary if not (of_weights and row["spectrum"] == WEIGHTS)]
    return [
        of_weights,
        tails.about_depth(weights),
        spectra.about_long_tail(evidence),
        spectra.about_nulls(others),
    ]


def _nothing_in_words(evidence: Evidence) -> str:
    """What was looked for. It must not vouch for anything that could not be tested."""
    if not evidence.summary and not evidence.weights:
        return "Nothing stands out. No spectrum has been analysed."
    absent = []
    if unusual.has_peers(evidence.weights):
        absent.append("no matrix is far from its peers")
    if tails.comparable(evidence.weights):
        absent.append("no tail was shown to be heavier than that of noise")
    if not absent:
        return "Nothing stands out: no test has passed."
    return f"Nothing stands out: {', and '.join(absent)}."


def write_tables(evidence: Evidence, claims: list[Claim]) -> None:
    """Write findings.csv and unusual.csv in the run's folder."""
    outliers = unusual.find_outliers(evidence.weights)
    evidence.run.write_table("findings", [each.row() for each in claims], claim.COLUMNS)
    evidence.run.write_table("unusual", [each.row() for each in outliers], unusual.COLUMNS)
