"""The sizes that a coordinate check follows, from the first readings of one run's health.

Each is the size of one coordinate of a layer's output, or of its change in a step, when the
coordinates of the input have size 1. None of them depends on the width in a model that is scaled
rightly (Yang, Simon and Bernstein, arXiv 2310.17813).
"""

import fnmatch
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rgcore import MatrixRef, Run
from rgcore.base.console import Row

INITIAL = "initial scale"
UPDATE = "update"
ACTIVATION = "activation"
LAST_STEP = 10  # later, runs of different widths have learnt different things

# Early updates of these have a few dominant directions, so their two norms scale alike.
_LOW_RANK = ("adamw", "sgd", "torch.optim.AdamW", "torch.optim.Adam", "torch.optim.SGD")
_ORTHOGONAL = ("muon", "muon-plus")


class Size(NamedTuple):
    """One figure of one layer, at one reading."""

    type: str
    quantity: str
    value: float


def optimizer_name(run: Run) -> str:
    """Without the "plugin:" that it may begin with."""
    return str(run.spec["optimizer"]["use"]).rpartition(":")[2]


def has_known_updates(run: Run) -> bool:
    """Whether the spectral norm of its updates can be told from its health."""
    return optimizer_name(run) in _LOW_RANK + _ORTHOGONAL


def early_sizes(run: Run) -> Iterator[Size]:
    """Every size that the run's first readings give. Some may be zero, or not finite."""
    matrices = {matrix.name: matrix for matrix in run.matrices}
    optimizer = run.spec["optimizer"] | {"use": optimizer_name(run)}

    for row in run.rows("health"):
        if row["step"] > LAST_STEP:
            continue
        if row.get("output_rms") is not None:
            yield Size(row.get("type") or row["matrix"], ACTIVATION, row["output_rms"])

        matrix = matrices.get(row["matrix"])
        if matrix is None or row.get("norm") is None:
            continue
        layer_type = matrix.type or matrix.name
        if row["step"] == 0:
            yield Size(layer_type, INITIAL, _initial_size(matrix, row["norm"]))
        elif row.get("update_ratio") is not None:
            yield Size(layer_type, UPDATE, _update_size(matrix, row, optimizer))


def _sides(matrix: MatrixRef) -> tuple[int, int]:
    return matrix.shape[0], math.prod(matrix.shape[1:])


def _initial_size(matrix: MatrixRef, norm: float) -> float:
    rows, columns = _sides(matrix)
    entry = norm / math.sqrt(rows * columns)
    if matrix.role == "embedding":  # an output is a single entry
        return entry
    if matrix.role == "head":  # the features come to align with it, so its terms add up
        return entry * columns
    return entry * math.sqrt(columns)  # independent terms mostly cancel


def _update_size(matrix: MatrixRef, row: Row, optimizer: Mapping[str, Any]) -> float:
    rows, columns = _sides(matrix)
    rule = _rule_of(matrix, optimizer)
    if rule in _ORTHOGONAL:
        # The Frobenius norm of such an update counts its rank, which the batch can limit. Its
        # spectral norm is set by the rate.
        norm = (row.get("lr") or 0.0) * _muon_norm(rows, columns, rule, optimizer.get("match_rms"))
    else:
        norm = row["update_ratio"] * row["norm"]

    if matrix.role == "embedding":
        return float(norm / math.sqrt(columns))
    return float(norm / math.sqrt(rows / columns))


def _rule_of(matrix: MatrixRef, optimizer: Mapping[str, Any]) -> str:
    """The rule that updates a matrix. Muon leaves some to AdamW."""
    name: str = optimizer["use"]
    if name not in _ORTHOGONAL:
        return name
    for rule in (*_ORTHOGONAL, "adamw"):
        globs = optimizer.get("to_" + rule.replace("-", "_"), ())
        if any(fnmatch.fnmatchcase(matrix.name, glob) for glob in globs):
            return rule
    return name if matrix.role == "hidden" else "adamw"


def _muon_norm(rows: int, columns: int, rule: str, match_rms: float | None) -> float:
    """About the spectral norm of Muon's update at a rate of 1."""
    tallness = math.sqrt(max(1.0, rows / columns))
    if match_rms is not None:
        return match_rms * math.sqrt(max(rows, columns))
    if rule == "muon-plus":  # scaling the rows to unit length brings that factor in again
        return tallness**2
    return tallness
