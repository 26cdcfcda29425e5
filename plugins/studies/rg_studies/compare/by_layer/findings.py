"""The findings and caveats of a comparison of models."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from rg_reports.api import ALPHA, HILL, Finding, Panel
from rgcore import Column
from rgcore.base.console import cell
from rgcore.seams.runs import recipes
from rgcore.seams.specs import flatten

from ..phrases import some
from .changes import LayerChange, LayerComparison, Unmatched, grouped
from .panels import Measured, by_depth, change_panel
from .snapshots import Snapshot

MAX_FINDINGS = 4
MAX_MODELS_TOLD = 3  # in one finding, or in the caveats


def findings(comparison: LayerComparison, spectrum: str) -> list[Finding]:
    """What is wrong, how far one spectrum has moved, and how its figures have changed."""
    models = comparison.models
    layers = [layer for layer in comparison.layers if layer.spectrum == spectrum]
    if layers:
        found = _distance_findings(layers)
        for column in _figures_to_tell(layers, comparison.columns):
            found.append(_figure_finding(layers, column))
        if not found:
            found = [Finding("The matched layers have no figure in common.")]
    else:
        text = "No layer could be matched, so the models are only set side by side."
        found = [Finding(text, by_depth(models, spectrum, ALPHA), _median_alphas(models, spectrum))]
    return [*_non_finite(models), *found][:MAX_FINDINGS]


def _non_finite(models: Sequence[Snapshot]) -> list[Finding]:
    """This comes first, since the other findings are only of the layers that are still finite."""
    unsound = {model.name: model.non_finite for model in models if model.non_finite}
    if not unsound:
        return []
    text = f"{some(unsound)} went non-finite, so only finite layers can be compared."
    detail = " ".join(f"{name}: {found.sentence}" for name, found in unsound.items())
    return [Finding(text, None, detail)]


def _median(measured: Iterable[Measured]) -> float:
    return float(median(each.value for each in measured))


def _by_model(measured: Iterable[Measured]) -> list[list[Measured]]:
    """The layers of each model. The model that is furthest from the base comes first."""
    groups = grouped(measured, lambda each: each.layer.model)
    return sorted(groups.values(), key=lambda own: -abs(_median(own)))


def _finding(sentences: Sequence[str], panel: Panel) -> Finding:
    headline, *details = sentences
    return Finding(headline, panel, " ".join(details))


def _distance_findings(layers: Sequence[LayerChange]) -> list[Finding]:
    models = _by_model(
        Measured(layer, layer.distance) for layer in layers if layer.distance is not None
    )
    if not models:
        return []
    sentences = []
    for measured in models[:MAX_MODELS_TOLD]:
        sentences += _describe_distances(measured)
    return [_finding(sentences, change_panel(models[0], "distance", "distance"))]


def _describe_distances(measured: Sequence[Measured]) -> list[str]:
    layer, largest = max(measured, key=lambda each: each.value)
    count = len(measured)
    if largest == 0:
        return [
            f"{layer.model} has the same {layer.spectrum} as {layer.versus} in all {count} "
            "matched layers."
        ]

    sentences = [
        f"Over {count} matched layers, the {layer.spectrum} of {layer.model} lies a median of "
        f"{_percent(_median(measured))} from that of {layer.versus}.",
        f"Furthest is {layer.matrix}, at {_percent(largest)}.",
    ]
    unchanged = sum(each.value == 0 for each in measured)
    if unchanged:
        sentences.append(f"{unchanged} layers have the very same spectrum.")
    return sentences


def _percent(share: float) -> str:
    """To two significant digits, and without an exponent for 100% or more."""
    rounded = float(f"{100 * share:.2g}")
    return f"{rounded:g}%"


def _figures_to_tell(layers: Sequence[LayerChange], columns: Sequence[Column]) -> list[Column]:
    """The exponents, and of the plugins' figures the one whose changes most agree in sign."""
    exponents = []
    agreement = {}
    for column in columns:
        changes = [layer.change(column.name) for layer in layers if layer.has(column.name)]
        if not any(changes):
            continue
        if column in (ALPHA, HILL):
            exponents.append(column)
        else:
            higher = sum(change > 0 for change in changes)
            lower = sum(change < 0 for change in changes)
            agreement[column] = abs(higher - lower)

    if not agreement:
        return exponents
    return [*exponents, max(agreement, key=lambda column: agreement[column])]


def _figure_finding(layers: Sequence[LayerChange], column: Column) -> Finding:
    figure = column.name
    models = _by_model(
        Measured(layer, layer.change(figure)) for layer in layers if layer.has(figure)
    )
    sentences = []
    for measured in models[:MAX_MODELS_TOLD]:
        sentences += _describe_changes(measured, column)
    panel = change_panel(models[0], f"change in {column.title}", f"{figure}_change")
    return _finding(sentences, panel)


def _describe_changes(measured: Sequence[Measured], column: Column) -> list[str]:
    layer, _ = max(measured, key=lambda each: abs(each.value))
    lower = sum(each.value < 0 for each in measured)
    higher = sum(each.value > 0 for each in measured)
    sentences = [
        f"The {column.title} of {layer.model} is lower than that of {layer.versus} in {lower} of "
        f"{len(measured)} layers and higher in {higher}, with a median change of "
        f"{_median(measured):+.2g}."
    ]

    typed = [each for each in measured if each.layer.type]
    by_type = grouped(typed, lambda each: each.layer.type)
    if len(by_type) > 1:
        kind = max(by_type, key=lambda kind: abs(_median(by_type[kind])))
        sentences.append(f"By type it changes most in {kind}: {_median(by_type[kind]):+.2g}.")

    before = cell(layer.versus_figures[column.name])
    after = cell(layer.figures[column.name])
    sentences.append(f"The largest change is in {layer.matrix}, from {before} to {after}.")
    return sentences


def _median_alphas(models: Sequence[Snapshot], spectrum: str) -> str:
    medians = []
    for model in models:
        alphas = [row.fit.alpha for row in model.fits.get(spectrum, {}).values() if row.fit.alpha]
        if alphas:
            medians.append(f"{cell(median(alphas))} in {model.name}")
    return f"The median alpha of {spectrum} is {some(medians)}." if medians else ""


def caveats(comparison: LayerComparison, spectra: Sequence[str]) -> list[str]:
    """What was not compared, and what besides their weights sets the models apart."""
    told = _unmatched_layers([each for each in comparison.unmatched if each.spectrum in spectra])

    one_sided = [each.spectrum for each in comparison.unmatched if each.spectrum not in spectra]
    if one_sided:
        told.append(f"Not compared, since only one side has it: {some(dict.fromkeys(one_sided))}.")

    first, *others = (_fit_settings(model) for model in comparison.models)
    if any(other != first for other in others):
        told.append("The models were fitted in different ways, so their alphas may differ by that.")

    for model in comparison.models:
        if model.run.status != "complete":
            told.append(f"{model.name} is {model.run.status}; this is its step {model.step:,}.")
    return told


def _unmatched_layers(unmatched: Sequence[Unmatched]) -> list[str]:
    told = []
    for (owner, other), own in grouped(unmatched, lambda each: (each.model, each.versus)).items():
        names = dict.fromkeys(each.matrix for each in own)
        told.append(f"Of {owner}, with no match in {other} ({len(names)}): {some(names, 3)}.")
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
