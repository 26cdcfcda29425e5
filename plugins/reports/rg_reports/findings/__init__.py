"""The findings that a run's report opens with. `findings_of` alone chooses and orders them.

A finding is a claim that has passed a test. Each `about_` function of the modules beside this one
asks one question, and gives a `Claim` only if the answer is beyond chance and large enough to
matter. `claim.py` has the chance of a false finding that they share.
"""

import attrs

from ..fits import WEIGHTS
from ..wording import listed
from . import change, claim, curvature, spectra, tails, training, unusual
from .claim import NOTHING, Claim, or_nothing
from .evidence import Evidence

__all__ = ["Claim", "Evidence", "findings_of", "write_tables"]


def findings_of(evidence: Evidence) -> list[Claim]:
    """What is wrong now, what is unusual, what changed, and then the tails."""
    wrong = training.about_alerts(evidence.run.rows("alerts"))
    non_finite = training.about_non_finite(evidence)
    if non_finite:  # any other finding would read as if the model were sound
        return [*wrong, non_finite]

    vectors = training.about_vectors(evidence)
    outliers = unusual.about_outliers(unusual.find_outliers(evidence.weights))
    changes = [
        training.about_loss(evidence),
        curvature.about_edge(evidence),
        # One model's tails do not "become" those of an unrelated model.
        None if change.are_unrelated(evidence.changes) else tails.about_steps(evidence),
    ]
    moves = change.about_change(evidence.changes)
    if len(evidence.changes.steps) == 2:
        # Whoever names a base model and its fine-tune asks first of all what changed.
        claims = [*wrong, vectors, *moves, *outliers, *changes, *_about_tails(evidence)]
    else:
        claims = [*wrong, vectors, *outliers, *moves, *changes, *_about_tails(evidence)]
    return _with_nothing_alone(or_nothing(claims, _nothing_in_words(evidence)))


def _with_nothing_alone(claims: list[Claim]) -> list[Claim]:
    """Beside other findings, the claim that nothing changed is a finding like them."""
    if len(claims) == 1:
        return claims
    return [
        attrs.evolve(each, kind=change.CHANGE) if each.kind == NOTHING else each for each in claims
    ]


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
    if unusual.peers_agree(evidence.weights):
        absent.append("no matrix is far from the others of its type")
    if tails.comparable(evidence.weights):
        absent.append("no tail was shown to be heavier than that of noise")
    text = f"Nothing stands out: {', and '.join(absent) or 'no test has passed'}."

    # Many zeros are no outliers, since some models start so. But no test speaks for them.
    zeros = [each.name for each in evidence.weights if each.sizes.get("norm") == 0]
    if zeros:
        text += f" There are only zeros in {listed(zeros)}."
    return text


def write_tables(evidence: Evidence, claims: list[Claim]) -> None:
    """Write findings.csv and unusual.csv in the run's folder."""
    outliers = unusual.find_outliers(evidence.weights)
    evidence.run.write_table("findings", [each.row() for each in claims], claim.COLUMNS)
    evidence.run.write_table("unusual", [each.row() for each in outliers], unusual.COLUMNS)
