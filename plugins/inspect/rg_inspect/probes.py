"""A user's `probe=`, which lets the spectra that need the model run a live module."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from rgcore import InputError, MatrixRef, Model, choose
from rgcore.seams.specs import AnalysisSpec, Registry
from rgcore.seams.writer import LossFunction, OptimizerView, Pipeline, ProbeSubject, model_spectra

from .modules import tensor_finders
from .shards import is_dtensor

ProbeArgument = LossFunction | Sequence[LossFunction] | None
DEFAULT_SPECTRUM = {"use": "hessian", "scope": "model"}


def loss_functions(probe: Any) -> list[LossFunction]:
    """The argument as a list of functions, whose mean is the loss."""
    if probe is None:
        return []
    functions = list(probe) if isinstance(probe, list | tuple) else [probe]
    if not functions or not all(map(callable, functions)):
        raise InputError(
            "probe must be a function of no arguments that returns the loss on a fixed batch, "
            "or a list of such functions."
        )
    return functions


def with_default_spectrum(
    spec: AnalysisSpec, probe: ProbeArgument, given: Mapping[str, Any], registry: Registry
) -> AnalysisSpec:
    """A user who gives a probe, and names no spectra, gets the whole model's Hessian too."""
    if probe is None or "spectra" in given:
        return spec
    spectra = (*spec.analysis.spectra, choose("spectrum", dict(DEFAULT_SPECTRUM), registry))
    return attrs.evolve(spec, analysis=attrs.evolve(spec.analysis, spectra=spectra))


def check_can_probe(pipeline: Pipeline, weights: Any, functions: Sequence[LossFunction]) -> None:
    """Refuse a spectrum that needs the model, unless these weights are one that rg can run."""
    for chosen, _ in model_spectra(pipeline):
        if not isinstance(weights, nn.Module):
            raise InputError(
                f"{chosen.label} needs a model and its data, and these are only weights. In "
                "Python, give rgcore.inspect one module and probe=. For a run that has "
                "capture.state, use rg analyze."
            )
        if not functions:
            raise InputError(
                f"{chosen.label} needs probe=, a function that returns the loss on a fixed batch."
            )
        if _is_spread_over_ranks(weights):
            raise InputError(
                f"{chosen.label} needs second derivatives, which a sharded model does not give. "
                "Load a checkpoint into a whole model, and give that to rgcore.inspect."
            )


def probe_subject(
    module: nn.Module,
    functions: Sequence[LossFunction],
    matrices: Sequence[MatrixRef],
    seed: int,
    optimizers: Iterable[Any] = (),
) -> ProbeSubject:
    """The module as it is now."""
    tensors = {name: find() for name, find in tensor_finders(module).items()}
    return ProbeSubject(
        model=Model(module, {}),
        tensors=tensors,
        matrices=matrices,
        optimizer=OptimizerView.of(optimizers, tensors),
        seed=seed,
        functions=functions,
    )


def _is_spread_over_ranks(module: nn.Module) -> bool:
    """By FSDP, tensor parallelism or ZeRO 3. FSDP may show whole parameters between its passes."""
    for layer in module.modules():
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if kinds & {"FSDPModule", "FullyShardedDataParallel"}:
            return True
    return any(is_dtensor(each) or hasattr(each, "ds_shape") for each in module.parameters())
