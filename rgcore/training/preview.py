"""What a spec would do, for `rg check`."""

from typing import Any

import torch

from ..base.memory import in_binary_units
from ..kernels.devices import parse_device
from ..spec.sections import Spec
from ..writing.capture_plan import LARGE_CAPTURE
from .experiment import Experiment


def preview(spec: Spec, *, on_cluster: bool = False) -> dict[str, Any]:
    """The size of the run, and how its parameters would be updated.

    It is built on the CPU, so a spec for a GPU can be checked on a login node. For a cluster's
    job, only the weights need to fit in this machine's memory.
    """
    parse_device(spec.train.device)
    experiment = Experiment(spec, torch.device("cpu"), runs_here=not on_cluster)
    size = experiment.capture_bytes()
    storage = in_binary_units(size)
    if size > LARGE_CAPTURE:
        storage += ", which needs --allow-large-capture"

    return {
        "parameters": experiment.model_identity()["parameters"],
        "steps": experiment.steps,
        "horizon": experiment.horizon,
        "steps_per_epoch": experiment.steps_per_epoch,
        "sampled_steps": sum(1 for _ in experiment.plan.sampling.steps(experiment.steps)),
        "captures": experiment.plan.count(experiment.steps),
        "capture_bytes": size,
        "storage": storage,
        "routing": _routing(experiment),
    }


def _routing(experiment: Experiment) -> list[dict[str, Any]]:
    """A row for each parameter, which says what group updates it."""
    columns_by_id = {}
    for rates, group in zip(experiment.groups, experiment.optimizer.param_groups, strict=True):
        for parameter in group["params"]:
            columns_by_id[id(parameter)] = {
                "group": rates.name,
                "lr": rates.peak,
                "min_lr": rates.floor,
                "weight_decay": group.get("weight_decay"),
            }

    # An intervention sets its rates step by step, so "lr" is the rate before its change.
    for chosen, intervention in experiment.chosen_interventions():
        for name in getattr(intervention, "needs_rates", ()):
            columns_by_id[id(experiment.parameters[name])]["lr_set_by"] = chosen.label

    rows = []
    for name, parameter in experiment.model.module.named_parameters():
        shape = "x".join(map(str, parameter.shape))
        row = {"parameter": name, "shape": shape, "role": experiment.model.role(name)}
        rows.append(row | columns_by_id.get(id(parameter), {"group": "not trained"}))
    return rows
