"""What each rank works out for itself before a recording starts. It writes nothing."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from rg_inspect.layouts import Layouts
from rg_inspect.modules import live_checkpoint, saved_tensors
from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.pool import CPU
from rgcore.analysis.sampling import Sampling
from rgcore.base.errors import InputError
from rgcore.kernels.devices import analysis_gpus, gpu_of
from rgcore.plugin.registry import Registry
from rgcore.plugin.weights import GRADIENT
from rgcore.spec.structure import unstructure
from rgcore.store.folder import RunFolder
from rgcore.store.manifest import Launch, Manifest, digest
from rgcore.store.recipe import deciding
from rgcore.writing.capture_plan import CapturePlan
from rgcore.writing.writer import RunWriter

from .recorder_defaults import Request
from .recording import Recording
from .team import Team
from .team_weights import TeamWeights

_FILES = ("log/metrics.jsonl", "log/skipped.jsonl", "log/events.jsonl")  # of every recording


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
        device = device_of(model)
        analysis_gpus(spec.analysis.device, device)  # which refuses a device that is not there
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
            writer = RunWriter(RunFolder(given.out), spec, pipeline, registry, device, _FILES)
            self.recording = Recording(writer, self.plan, manifest, self.settings, given.room)


def device_of(model: nn.Module) -> torch.device:
    """A GPU, if any of its parameters is on one."""
    return gpu_of(model) or next((each.device for each in model.parameters()), CPU)


class AddedParameters:
    """Finds the matrices that a model has gained, as with a new head or an adapter."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tensors = saved_tensors(model)
        self._names = set(tensors)
        # Pruning and parametrisations give a known parameter a new name.
        self._known = weakref.WeakValueDictionary({id(each): each for each in tensors.values()})

    def names(self) -> list[str]:
        return [
            name
            for name, tensor in saved_tensors(self._model).items()
            if isinstance(tensor, nn.Parameter) and tensor.ndim >= 2
            if name not in self._names and id(tensor) not in self._known
        ]
