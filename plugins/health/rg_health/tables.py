"""Readings as the rows of health.csv, and back.

A reading has a row for each layer, and last a row for the whole job. The column `kind` says which:
"matrix", "attention", "block" or "job". The column `matrix` has the name, for all four.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

import rgcore
from rgcore.seams.specs import Registry

from .contract import Alert, JobHealth, LayerHealth, Reading, Rule
from .triage import Triage, installed_rules

Row = dict[str, Any]

WHOLE_JOB = "(all)"
_LAYER_COLUMNS = [field.name for field in attrs.fields(LayerHealth) if field.name != "name"]
_JOB_COLUMNS = [field.name for field in attrs.fields(JobHealth)]
# The first row has all of these, which puts them first in the CSV file.
_MATRIX_COLUMNS = ("norm", "spectral_norm", "stable_rank", "grad_norm", "update_ratio", "dead_rows")


def rows_of(reading: Reading) -> list[Row]:
    """The rows of one reading. Most figures that were not measured are left out."""
    rows = []
    kinds = {"matrix": reading.matrices, "attention": reading.attention, "block": reading.blocks}
    for kind, layers in kinds.items():
        for layer in layers.values():
            row: Row = {"step": reading.step, "matrix": layer.name}
            if kind == "matrix":
                row |= dict.fromkeys(_MATRIX_COLUMNS)
            rows.append(row | {"kind": kind} | _cells(layer, _LAYER_COLUMNS))
    job: Row = {"step": reading.step, "matrix": WHOLE_JOB, "kind": "job"}
    rows.append(job | _cells(reading.job, _JOB_COLUMNS))
    return rows


def readings_in(rows: Iterable[Row]) -> Iterator[Reading]:
    """The readings that these rows of health.csv make up."""
    for step, rows_of_step in itertools.groupby(rows, key=lambda row: row["step"]):
        layers: dict[str, dict[str, LayerHealth]] = {"matrix": {}, "attention": {}, "block": {}}
        job = JobHealth()
        for row in rows_of_step:
            kind = row.get("kind", "matrix")
            if kind == "job":
                job = JobHealth(**_fields(row, _JOB_COLUMNS))
            else:
                name = row["matrix"]
                layers[kind][name] = LayerHealth(name=name, **_fields(row, _LAYER_COLUMNS))
        yield Reading(
            step=step,
            job=job,
            matrices=layers["matrix"],
            attention=layers["attention"],
            blocks=layers["block"],
        )


def replay(run: rgcore.Run, rules: Mapping[str, Rule] | None = None) -> list[Alert]:
    """The alerts that newly built rules, by default all installed, give on a stored run."""
    if rules is None:
        installed = installed_rules(Registry.discover())
        rules = {name: chosen.build() for name, chosen in installed.items()}
    triage = Triage(rules)
    alerts = []
    for reading in readings_in(run.rows("health")):
        alerts += triage.judge(reading)
    return alerts


def _cells(record: LayerHealth | JobHealth, columns: list[str]) -> Row:
    cells = {column: getattr(record, column) for column in columns}
    return {column: cell for column, cell in cells.items() if cell is not None}


def _fields(row: Row, columns: list[str]) -> Row:
    return {column: row[column] for column in columns if row.get(column) is not None}
