"""What made a run: versions and hardware, for the manifest."""

import datetime
import hashlib
import json
import platform
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

import attrs

from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.structure import unstructure, walk

if TYPE_CHECKING:
    import torch

LIBRARIES = ("rgcore", "torch", "numpy", "scipy", "tensorstore", "powerlaw")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def new_manifest(
    kind: str, spec: object, matrices: Mapping[str, Any], registry: Registry, device: "torch.device"
) -> dict[str, Any]:
    from ..analysis.summary import WINDOW

    return {
        "kind": kind,
        "status": "running",
        "step": 0,
        "steps": None,
        "steps_per_epoch": None,
        **_launch_record(spec, registry, device),
        "seconds": {},
        "analysis": 1,
        "window": WINDOW,
        "matrices": [attrs.asdict(matrix) for matrix in matrices.values()],
        "charts": [],
        "spec": unstructure(spec),
    }


def _launch_record(spec: object, registry: Registry, device: "torch.device") -> dict[str, Any]:
    import torch

    used = {value.plugin for _, value in walk(spec) if isinstance(value, Component)}
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "device": str(device),
        "device_name": name,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | {x: _version(x) for x in LIBRARIES},
        "plugins": {
            plugin.name: {"provider": plugin.provider, "version": plugin.version}
            for plugin in registry.plugins
            if plugin.name in used
        },
    }


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
