"""What a spec would do, for `rg check`."""

from typing import Any

import torch

from ..base.memory import in_binary_units
from ..kernels.devices import parse_device
from ..spec.sections import Spec
from ..writing.capture_plan import LARGE_CAPTURE
from .experiment import Experiment


def preview(spec: Spec, *, on_cluster: bool = False) -> dict[str, Any]:
    """Built on the CPU, so a spec for a GPU can be checked on a login node.

    For a cluster's job, only the weights need to fit in this machine's memory.
    """
    parse_device(spec.train.device)
    experiment = Experiment(spec, torch.device("cpu"), runs_here=not on_cluster)
    size = experiment.capture_bytes()
    advice = ", which needs --allow-large-capture" if size > LARGE_CAPTURE else ""
    return {
        "parameters": experiment.model_identity()["parameters"],
        "steps": experiment.steps,
        "horizon": experiment.horizon,
        "steps_per_epoch": experiment.steps_per_epoch,
        "sampled_steps": sum(1 for _ in experiment.plan.sampling.steps(experiment.steps)),
        "captures": experiment.plan.count(experiment.steps),
        "capture_bytes": size,
        "storage": in_binary_units(size) + advice,
        "routing": experiment.routing(),
    }
