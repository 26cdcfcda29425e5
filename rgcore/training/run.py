"""`rg run` from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..plugin.registry import Registry
from ..spec.arms import one_spec
from ..spec.draft import Draft
from ..spec.sections import Spec
from ..store.run import Run, open_run
from .start import start


def run(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    changes: Mapping[str, Any] | None = None,
    *,
    arm: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    allow_large_capture: bool = False,
    allow_changed_code: bool = False,
    plugins: Mapping[str, object] | None = None,
) -> Run:
    """Train from a spec file or its tables. `changes` are dotted keys, as for --set.

    `plugins` adds objects with hooks, by name, that are not installed.
    """
    registry = Registry.discover()
    for name, plugin in (plugins or {}).items():
        registry.add(name, lambda plugin=plugin: plugin)  # type: ignore[misc]
    draft = Draft(dict(spec), "spec") if isinstance(spec, Mapping) else Draft.read(Path(spec))
    checked: Spec = one_spec(draft, dict(changes or {}), arm, registry)
    choices = {"resume": resume, "overwrite": overwrite, "allow_large": allow_large_capture}
    start(checked, out, registry, allow_changed_code=allow_changed_code, **choices)
    return open_run(out)
