"""The findings and caveats of a comparison of models."""

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from rg_reports.api import (
    TAIL_EXCESS,
    WEIGHTS,
    Claim,
    Estimate,
    about_alerts,
    decimals,
    or_nothing,
    pooled,
    tail_change,
)
from rgcore.seams.runs import recipes
from rgcore.seams.specs import flatten

from ..phrases import some
from .changes import LayerChange, LayerComparison, Unmatched, grouped
from .panels import Measured, change_panel
from .snapshots import Snapshot

MAX_MODELS_TOLD = 3  # in the findings, or in the caveats
NOTABLE_DISTANCE = 0.05
# Two matrices of noise whose rows have unlike scales lie up to this far apart, over the root of the
# number of their singular values.
CHANCE_DISTANCE = 2


def findings(comparison: LayerComparison, spectrum: str) -> list[Claim]:
    """What is wrong, which spectra have moved, and whose tails are heavier."""
    claims: list[Claim | None] = []
    # The first and the last step of a series are two models of one run.
    for model in {model.run.path: model for model in comparison.models}.values():
        claims += about_alerts(model.run.rows("alerts")[:1], owner=model.name)
    claims.append(_about_non_finite(comparison.models))

    base, *others = comparison.models
    layers = [layer for layer in comparison.layers if layer.spectrum == spectrum]
    by_model = grouped(layers, lambda layer: layer.model)
    for model in others[:MAX_MODELS_TOLD]:
        own = by_model.get(model.name, [])
        # An update or a flow scatters far more, by an amount that is not known.
        if spectrum == WEIGHTS:
            claims += [_about_distances(own, model), _about_tails(own, model, base)]
    told = [layer for model in others[:MAX_MODELS_TOLD] for layer in by_model.get(model.name, [])]
    return or_nothing(claims, _nothing_in_words(told))


def _about_non_finite(models: Sequence[Snapshot]) -> Claim | None:
    """The other findings are only of the layers that are still finite."""
    unsound = {model.name: model.non_finite for model in models if model.non_finite}
    if not unsound:
        return None
    text = " ".join(f"{name}: {found.sentence}" for name, found in unsound.items())
    return Claim("non-finite", ", ".join(unsound), text)


def _distances(layers: Iterable[LayerChange]) -> list[Measured]:
    return [Measured(layer, layer.distance) for layer in layers if layer.distance is not None]


def _about_distances(layers: Sequence[LayerChange], model: Snapshot) -> Claim | None:
    """That some spectra lie further from the base's than two draws of noise would."""
    n_values = {matrix.name: min(matrix.sides) for matrix in model.run.matrices}
    measured = _distances(layers)
    moved = []
    for each in measured:
        by_chance = CHANCE_DISTANCE / math.sqrt(n_values.get(each.layer.matrix, 1))
        if each.value > max(NOTABLE_DISTANCE, by_chance):
            moved.append(each)
    if not moved:
        return None

    layer, largest = max(moved, key=lambda each: each.value)
    text = (
        f"The {layer.spectrum} of {layer.model} differs clearly from that of {layer.versus} in "
        f"{len(moved):,} of {len(measured):,} matched layers. The largest change is "
        f"{_percent(largest)}, in {layer.matrix}."
    )
    return Claim("distance", layer.matrix, text, change_panel(measured, "distance", "distance"))


def _about_tails(layers: Sequence[LayerChange], model: Snapshot, base: Snapshot) -> Claim | None:
    """That the matched layers have more tail excess than the base's, or less."""
    before = []
    after = []
    measured = []
    for layer in layers:
        ours = model.fits[layer.spectrum][layer.matrix].columns
        theirs = base.fits[layer.spectrum][layer.versus_matrix].columns
        new = Estimate.of_row(ours, TAIL_EXCESS.name)
        old = Estimate.of_row(theirs, TAIL_EXCESS.name)
        if new and old and ours["tail_window"] == theirs["tail_window"]:
            before.append(old)
            after.append(new)
            measured.append(Measured(layer, new.value - old.value))

    change = tail_change(before, after)
    if change is None:
        return None
    side = "heavier" if change.value > 0 else "lighter"
    text = (
        f"{model.name} has {side} tails than {base.name}. Over the matched layers, the median tail "
        f"excess is {decimals(pooled(after).value)} against {decimals(pooled(before).value)}."
    )
    panel = change_panel(measured, "change in tail excess", "change")
    return Claim("tails", model.name, text, panel)


def _nothing_in_words(layers: Sequence[LayerChange]) -> str:
    if not layers:
        return "No layer could be matched, so the models are only set side by side."
    first = layers[0]
    names = some(dict.fromkeys(layer.model for layer in layers))
    distances = [each.value for each in _distances(layers)]
    if not distances:
        return f"No difference between {names} and {first.versus} has passed a test."
    if max(distances) == 0:
        return (
            f"{names} has the same {first.spectrum} as {first.versus} in all {len(distances):,} "
            "matched layers."
        )
    return (
        f"No difference has passed a test. The {first.spectrum} of {names} differs from that of "
        f"{first.versus} by {_percent(median(distances))} in the median layer, and by at most "
        f"{_percent(max(distances))}."
    )


def _percent(share: float) -> str:
    """To two significant digits, and without an exponent for 100% or more."""
    rounded = float(f"{100 * share:.2g}")
    return f"{rounded:g}%"


def caveats(comparison: LayerComparison, spectra: Sequence[str]) -> list[str]:
    """What was not compared, and what besides their weights sets the models apart."""
    told = _unmatched_layers([each for each in comparison.unmatched if each.spectrum in spectra])

    one_sided = [each.spectrum for each in comparison.unmatched if each.spectrum not in spectra]
    if one_sided:
        told.append(f"Not compared, since only one side has it: {some(dict.fromkeys(one_sided))}.")

    first, *others = (_fit_settings(model) for model in comparison.models)
    if any(other != first for other in others):
        told.append("The models were fitted in different ways, which can change alpha.")

    for model in comparison.models:
        if model.run.status != "complete":
            told.append(
                f"{model.name} has the status {model.run.status}, "
                f"and is compared at step {model.step:,}."
            )
    return told


def _unmatched_layers(unmatched: Sequence[Unmatched]) -> list[str]:
    told = []
    for (owner, other), own in grouped(unmatched, lambda each: (each.model, each.versus)).items():
        names = dict.fromkeys(each.matrix for each in own)
        told.append(f"Layers of {owner} with no match in {other} ({len(names)}): {some(names, 3)}.")
    if len(told) > MAX_MODELS_TOLD:
        return [*told[:MAX_MODELS_TOLD], "unmatched.csv has the rest."]
    return told


def _fit_settings(model: Snapshot) -> dict[str, Any]:
    """The settings of the analysis that can move alpha."""
    settings = flatten(recipes.deciding(model.run.analysis.settings))
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(("fitter", "drop_largest")) and value is not None
    }
