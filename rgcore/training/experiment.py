"""A spec with its components built. It has loaded no data and written nothing."""

import fnmatch
import math
from typing import Any

import torch

from ..analysis.limits import analysed_matrices
from ..analysis.pipeline import Pipeline
from ..analysis.sampling import Cadence, Sampling
from ..base.errors import InputError
from ..base.memory import check_memory
from ..kernels.threads import core_count
from ..plugin.training import Dataset, Intervention, Model, Optimizer, Schedule
from ..plugin.weights import Factors, MatrixRef, Whole, dtype_name
from ..spec.sections import MAX_STEPS, Spec
from ..spec.structure import unstructure
from ..store.manifest import digest
from ..writing.capture_plan import CapturePlan
from .device import seed_everything
from .sizing import build_within_memory

SMALL_STEP = 2**27  # multiply-adds in a forward pass
COMPLEX = "it is complex, and rg analyses only real matrices"


class Experiment:
    """The built components. Unless it `runs_here`, the run will have another machine's memory."""

    def __init__(self, spec: Spec, device: torch.device, *, runs_here: bool = True) -> None:
        self.spec, self.device, train = spec, device, spec.train
        self._runs_here = runs_here
        self.dataset: Dataset = spec.data.build()
        self.steps_per_epoch = self.dataset.batches_per_epoch(train.batch_size) / train.accumulate
        self.epochs = Cadence(self.steps_per_epoch)
        self.horizon = train.horizon(self.steps_per_epoch)
        if not 1 <= self.horizon <= MAX_STEPS:
            raise InputError(f"train.epochs comes to {self.horizon:.3g} steps; rg runs 1 to 10^9.")
        self.steps = train.last_step(self.steps_per_epoch)
        self.schedule: Schedule = spec.schedule.build(self.horizon, self.steps_per_epoch)

        self.pipeline = Pipeline(spec.analysis, spec.seed)
        built = build_within_memory(spec.model.use, self._build, self._check_size)
        self.model, self.interventions = built
        self._check_weights_can_be_saved()
        self.model.module.to(device)
        self.optimizer: Optimizer = spec.optimizer.build(self.model)
        self.parameters = dict(self.model.module.named_parameters(remove_duplicate=False))
        self.matrices = self._describe(self.model)
        self.skipped = {name: COMPLEX for name in self.model.matrices if name not in self.matrices}
        self.groups = self._name_groups()
        sampling = Sampling.of(self.pipeline, self.steps, self.steps_per_epoch)
        self.plan = CapturePlan.of(
            spec.capture, self.pipeline, sampling, self.matrices, runs_here=runs_here
        )
        self._check_needs_of_interventions()

    def capture_bytes(self) -> int:
        return self.plan.estimate(self.steps, {n: p.numel() for n, p in self.parameters.items()})

    def spare_cores(self) -> int:
        """A small step gains little from the last core, and stalls whenever a writer takes it.

        The capture settings have no say in this: the thread count decides the last bits.
        """
        if self.device.type != "cpu":  # the CPU only makes batches; leave it to the analysis
            return core_count()
        info, examples = self.dataset.info, self.spec.train.batch_size
        rows = examples * (info.input_size if info.kind == "tokens" else 1)
        return int(rows * sum(p.numel() for p in self.model.module.parameters()) < SMALL_STEP)

    def routing(self) -> list[dict[str, Any]]:
        """Which group updates each parameter."""
        group_of = {
            id(p): {"group": name, "lr": peak, "min_lr": floor}
            | {"weight_decay": group.get("weight_decay")}
            for (name, peak, floor), group in zip(
                self.groups, self.optimizer.param_groups, strict=True
            )
            for p in group["params"]
        }
        return [
            {"parameter": name, "shape": "x".join(map(str, p.shape)), "role": self.model.role(name)}
            | group_of.get(id(p), {"group": "not trained"})
            for name, p in self.model.module.named_parameters()
        ]

    def model_identity(self) -> dict[str, Any]:
        shapes = {name: list(p.shape) for name, p in self.model.module.named_parameters()}
        return {
            "use": self.spec.model.use,
            "parameters": sum(math.prod(shape) for shape in shapes.values()),
            "identity": digest([unstructure(self.spec.model), shapes]),
        }

    def _build(self) -> tuple[Model, list[Intervention]]:
        seed_everything(self.spec.seed)  # on the CPU, so that every device has the same weights
        model = self.spec.model.build(self.dataset.info)
        if not model.matrices:
            model.infer_matrices(self.dataset.info)
        return model, [chosen.build(model) for chosen in self.spec.interventions]

    def _check_size(self, built: tuple[Model, list[Intervention]]) -> None:
        model = built[0]
        analysed_matrices(self.pipeline, self._describe(model), runs_here=self._runs_here)
        wanted = self.spec.train.device
        on_cpu = wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available())
        if self._runs_here and on_cpu:
            # A trained weight has a gradient, and at least one number of the optimizer's.
            parameters = list(model.module.parameters())
            check_memory(
                sum(p.nbytes * (3 if p.requires_grad else 1) for p in parameters),
                f"Training {sum(p.numel() for p in parameters):,} parameters on the CPU",
                "Make the model smaller, or give rg more memory.",
            )

    def _check_weights_can_be_saved(self) -> None:
        for name, parameter in self.model.module.named_parameters():
            if parameter.dtype == torch.complex128:
                raise InputError(
                    f"model: {name} is complex128, which a safetensors file cannot hold, so the "
                    "trained weights could not be saved. Make it complex64."
                )

    def _check_needs_of_interventions(self) -> None:
        analysed = {matrix.name for matrix in self.plan.analysed}
        metrics = {chosen.use.rpartition(":")[2] for chosen in self.spec.analysis.metrics}
        for chosen, intervention in zip(self.spec.interventions, self.interventions, strict=True):
            for matrix, spectrum in getattr(intervention, "needs_fits", ()):
                reads = f"The {chosen} reads {spectrum} of {matrix}"
                if matrix in self.skipped:
                    raise InputError(f"{reads}, but {self.skipped[matrix]}.")
                if spectrum not in self.pipeline.lags:
                    raise InputError(f'{reads}. Add "{spectrum}" to analysis.spectra.')
                if matrix not in analysed:
                    raise InputError(f'{reads}. Add "{matrix}" to analysis.matrices.')
            for metric in getattr(intervention, "needs_metrics", ()):
                if metric not in metrics:
                    raise InputError(
                        f'The {chosen} reads a metric\'s columns. Add "{metric}" to '
                        "analysis.metrics."
                    )

    def _describe(self, model: Model) -> dict[str, MatrixRef]:
        """The matrices that can be captured and analysed, which leaves out the complex ones."""
        parameters = dict(model.module.named_parameters(remove_duplicate=False))
        matrices = {}
        for name, info in model.matrices.items():
            parts = info.factors or (name,)
            for part in parts:
                if part not in parameters:
                    raise InputError(
                        f"{self.spec.model} lists {part}, which is not a parameter of it."
                    )
            if any(parameters[part].is_complex() for part in parts):
                continue
            first = parameters[parts[0]]
            shape = (len(first), len(parameters[parts[2]])) if info.factors else tuple(first.shape)
            view = Factors(*info.factors) if info.factors else Whole(name)
            dtype = dtype_name(first.dtype)
            matrices[name] = MatrixRef(name, shape, dtype, view, info.role, info.type, info.block)

        for glob in self.spec.analysis.matrices:
            asked_for = fnmatch.filter(model.matrices, glob)
            if asked_for and matrices.keys().isdisjoint(asked_for):
                raise InputError(f'analysis.matrices: "{glob}" is {asked_for[0]}, but {COMPLEX}.')
        return matrices

    def _name_groups(self) -> list[tuple[str, float, float]]:
        """(name, peak, floor) of each parameter group. Groups of one name have the same rates."""
        groups = self.optimizer.param_groups
        members = [id(p) for group in groups for p in group["params"]]
        if len(members) != len(set(members)):
            raise InputError(f"{self.spec.optimizer} would update a parameter twice.")
        ends = {self.schedule(update, 1.0, 0.0) for update in (0, self.horizon - 1)}
        if ends != {1.0} and any(group.get("lr") is None for group in groups):
            raise InputError(
                f"{self.spec.optimizer} has no lr for a schedule to set. Drop the schedule."
            )
        given = []
        for number, group in enumerate(groups):
            name = group.get("name", f"group{number}")
            given.append((name, float(group.get("lr") or 0), float(group.get("min_lr", 0))))
        return _with_distinct_names(given, getattr(self.spec.optimizer.config, "lr", None))


def _with_distinct_names(
    groups: list[tuple[str, float, float]], spec_rate: object
) -> list[tuple[str, float, float]]:
    """Each name is a column of metrics.csv, so groups that differ in their rates cannot share one.

    The group with the spec's own rate keeps the name, or else the first. Others add their number.
    """
    renamed = []
    for group in groups:
        name, peak, floor = group
        namesakes = [other for other in groups if other[0] == name]
        keeper = next((other for other in namesakes if other[1] == spec_rate), namesakes[0])
        if group != keeper:
            name = f"{name}-group{groups.index(group)}"
        renamed.append((name, peak, floor))
    return renamed
