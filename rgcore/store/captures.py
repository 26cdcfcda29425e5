"""The sink that holds a stored run's captures."""

import contextlib
from typing import Any

from ..base.errors import DamagedError, InputError
from ..contracts.analysis import Sink
from ..plugin.registry import installed_default
from ..spec.structure import choose
from .folder import RunFolder

_HOST_KEYS = ("every", "matrices", "dtype", "state")  # of [capture]; the others are the sink's


def open_sink(folder: RunFolder, table: dict[str, Any]) -> Sink | None:
    """The sink that a stored [capture] table names, if it names one."""
    if table["use"] == "none":
        return None
    options = {key: value for key, value in table.items() if key not in _HOST_KEYS}
    sink: Sink = choose("sink", options).build(folder.captures)
    return sink


def forget_captures(folder: RunFolder, new_name: str, new_sink: Sink | None) -> None:
    """Remove the stored run's captures, to make way for a new run with this sink.

    Only a sink knows which files are its own. If the old one is not installed, they all stay.
    """
    stored = _stored_table(folder)
    with contextlib.suppress(InputError):
        old_sink = new_sink if stored["use"] == new_name else open_sink(folder, stored)
        if old_sink and folder.captures.exists():
            old_sink.forget_after(-1)


def check_no_other_captures(folder: RunFolder, new_name: str, new_sink: Sink | None) -> None:
    """Refuse to mix a new run's captures with any that replacing the old run would leave."""
    if not new_sink:
        return
    if folder.exists() and _stored_table(folder)["use"] == new_name:
        return  # they are the old run's, and go with it
    if _holds_anything(new_sink):
        raise InputError(
            f"{folder.captures} holds captures that are not this run's. Move them away."
        )


def _holds_anything(sink: Sink) -> bool:
    try:
        return bool(sink.contents())
    except DamagedError:
        return True


def _stored_table(folder: RunFolder) -> dict[str, Any]:
    """The stored run's [capture]. If its manifest is damaged, the default is the best guess."""
    try:
        return dict(folder.manifest().spec["capture"])
    except DamagedError:
        return {"use": installed_default("capture.use")}
