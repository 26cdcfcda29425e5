"""A spec with its components built. It has loaded no data and written nothing."""

import fnmatch
import functools
import math
from typing import Any

import torch
from torch import nn

from ..analysis.limits import analysed_matrices
from ..analysis.pipeline import Pipeline
from ..analysis.sampling import Cadence, Sampling
from ..base.errors import InputError
from ..base.memory import check_memory
from ..contracts.training import (
    DataInfo,
    Dataset,
    Intervention,
    MatrixInfo,
    Model,
    Optimizer,
    Schedule,
)
from ..contracts.weights import Factors, MatrixRef, View, Whole, dtype_name
from ..kernels.threads import core_count
from ..plugin.options import Component
from ..spec.sections import MAX_STEPS, Spec
from ..spec.structure import unstructure
from ..store.manifest import digest
from ..writing.capture_plan import FILE_OVERHEAD, CapturePlan, tensor_names
from .device import seed_everything
from .own_groups import give_own_group, group_of
from .rate_trial import rate_problem
from .rates import describe_groups
from .rebuilding import model_with_matrices, rebuilt_model
from .sizing import build_within_memory

SMALL_STEP = 2**27  # multiply-adds in a forward pass
COMPLEX = "it is complex, and rg analyses only real matrices"


class Experiment:
    """The built components. Unless it `runs_here`, the run will have another machine's memory."""

    def __init__(self, spec: Spec, device: torch.device, *, runs_here: bool = True) -> None:
        self.spec = spec
        self.device = device
        self._runs_here = runs_here
        train = spec.train

        # The data decides how long the run is.
        self.dataset: Dataset = spec.data.build()
        self.steps_per_epoch = self.dataset.batches_per_epoch(train.batch_size) / train.accumulate
        self.epochs = Cadence(self.steps_per_epoch)
        self.horizon = train.horizon(self.steps_per_epoch)
        if not 1 <= self.horizon <= MAX_STEPS:
            raise InputError(f"train.epochs comes to {self.horizon:.3g} steps; rg runs 1 to 10^9.")
        self.steps = train.last_step(self.steps_per_epoch)
        self.schedule: Schedule = spec.schedule.build(self.horizon, self.steps_per_epoch)

        # Interventions may alter the model, so the optimizer comes after them.
        self.pipeline = Pipeline(spec.analysis, spec.seed)
        built = build_within_memory(spec.model.use, self._build_model, self._check_size)
        self.model, self.interventions = built
        self._check_weights_can_be_saved()
        self.model.module.to(device)
        self.optimizer: Optimizer = spec.optimizer.build(self.model)
        self.parameters = dict(self.model.module.named_parameters(remove_duplicate=False))
        self.matrices = self._real_matrices(self.model)
        self.skipped = {name: COMPLEX for name in self.model.matrices if name not in self.matrices}
        self.own_rates = self._separate_groups()
        for intervention in self.interventions:
            if hasattr(intervention, "see_optimizer"):
                intervention.see_optimizer(self.optimizer)
        self._check_rates_are_obeyed()
        self.groups = describe_groups(spec.optimizer, self.optimizer, self.schedule, self.horizon)

        # What is captured and analysed, and when.
        sampling = Sampling.of(self.pipeline, self.steps, self.steps_per_epoch)
        self.plan = CapturePlan.of(
            spec.capture, self.pipeline, sampling, self.matrices, runs_here=runs_here
        )
        for chosen, intervention in self.chosen_interventions():
            self._check_needs(chosen, intervention)

    def chosen_interventions(self) -> list[tuple[Component, Intervention]]:
        """Each intervention, after the entry of the spec that it was built from."""
        return list(zip(self.spec.interventions, self.interventions, strict=True))

    def capture_bytes(self) -> int:
        """An estimate of what the whole run's captures will take on disk."""
        sizes = {name: parameter.numel() for name, parameter in self.parameters.items()}
        return self.plan.estimate(self.steps, sizes) + self._state_bytes()

    def exactly_captured(self) -> list[str]:
        """The parameters that are captured as matrices, or their factors, with all their bits."""
        names = tensor_names(self.plan.captured)
        return [name for name in names if self.parameters[name].dtype == self.plan.dtype]

    def _state_bytes(self) -> int:
        """What `capture.state` adds. The optimizer is taken to have two buffers, as Adam has."""
        if not self.spec.capture.state:
            return 0
        module = self.model.module
        captured = set(self.exactly_captured())
        parameters = module.named_parameters()
        tensors: list[torch.Tensor] = [each for name, each in parameters if name not in captured]
        tensors += module.buffers()
        for parameter in self.model.parameters().values():
            tensors += [parameter, parameter]
        step_bytes = sum(each.numel() * max(each.itemsize, 4) + FILE_OVERHEAD for each in tensors)
        return step_bytes * len({0, self.steps, *self.plan.sampling.cadence.steps(self.steps)})

    def spare_cores(self) -> int:
        """How many cores training leaves to the analysis and the writer.

        A small step gains little from the last core, and stalls whenever a writer takes it. The
        capture settings have no say in this, since the thread count decides the last bits.
        """
        if self.device.type != "cpu":  # the CPU only makes batches
            return core_count()
        rows = self.spec.train.batch_size
        if self.dataset.info.kind == "tokens":
            rows *= self.dataset.info.input_size
        weights = sum(parameter.numel() for parameter in self.model.module.parameters())
        return 1 if rows * weights < SMALL_STEP else 0

    def model_identity(self) -> dict[str, Any]:
        """The model as the manifest describes it."""
        shapes = {name: list(p.shape) for name, p in self.model.module.named_parameters()}
        return {
            "use": self.spec.model.use,
            "parameters": sum(math.prod(shape) for shape in shapes.values()),
            "identity": digest([unstructure(self.spec.model), shapes]),
        }

    def _build_model(self) -> tuple[Model, list[Intervention]]:
        return build_model(self.spec, self.dataset.info)

    def _check_size(self, built: tuple[Model, list[Intervention]]) -> None:
        """Refuse a model that is too large to analyse or to train. It may have only shapes."""
        model, _ = built
        analysed_matrices(self.pipeline, self._real_matrices(model), runs_here=self._runs_here)

        wanted = self.spec.train.device
        on_cpu = wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available())
        if not (self._runs_here and on_cpu):
            return
        parameters = list(model.module.parameters())
        weight_bytes = sum(p.nbytes for p in parameters)
        # A trained weight also has a gradient, and at least one number of the optimizer's.
        training_bytes = sum(2 * p.nbytes for p in parameters if p.requires_grad)
        check_memory(
            weight_bytes + training_bytes,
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

    def _separate_groups(self) -> set[str]:
        """Give a group to each parameter whose rate an intervention sets. Returns their names."""
        names = set()
        for chosen, intervention in self.chosen_interventions():
            # Sorted, since a checkpoint knows a group by its place, and a set has no fixed order.
            for name in sorted(getattr(intervention, "needs_rates", ())):
                sets = f"The {chosen} sets the rate of {name}"
                if name not in self.parameters:
                    raise InputError(f"{sets}, but the model has no such parameter.")
                group = group_of(self.optimizer, self.parameters[name])
                if group is None or group.get("lr") is None:
                    raise InputError(f"{sets}, but the {self.spec.optimizer} has no rate for it.")
                give_own_group(self.optimizer, self.parameters[name])
                names.add(name)
        return names

    def _check_rates_are_obeyed(self) -> None:
        """Refuse an optimizer that would ignore a rate that an intervention sets."""
        for chosen, intervention in self.chosen_interventions():
            names = sorted(getattr(intervention, "needs_rates", ()))
            if not names:
                continue
            problem = rate_problem(self.spec.optimizer, self.model, names)
            if problem:
                raise InputError(
                    f"The {chosen} sets the rate of {names[0]}, but the {self.spec.optimizer} "
                    f"{problem}. Choose another optimizer."
                )

    def _check_needs(self, chosen: Component, intervention: Intervention) -> None:
        """Refuse a spec whose analysis lacks a fit or a metric that the intervention reads."""
        analysed = {matrix.name for matrix in self.plan.analysed}
        for matrix, spectrum in getattr(intervention, "needs_fits", ()):
            reads = f"The {chosen} reads {spectrum} of {matrix}"
            if matrix in self.skipped:
                raise InputError(f"{reads}, but {self.skipped[matrix]}.")
            if spectrum not in self.pipeline.lags:
                raise InputError(f'{reads}. Add "{spectrum}" to analysis.spectra.')
            if matrix not in analysed:
                raise InputError(f'{reads}. Add "{matrix}" to analysis.matrices.')

        # Without the "plugin:" that a name may begin with.
        metrics = {metric.use.rpartition(":")[2] for metric in self.spec.analysis.metrics}
        for metric in getattr(intervention, "needs_metrics", ()):
            if metric not in metrics:
                raise InputError(
                    f'The {chosen} reads a metric\'s columns. Add "{metric}" to analysis.metrics.'
                )

    def _real_matrices(self, model: Model) -> dict[str, MatrixRef]:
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
            if not any(parameters[part].is_complex() for part in parts):
                matrices[name] = _matrix_ref(name, info, parameters)

        for glob in self.spec.analysis.matrices:
            asked_for = fnmatch.filter(model.matrices, glob)
            if asked_for and matrices.keys().isdisjoint(asked_for):
                raise InputError(f'analysis.matrices: "{glob}" is {asked_for[0]}, but {COMPLEX}.')
        return matrices


def build_model(spec: Spec, data: DataInfo) -> tuple[Model, list[Intervention]]:
    """The model at step 0. It is on the CPU, so that every device starts from the same weights."""
    seed_everything(spec.seed)
    model = model_with_matrices(spec.model.config, data)
    model.rebuild = functools.partial(rebuilt_model, spec.model.config, data, spec.seed)
    interventions = [chosen.build(model) for chosen in spec.interventions]
    return model, interventions


def _matrix_ref(name: str, info: MatrixInfo, parameters: dict[str, nn.Parameter]) -> MatrixRef:
    """How the analysis finds a model's matrix among its parameters."""
    view: View
    if info.factors:
        left = parameters[info.factors[0]]  # [rows, rank]
        right = parameters[info.factors[2]]  # [columns, rank]
        shape: tuple[int, ...] = (len(left), len(right))
        dtype = left.dtype
        view = Factors(*info.factors)
    else:
        shape = tuple(parameters[name].shape)
        dtype = parameters[name].dtype
        view = Whole(name)
    return MatrixRef(name, shape, dtype_name(dtype), view, info.role, info.type, info.block)
