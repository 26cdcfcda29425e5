"""What each rank works out for itself before a recording starts. It writes nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from ..analysis.pipeline import Pipeline
from ..analysis.pool import CPU
from ..analysis.sampling import Sampling
from ..base.errors import InputError
from ..kernels.devices import analysis_gpus
from ..plugin.registry import Registry
from ..plugin.weights import GRADIENT
from ..sources.layouts import Layouts
from ..sources.modules import live_checkpoint
from ..spec.structure import unstructure
from ..store.folder import RunFolder
from ..store.manifest import Launch, Manifest, digest
from ..store.recipe import deciding
from .capture_plan import CapturePlan
from .recorder_defaults import Request
from .recording import Recording
from .team import Team
from .team_weights import TeamWeights
from .writer import RunWriter


@attrs.frozen(kw_only=True)
class Arguments:
    """Those of `Recorder`."""

    model: nn.Module
    out: Path
    request: Request
    optimizer: Any
    layouts: Mapping[str, str] | None
    split: bool
    overwrite: bool
    resume: bool
    start: int | None
    last_step: int | None
    room: float


class Preparation:
    """Making one checks the arguments against the model."""

    def __init__(self, team: Team, given: Arguments) -> None:
        if given.overwrite and given.resume:
            raise InputError("resume=True cannot go with overwrite=True.")
        registry, model, last = Registry.discover(), given.model, given.last_step
        reading = Layouts(registry, given.layouts, given.split)
        (found,) = reading.find([live_checkpoint(model, gather=False)])
        self.weights = TeamWeights(team, model, found.checkpoint, given.optimizer)
        master_error = self.weights.masters.kahan_error() if self.weights.masters else 1.0
        self.settings = given.request.completed(registry, found, model, master_error)
        spec = self.settings.spec
        self.pipeline = pipeline = Pipeline(spec.analysis, spec.seed)
        for label, tensor in pipeline.published.items():
            if tensor != GRADIENT:
                raise InputError(
                    f'{label} reads "{tensor}", which only a step of rg run publishes. '
                    "A recorder has the weights and their gradients."
                )
        sampling = attrs.evolve(Sampling.of(pipeline, None, None), last=last)
        self.plan = CapturePlan.of(spec.capture, pipeline, sampling, found.matrices)
        device = next((parameter.device for parameter in model.parameters()), CPU)
        # A rank whose weights are offloaded keeps to its own GPU as well.
        home = torch.device("cuda") if team.size > 1 and device.type != "cuda" else device
        self.gpus = analysis_gpus(spec.analysis.device, home)
        self.replica_digest = self.weights.replica_digest() if team.size > 1 else 0
        rows = [(matrix.name, matrix.shape) for matrix in found.matrices.values()]
        tables = [deciding(unstructure(spec.analysis)), unstructure(spec.capture)]
        self.digest = digest([rows, tables, spec.seed, given.start, last])  # equal on all ranks
        self.recording: Recording | None = None
        if team.leads:
            launch = attrs.evolve(Launch.now(spec, registry, device), ranks=team.size)
            manifest = Manifest.new("recording", spec, found.matrices.values(), launch, steps=last)
            if given.layouts or given.split:
                manifest.sources = [reading.source(found.checkpoint)]
            writer = RunWriter(RunFolder(given.out), spec, pipeline, home)
            self.recording = Recording(writer, self.plan, manifest, given.room)
