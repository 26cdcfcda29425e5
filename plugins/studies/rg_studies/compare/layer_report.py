"""A comparison of models, as findings, a page and tables for the terminal."""

from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from rg_reports.figures import Cells, Panel, Series, colour
from rg_reports.page import Finding, Section
from rgcore.base.console import Row, cell
from rgcore.plugin.analysis import Column
from rgcore.spec.draft import flatten
from rgcore.store.recipe import deciding

from .layers import Model, grouped, layer_tables, shared_columns
from .output import Output, printed_table, shortened
from .spectral import ALPHA, HILL, RunFigures
from .wording import Tables, cut_title, some

MAX_FINDINGS = 4
MAX_LAYERS_DRAWN = 24
MAX_LINES = 10  # as many as there are colours
OTHER = "other"  # the type of a matrix that is in no block
WEIGHTS = "weight-esd"


def report_models(models: Sequence[Model]) -> Output:
    tables, columns = layer_tables(models), shared_columns(models)
    spectra = list(dict.fromkeys(row["spectrum"] for row in tables["layers"])) or [*models[0].fits]
    spectrum = WEIGHTS if WEIGHTS in spectra else spectra[0]
    layers = [row for row in tables["layers"] if row["spectrum"] == spectrum]
    types = [row for row in tables["types"] if row["spectrum"] == spectrum]
    types = [row for row in types if row["figure"] in (ALPHA.name, HILL.name)]
    listed = [row for row in tables["unmatched"] if row["spectrum"] in spectra]
    base, *others = (model.name for model in models)
    findings = _non_finite(models) + _findings(models, layers, spectrum, columns)
    return Output(
        title=f"{some(others, 3)} against {base}",
        subtitle="Layer by layer. There is one model on each side, so no difference is tested.",
        findings=findings[:MAX_FINDINGS],
        caveats=_caveats(models, tables["unmatched"], spectra),
        tables=tables,
        sections=[shortened(each) for each in _sections(models, tables, spectrum, columns)],
        printed={
            "Models": [{k: x for k, x in row.items() if k != "folder"} for row in tables["models"]],
            **printed_table(f"{spectrum} by layer type", _type_table(types, columns)),
            **printed_table("Not matched", _unmatched_table(listed)),
        },
    )


def _non_finite(models: Sequence[Model]) -> list[Finding]:
    """This comes first, since the other findings are only of the layers that are still finite."""
    unsound = {model.name: model.non_finite for model in models if model.non_finite}
    if not unsound:
        return []
    text = f"{some(list(unsound))} went non-finite, so only finite layers can be compared."
    detail = " ".join(f"{name}: {found.sentence}" for name, found in unsound.items())
    return [Finding(text, None, detail)]


def _findings(
    models: Sequence[Model], layers: list[Row], spectrum: str, columns: Sequence[Column]
) -> list[Finding]:
    if not layers:
        text = "No layer could be matched, so the models are only set side by side."
        return [Finding(text, _by_depth(models, spectrum, ALPHA), _medians(models, spectrum))]
    by_model = grouped(layers, lambda row: row["model"])
    found = []
    if measured := {
        name: own
        for name, rows in by_model.items()
        if (own := [row for row in rows if row["distance"] is not None])
    }:
        # Of several models, the picture is of the one that is furthest from the first.
        order = sorted(measured.values(), key=lambda rows: -_median(rows, "distance"))
        told = [sentence for rows in order[:3] for sentence in _moved(rows)]
        panel = _by_type(order[0], "distance", "distance")
        found.append(Finding(told[0], panel, " ".join(told[1:])))
    figures = [c for c in columns if any(row.get(f"{c.name}_change") for row in layers)]
    # The exponents, and of the plugins' figures the one whose changes most agree in sign.
    others = [column for column in figures if column not in (ALPHA, HILL)]
    steadiest = sorted(others, key=lambda column: -_agreement(layers, column))[:1]
    for column in [column for column in figures if column in (ALPHA, HILL)] + steadiest:
        key = f"{column.name}_change"
        having = ([row for row in rows if row.get(key) is not None] for rows in by_model.values())
        order = sorted(filter(None, having), key=lambda rows: -abs(_median(rows, key)))
        told = [sentence for rows in order[:3] for sentence in _changed(rows, column)]
        panel = _by_type(order[0], key, f"change in {column.title}")
        found.append(Finding(told[0], panel, " ".join(told[1:])))
    return found or [Finding("The matched layers have no figure in common.")]


def _median(rows: Sequence[Row], key: str) -> float:
    return float(median(row[key] for row in rows))


