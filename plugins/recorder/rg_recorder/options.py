"""The arguments of a recorder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from rg_health.settings import Watch
from rg_inspect.probes import ProbeArgument
from rgcore.seams.specs import Trackers

from .optimizers import JobOptimizers


@attrs.frozen(kw_only=True)
class Options:
    """What the user has given to `Recorder`, which says what each one means."""

    model: nn.Module
    out: Path
    resume: bool
    overwrite: bool
    start: int | None
    last_step: int | None
    optimizers: JobOptimizers
    trackers: Trackers
    capture: str | Mapping[str, Any]
    max_capture_bytes: float  # for the captures, and again for final.safetensors
    seed: int
    probe: ProbeArgument
    layouts: Mapping[str, str] | None
    split: bool
    watch: Watch
    analysis: Mapping[str, Any]  # the keys of [analysis]
