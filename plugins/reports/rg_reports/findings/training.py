"""Findings about the course of training."""

from collections.abc import Sequence

from rgcore.base.console import Row

from ..figures import Panel
from ..page import Finding
from ..training_panels import is_finite

# In order of preference.
_LOSSES = {"val_loss": "validation loss", "train_loss": "training loss", "loss": "the loss"}


def about_loss(metrics: Sequence[Row], panel: Panel | None) -> Finding | None:
    """Where the loss ended: the validation loss, if there is one."""
    for column in _LOSSES:
        rows = [row for row in metrics if is_finite(row.get(column))]
        if rows:
            return Finding(_final_loss(rows[-1], column), panel, _earlier_losses(rows, column))
    return None


def about_non_finite(step: int, panel: Panel | None) -> Finding:
    """That the run has been NaN or infinite since this step."""
    return Finding(
        f"From step {step:,} on, the weights or a loss are NaN or infinite.",
        panel,
        "The plots and tables below show what was still finite.",
    )


def _final_loss(row: Row, column: str) -> str:
    text = f"At step {row['step']:,}, {_LOSSES[column]} is {row[column]:.4g}"
    accuracy = row.get(column.replace("loss", "accuracy"))
    if isinstance(accuracy, int | float) and 0 < accuracy <= 1:
        text += f" and accuracy {accuracy:.2%}"
    return f"{text}."


def _earlier_losses(rows: Sequence[Row], column: str) -> str:
    first = rows[0]
    last = rows[-1]
    best = min(rows, key=lambda row: row[column])

    sentences = []
    if first is not last:
        sentences.append(f"It was {first[column]:.4g} at step {first['step']:,}.")
    if best is not first and best[column] < last[column]:
        sentences.append(f"Its lowest was {best[column]:.4g}, at step {best['step']:,}.")
    return " ".join(sentences)
