"""The findings that a run's report opens with. `findings_of` alone chooses and orders them.

Each function of the modules beside this one makes one `Finding`, or None if it has nothing to say.
"""

from ..page import MAX_FINDINGS, Finding
from . import layers, spectra, training
from .evidence import Evidence

__all__ = ["Evidence", "findings_of"]


def findings_of(evidence: Evidence) -> list[Finding]:
    """What a reader should know of a run, in the page's order."""
    if evidence.non_finite and evidence.non_finite.lasts:
        # Any other finding would read as if the model were sound.
        return [training.about_non_finite(evidence.non_finite.step, evidence.loss_panel)]

    candidates: list[Finding | None] = []
    lead = layers.lead_overview(evidence.overviews)
    if lead:
        candidates.append(layers.about_types(lead))
        candidates.append(layers.about_depth(lead))
        candidates.append(layers.about_steps(lead))
    candidates.append(spectra.about_nulls(evidence))
    candidates.append(spectra.about_best_tail(evidence))

    loss = training.about_loss(evidence.metrics, evidence.loss_panel)
    if evidence.run.kind == "inspection":
        candidates.append(loss)
    else:
        candidates.insert(0, loss)

    findings = [finding for finding in candidates if finding is not None][:MAX_FINDINGS]
    # One without a picture goes last, since it would leave a gap among the others.
    return sorted(findings, key=lambda finding: finding.panel is None)