def _agreement(layers: Sequence[Row], column: Column) -> int:
    changes = [row.get(f"{column.name}_change") or 0 for row in layers]
    return abs(sum((change > 0) - (change < 0) for change in changes))


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _moved(rows: Sequence[Row]) -> list[str]:
    most = max(rows, key=lambda row: row["distance"])
    model, base, spectrum = most["model"], most["versus"], most["spectrum"]
    if not most["distance"]:
        return [f"{model} has the same {spectrum} as {base} in all {len(rows)} matched layers."]
    same = sum(not row["distance"] for row in rows)
    return [
        f"Over {len(rows)} matched layers, the {spectrum} of {model} lies a median of "
        f"{_percent(_median(rows, 'distance'))} from that of {base}.",
        f"Furthest is {most['matrix']}, at {_percent(most['distance'])}.",
        *[f"{same} layers have the very same spectrum."] * bool(same),
    ]


def _changed(rows: Sequence[Row], column: Column) -> list[str]:
    key, model, base = f"{column.name}_change", rows[0]["model"], rows[0]["versus"]
    lower, higher = (sum(sign * row[key] > 0 for row in rows) for sign in (-1, 1))
    told = [
        f"The {column.title} of {model} is lower than that of {base} in {lower} of {len(rows)} "
        f"layers and higher in {higher}, with a median change of {_median(rows, key):+.2g}."
    ]
    by_type = grouped((row for row in rows if row["type"]), lambda row: row["type"])
    if len(by_type) > 1:
        kind = max(by_type, key=lambda kind: abs(_median(by_type[kind], key)))
        told.append(f"By type it changes most in {kind}: {_median(by_type[kind], key):+.2g}.")
    most = max(rows, key=lambda row: abs(row[key]))
    was, now = (cell(most[name]) for name in (f"versus_{column.name}", column.name))
    return [*told, f"The largest change is in {most['matrix']}, from {was} to {now}."]


def _medians(models: Sequence[Model], spectrum: str) -> str:
    told = []
    for model in models:
        alphas = [row.fit.alpha for row in model.fits.get(spectrum, {}).values() if row.fit.alpha]
        told += [f"{cell(median(alphas))} in {model.name}"] if alphas else []
    return f"The median alpha of {spectrum} is {some(told)}." if told else ""


def _caveats(models: Sequence[Model], unmatched: Sequence[Row], spectra: list[str]) -> list[str]:
    told = []
    shared = (row for row in unmatched if row["spectrum"] in spectra)
    for (owner, other), rows in grouped(shared, lambda row: (row["model"], row["versus"])).items():
        names = list(dict.fromkeys(row["matrix"] for row in rows))
        told.append(f"Of {owner}, with no match in {other} ({len(names)}): {some(names, 3)}.")
    told = told[:3] + ["unmatched.csv has the rest."] * (len(told) > 3)
    if lone := list(
        dict.fromkeys(r["spectrum"] for r in unmatched if r["spectrum"] not in spectra)
    ):
        told.append(f"Not compared, since only one side has it: {some(lone)}.")
    settings = [flatten(deciding(model.analysis.record.settings)) for model in models]
    keys = {key for each in settings for key in each if key.startswith(("fitter", "drop_largest"))}
    if any(each.get(key) != settings[0].get(key) for each in settings for key in keys):
        told.append("The models were fitted in different ways, so their alphas may differ by that.")
    for model in models:
        if (status := model.run.status(model.manifest)) != "complete":
            told.append(f"{model.name} is {status}; this is its step {model.step:,}.")
    return told


def _by_type(rows: Sequence[Row], key: str, title: str) -> Panel:
    """Against depth, for each layer type; for a model without blocks, layer by layer."""
    title = f"{rows[0]['model']}: {title}"
    placed = [row for row in rows if row["block"] is not None]
    placed.sort(key=lambda row: row["block"])
    blocks = sorted({row["block"] for row in placed})
    if len(blocks) < 2:
        title = cut_title(title, MAX_LAYERS_DRAWN, len(rows), "layers")
        rows = sorted(rows, key=lambda row: -abs(row[key]))[:MAX_LAYERS_DRAWN]
        points = Series("", [row[key] for row in rows], range(len(rows)), "intervals")
        return Panel(title, [points], key, level=0, rows=[row["matrix"] for row in rows])

    by_type = grouped(placed, lambda row: row["type"] or OTHER)
    kinds = sorted(by_type)
    if len(kinds) <= MAX_LINES:
        series = []
        for kind in kinds:
            own = by_type[kind]
            series.append(Series(kind, [row["block"] for row in own], [row[key] for row in own]))
        return Panel(title, series, "block", level=0)

    # More lines than colours could not be told apart, so each type gets a row of a map.
    values = np.full((len(kinds), len(blocks)), np.nan)
    for index, kind in enumerate(kinds):
        for block, own in grouped(by_type[kind], lambda row: row["block"]).items():
            values[index, blocks.index(block)] = _median(own, key)
    return Panel(title, [], "block", rows=kinds, cells=Cells(blocks, values))


