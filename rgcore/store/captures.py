"""The sink that holds a stored run's captures."""

import contextlib
from typing import Any

from ..base.errors import DamagedError, InputError
from ..plugin.analysis import Sink
from ..plugin.registry import installed_default
from ..spec.structure import choose
from .folder import RunFolder

_HOST_KEYS = ("every", "matrices", "dtype")


def open_sink(run: RunFolder, table: dict[str, Any]) -> Sink | None:
    """From a stored [capture] table."""
    if table["use"] == "none":
        return None
    options = {key: value for key, value in table.items() if key not in _HOST_KEYS}
    sink: Sink = choose("sink", options).build(run.captures)
    return sink


def forget_captures(run: RunFolder, use: str, sink: Sink | None) -> None:
    """Make way for a new run, whose sink is `sink`, named `use`.

    Only a sink knows which files are its own. If the old one is not installed, they all stay.
    """
    stored = _stored_table(run)
    with contextlib.suppress(InputError):
        old = sink if stored["use"] == use else open_sink(run, stored)
        if old and run.captures.exists():
            old.forget_after(-1)


def check_no_other_captures(run: RunFolder, use: str, sink: Sink | None) -> None:
    """Refuse to mix a new run's captures with any that replacing the old run would leave."""
    if sink and not (run.exists() and _stored_table(run)["use"] == use):
        with contextlib.suppress(DamagedError):
            if not sink.contents():
                return
        raise InputError(f"{run.captures} holds captures that are not this run's. Move them away.")


def _stored_table(run: RunFolder) -> dict[str, Any]:
    try:
        return dict(run.manifest().spec["capture"])
    except DamagedError:
        return {"use": installed_default("capture.use")}
