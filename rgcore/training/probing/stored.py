"""A run's model at its sampled steps, from `capture.state`: for spectra that are added afterwards.

The model is built again from the run's spec, which runs the code that the spec names. An installed
plugin is the user's own choice. Code that is named by a path or a file is the choice of whoever
wrote the run folder, and so it runs only if the user trusts it.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...analysis.probed import ProbeError
from ...base.errors import InputError
from ...contracts.analysis import Sink
from ...contracts.probes import Probe
from ...contracts.training import Dataset, Model
from ...kernels.isolation import default_settings
from ...plugin.import_paths import Unimported
from ...plugin.registry import Registry
from ...spec.draft import Draft
from ...spec.sections import Spec
from ...spec.structure import walk
from ...store.folder import RunFolder
from ...store.recipe import RECIPE_TABLES
from ..experiment import Experiment, build_model
from ..resume import ResumeCheck, data_record
from .optimizers import OptimizerView
from .probe import ProbeSubject
from .state import holds_state, module_tensors, pack, unpack

CHECKED_EXAMPLES = 2  # of the probe; their loss is stored, to show that a rebuilt model is the same
SAME_LOSS = 1e-3  # relative or absolute, since another device rounds otherwise


def live_subject(experiment: Experiment) -> ProbeSubject:
    """The model that is being trained."""
    tensors = module_tensors(experiment.model.module)
    return ProbeSubject(
        model=experiment.model,
        tensors=tensors | experiment.parameters,
        matrices=experiment.plan.analysed,
        optimizer=OptimizerView.of([experiment.optimizer], tensors),
        seed=experiment.spec.seed,
        dataset=experiment.dataset,
    )


def state_to_capture(experiment: Experiment, step: int) -> dict[str, Tensor]:
    """Copies of all that `StoredModel` needs, apart from the matrices that are captured anyway."""
    subject = live_subject(experiment)
    state = {
        "model": module_tensors(experiment.model.module),
        "frozen": [name for name, each in experiment.parameters.items() if not each.requires_grad],
        "optimizer": subject.optimizer.state,
        "settings": subject.optimizer.settings,
        "loss": _checked_loss(subject, step),
    }
    captured = {id(experiment.parameters[name]): name for name in experiment.exactly_captured()}
    return pack(state, captured)


def _checked_loss(subject: ProbeSubject, step: int) -> float | None:
    try:
        with subject.probe(step) as probe, torch.no_grad():
            return sum(part.loss().item() for part in probe.parts(CHECKED_EXAMPLES))
    except ProbeError:
        return None


class StoredModel:
    """It builds the model and loads the data only when a first probe is asked for."""

    def __init__(self, folder: RunFolder, registry: Registry, *, is_trusted: bool) -> None:
        self._folder = folder
        self._registry = registry
        self._is_trusted = is_trusted

    def is_among(self, names: set[str]) -> bool:
        """Whether the captures of a step, which have these names, hold the state."""
        return holds_state(names)

    @contextlib.contextmanager
    def probe(self, step: int, sink: Sink, device: torch.device) -> Iterator[Probe]:
        """The model as it was at that step."""
        model, dataset = self._built
        manifest = self._folder.manifest()
        state = unpack(sink.contents()[step], functools.partial(sink.read, step))
        self._load(model, state)
        model.module.to(device)

        tied = dict(model.module.named_parameters(remove_duplicate=False))
        subject = ProbeSubject(
            model=model,
            tensors=module_tensors(model.module) | tied,
            matrices=manifest.matrices,
            optimizer=OptimizerView(state["optimizer"], state["settings"]),
            seed=manifest.spec["seed"],
            dataset=dataset,
        )
        self._check_loss(state["loss"], _checked_loss(subject, step), step)
        with subject.probe(step) as probe:
            yield probe

    @functools.cached_property
    def _built(self) -> tuple[Model, Dataset]:
        spec = self._spec()
        with default_settings():  # which also puts back the random generators
            dataset: Dataset = spec.data.build()
            ResumeCheck(self._folder).check_identity("data", data_record(spec, dataset))
            model, _ = build_model(spec, dataset.info)
        return model, dataset

    def _spec(self) -> Spec:
        stored = self._folder.manifest().spec
        table = {key: stored[key] for key in RECIPE_TABLES if key in stored}
        draft = Draft(table, str(self._folder.path))
        spec = draft.check(Spec, self._registry, imports=self._is_trusted)

        for component in (spec.data, spec.model, spec.optimizer, *spec.interventions):
            for _, value in walk(component):
                if isinstance(value, Unimported):
                    raise InputError(
                        f"Building the model of {self._folder.path} again would run the code "
                        f'"{value.use}", which the run names. If you trust it, pass --trust-code.'
                    )
        return spec

    def _load(self, model: Model, state: Mapping[str, Any]) -> None:
        tensors = module_tensors(model.module)
        shapes = {name: each.shape for name, each in model.module.named_parameters()}
        stored = state["model"]
        differing = [name for name in stored if name not in tensors]
        differing += [
            name for name in shapes if getattr(stored.get(name), "shape", None) != shapes[name]
        ]
        if differing:
            raise self._changed(f"{differing[0]} is not as it was")

        for name, values in stored.items():
            if values is not None:  # as a sparse buffer is
                tensors[name].data = values.to(tensors[name].device)
        for name, parameter in model.module.named_parameters():
            parameter.requires_grad_(name not in state["frozen"])

    def _check_loss(self, was: float | None, now: float | None, step: int) -> None:
        if was is None or now is None:  # the rows will say what is wrong with the probe
            return
        if not math.isclose(was, now, rel_tol=SAME_LOSS, abs_tol=SAME_LOSS):
            raise self._changed(f"its loss at step {step} was {was:.6g}, and is now {now:.6g}")

    def _changed(self, how: str) -> InputError:
        return InputError(
            f"The model that the spec builds is not the one that {self._folder.path} trained: "
            f"{how}. Its code may have changed. The earlier results stand."
        )
