"""Checks a recorder's arguments against its model, before anything is written."""

from collections.abc import Callable

import attrs
from torch import nn

from rg_inspect.found import FoundMatrices
from rg_inspect.layouts import Layouts
from rg_inspect.modules import live_checkpoint
from rg_inspect.probes import check_can_probe, loss_functions
from rgcore import Checkpoint
from rgcore.base.errors import InputError
from rgcore.seams.specs import Registry
from rgcore.seams.writer import GRADIENT, Observer

from .defaults import Settings, choose_settings
from .layer_inputs import INPUTS, LayerInputs
from .optimizers import JobOptimizers
from .options import Options
from .weights import STATE, ModelWeights, device_of


@attrs.frozen(kw_only=True)
class Plan:
    """What will be recorded, and the objects that read it from the model."""

    registry: Registry
    layouts: Layouts
    found: FoundMatrices
    settings: Settings
    weights: ModelWeights
    inputs: LayerInputs
    observer: Observer


def plan_recording(
    options: Options,
    make_weights: Callable[[nn.Module, Checkpoint, JobOptimizers], ModelWeights] = ModelWeights,
) -> Plan:
    """Find the model's matrices, and fill in the defaults. Bad arguments raise InputError."""
    if options.overwrite and options.resume:
        raise InputError("resume=True cannot go with overwrite=True.")
    model = options.model

    registry = Registry.discover()
    layouts = Layouts(registry, options.layouts, options.split)
    (found,) = layouts.find([live_checkpoint(model, gather=False)])
    weights = make_weights(model, found.checkpoint, options.optimizers)
    settings = choose_settings(options, registry, found, weights.master_error)

    observer = Observer.for_spec(
        settings.spec, found.matrices, weights.tensors, options.last_step, device_of(model)
    )
    check_can_probe(observer.pipeline, model, loss_functions(options.probe))
    if settings.spec.capture.state:
        raise InputError(
            "capture.state is for rg run, since rg cannot build a job's model again. For a "
            "spectrum that needs the model, give the recorder probe=."
        )
    for label, tensor in observer.pipeline.published.items():
        if not (tensor == GRADIENT or STATE.fullmatch(tensor) or INPUTS.fullmatch(tensor)):
            raise InputError(
                f'{label} reads "{tensor}", which only a step of rg run publishes. '
                "A recorder has the weights, their gradients, the optimizer's state and the "
                "layers' inputs."
            )

    return Plan(
        registry=registry,
        layouts=layouts,
        found=found,
        settings=settings,
        weights=weights,
        inputs=LayerInputs(model, observer.plan.analysed, observer.plan.published),
        observer=observer,
    )
