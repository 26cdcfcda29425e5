"""A comparison of models, as a page and as tables for the terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rg_reports.api import ALPHA, HILL, MAX_LINES, TAIL_EXCESS, Section
from rgcore import Column
from rgcore.base.console import Row

from ..figures import WEIGHTS
from ..output import Output, printed_table, shortened
from ..phrases import some
from .changes import OTHER, LayerComparison, TypeChange, Unmatched
from .findings import caveats, findings
from .panels import by_depth, by_step

TAILS_BY_TYPE = "Tail excess by layer type"


def report_models(comparison: LayerComparison) -> Output:
    """All that `rg compare` writes and prints of recordings and inspections."""
    base, *others = comparison.models
    spectra = list(dict.fromkeys(layer.spectrum for layer in comparison.layers)) or list(base.fits)
    spectrum = WEIGHTS if WEIGHTS in spectra else spectra[0]  # which the findings are about

    tables = comparison.tables()
    sections = [*_plot_sections(comparison, spectrum), *_table_sections(comparison, tables)]
    return Output(
        title=f"{some([model.name for model in others], 3)} against {base.name}",
        subtitle="Layer by layer, with one model on each side",
        findings=findings(comparison, spectrum),
        caveats=caveats(comparison, spectra),
        tables=tables,
        sections=[shortened(section) for section in sections],
        printed=_printed(comparison, spectrum, spectra),
        short_table=TAILS_BY_TYPE,
    )


def _plot_sections(comparison: LayerComparison, spectrum: str) -> Iterator[Section]:
    models = comparison.models
    cut = ""
    if len(models) > MAX_LINES:
        cut = f" Only the first {MAX_LINES} of the {len(models)} models are drawn."

    overall = [by_depth(models, spectrum, column) for column in comparison.columns]
    yield Section(
        "By depth",
        "Every layer of each model, matched or not: the median in each block." + cut,
        panels=[panel for panel in overall if panel],
    )

    layer_types = []
    for model in models:
        for name, row in model.fits.get(spectrum, {}).items():
            if row.columns.get("block") is not None:
                layer_types.append(model.types.get(name))
    by_type = []
    for kind in dict.fromkeys(layer_types):
        # Only weights have a tail excess, and only from release 0.4.0 on.
        fair = by_depth(models, spectrum, TAIL_EXCESS, kind)
        by_type.append(fair or by_depth(models, spectrum, ALPHA, kind))
    yield Section("By depth, for each type", cut, panels=[panel for panel in by_type if panel])

    yield Section(
        "By step",
        "Each figure is the mean over a model's matrices." + cut,
        panels=list(by_step(models, comparison.columns)),
    )


def _table_sections(comparison: LayerComparison, tables: dict[str, list[Row]]) -> Iterator[Section]:
    base = comparison.models[0].name
    by_type = _type_table(comparison.types, comparison.columns)
    yield Section("By type", "Medians over matched layers.", by_type)

    keys = ["spectrum", "matrix", "type", "block", "distance"]
    if len(comparison.models) > 2:
        keys.insert(0, "model")
    headings = {key: key for key in keys}
    for column in comparison.columns:
        headings[f"versus_{column.name}"] = f"{column.title} in {base}"
        headings[f"{column.name}_change"] = "change"
    yield Section(
        "Layers",
        "The distance is the summed change of a spectrum's sorted values, over their sum in "
        f"{base}. It needs equal shapes. layers.csv says how each layer was matched.",
        tables["layers"],
        headings,
    )

    yield Section("Not matched", rows=_unmatched_table(comparison.unmatched))
    yield Section("Models", rows=tables["models"])


def _printed(
    comparison: LayerComparison, spectrum: str, spectra: Sequence[str]
) -> dict[str, list[Row]]:
    """The terminal's tables, by title."""
    models = [model.row() for model in comparison.models]
    for row in models:
        del row["folder"]
    exponents = [
        each
        for each in comparison.types
        if each.spectrum == spectrum and each.figure in (ALPHA.name, HILL.name)
    ]
    tails = [each for each in comparison.types if each.figure == TAIL_EXCESS.name]
    tail_rows = _type_table(tails, comparison.columns)
    for row in tail_rows:
        del row["spectrum"], row["figure"]
    unmatched = [each for each in comparison.unmatched if each.spectrum in spectra]
    return {
        "Models": models,
        TAILS_BY_TYPE: tail_rows,
        **printed_table(f"{spectrum} by layer type", _type_table(exponents, comparison.columns)),
        **printed_table("Not matched", _unmatched_table(unmatched)),
    }


def _type_table(changes: Iterable[TypeChange], columns: Sequence[Column]) -> list[Row]:
    titles = {column.name: column.title for column in columns}
    return [
        {
            "model": change.model,
            "spectrum": change.spectrum,
            "type": change.type or OTHER,
            "figure": titles[change.figure],
            "layers": change.layers,
            f"median in {change.versus}": change.versus_median,
            "median": change.median,
            "median change": change.median_change,
            "lower": change.lower,
            "higher": change.higher,
        }
        for change in changes
    ]


def _unmatched_table(unmatched: Iterable[Unmatched]) -> list[Row]:
    return [
        {
            "model": each.model,
            "spectrum": each.spectrum,
            "matrix": each.matrix,
            "shape": each.shape,
            "reason": each.reason,
        }
        for each in unmatched
    ]