def _by_depth(
    models: Sequence[Model], spectrum: str, column: Column, kind: str | None = None
) -> Panel | None:
    """A line to a model, matched or not: the median in each block, of one type or of all."""
    series = []
    for index, model in enumerate(models[:MAX_LINES]):
        fits = model.fits.get(spectrum, {})
        flat = (row.flat() | {"type": model.types.get(name)} for name, row in fits.items())
        rows = (r for r in flat if r.get("block") is not None and r.get(column.name) is not None)
        blocks = grouped((r for r in rows if kind in (None, r["type"])), lambda row: row["block"])
        if depths := sorted(blocks):
            medians = [_median(blocks[depth], column.name) for depth in depths]
            series.append(Series(model.name, depths, medians, colour=colour(index)))
    title = f"{spectrum}, {kind or 'all layers'}: {column.title}"
    return Panel(title, series, "block") if series else None


def _by_step(models: Sequence[Model], columns: list[Column]) -> Iterator[Panel]:
    """For series: each figure's mean over a model's matrices, and the metrics that they share."""
    series = [model for model in models[:MAX_LINES] if len(model.history) > 1]
    means = {model: RunFigures(model.history, columns).means for model in series}
    logs = {model: list(model.run.read_table("metrics")) for model in series}
    for key in dict.fromkeys(key for log in logs.values() for row in log for key in row):
        if "loss" in key:
            for model, log in logs.items():
                found = {r["step"]: r[key] for r in log if isinstance(r.get(key), int | float)}
                means[model]["metrics", None, key] = found
    titles = {column.name: column.title for column in columns}
    for place in dict.fromkeys(p for own in means.values() for p in own if p[1] is None):
        lines = [
            Series(model.name, [*own[place]], [*own[place].values()], colour=colour(index))
            for index, model in enumerate(models)
            if (own := means.get(model, {})).get(place)
        ]
        yield Panel(f"{place[0]} by step: {titles.get(place[2], place[2])}", lines)


def _sections(
    models: Sequence[Model], tables: Tables, spectrum: str, columns: list[Column]
) -> Iterator[Section]:
    kinds = dict.fromkeys(
        model.types.get(name)
        for model in models
        for name, row in model.fits.get(spectrum, {}).items()
        if row.columns.get("block") is not None
    )
    overall = [_by_depth(models, spectrum, column) for column in columns]
    by_type = [_by_depth(models, spectrum, ALPHA, kind) for kind in kinds]
    which = ""
    if len(models) > MAX_LINES:
        which = f" Only the first {MAX_LINES} of the {len(models)} models are drawn."
    yield Section(
        "By depth",
        "Every layer of each model, matched or not: the median in each block." + which,
        panels=list(filter(None, overall)),
    )
    yield Section("Alpha by depth, for each type", which, panels=list(filter(None, by_type)))
    yield Section(
        "By step",
        "Each figure is the mean over a model's matrices." + which,
        panels=list(_by_step(models, columns)),
    )
    yield Section("By type", "Medians over matched layers.", _type_table(tables["types"], columns))
    keys = ["spectrum", "matrix", "type", "block", "distance"]
    headings = {key: key for key in ["model"] * (len(models) > 2) + keys}
    for column in columns:
        headings[f"versus_{column.name}"] = f"{column.title} in {models[0].name}"
        headings[f"{column.name}_change"] = "change"
    yield Section(
        "Layers",
        "The distance is the summed change of a spectrum's sorted values, over their sum in "
        f"{models[0].name}. It needs equal shapes. layers.csv says how each layer was matched.",
        tables["layers"],
        headings,
    )
    yield Section("Not matched", rows=_unmatched_table(tables["unmatched"]))
    yield Section("Models", rows=tables["models"])


def _type_table(rows: Sequence[Row], columns: Sequence[Column]) -> list[Row]:
    titles = {column.name: column.title for column in columns}
    return [
        {"model": row["model"], "spectrum": row["spectrum"], "type": row["type"] or OTHER}
        | {"figure": titles[row["figure"]], "layers": row["layers"]}
        | {f"median in {row['versus']}": row["versus_median"], "median": row["median"]}
        | {"median change": row["median_change"], "lower": row["lower"], "higher": row["higher"]}
        for row in rows
    ]


def _unmatched_table(rows: Sequence[Row]) -> list[Row]:
    keys = ("model", "spectrum", "matrix", "shape", "reason")
    return [{key: row[key] for key in keys} for row in rows]
