"""What rg asks of a way to store weights."""

import attrs


@attrs.frozen
class Skipped:
    """A tensor that gives no matrix, and why."""

    name: str
    reason: str


class Layout:
    """Tells which matrices some stored tensors stand for."""
