"""Finds out whether an optimizer obeys the rate of each parameter group.

Nothing in torch says so. Prodigy reads the first group's rate for all groups, Rprop reads a rate
only in its first step, and L-BFGS cannot have a second group. So a twin of the optimizer takes a
few steps on small stand-ins for the parameters, once as it is and once with some rates halved.
The rule is that halving a parameter's rate must change that parameter, and at first no other.
"""

import copy
import warnings
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from ..base.console import note
from ..base.errors import describe, is_out_of_memory
from ..contracts.training import Model
from ..kernels.isolation import own_generators
from ..plugin.options import Component
from .device import seed_everything
from .own_groups import give_own_group, group_of
from .stepping import has_modes, step_optimizer

STEPS = 6  # some optimizers only gather statistics in their first steps
# The longest side of a stand-in. The larger is for options that need room, such as a rank.
SIDES = (8, 256)
Trajectory = list[dict[str, Tensor]]  # the weights after each step


def rate_problem(optimizer: Component, model: Model, names: Collection[str]) -> str | None:
    """Why these parameters cannot each have a rate of their own, in words; None if they can."""
    for side in SIDES:
        trial = _Trial(optimizer, model, side)
        try:
            trial.run(separate=(), halved=())
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failure = describe(error)
        else:
            return _problem_in(trial, _first_names(model, names))

    note(f"rg could not check that the {optimizer} obeys a rate for each parameter ({failure}).")
    return None


def _first_names(model: Model, names: Collection[str]) -> list[str]:
    """A tied parameter has several names, and the trial knows it by its first."""
    chosen = {id(model.module.get_parameter(name)) for name in names}
    return [name for name, parameter in model.module.named_parameters() if id(parameter) in chosen]


class _Trial:
    """Steps towards random targets, from the same start each time."""

    def __init__(self, optimizer: Component, model: Model, side: int) -> None:
        self._optimizer = optimizer
        self._model = model
        self._side = side

    def run(self, separate: Sequence[str], halved: Sequence[str]) -> Trajectory:
        """`separate` get a group each. The rates of `halved` are halved from the second step on."""
        with own_generators(starts_cuda=False), warnings.catch_warnings(action="ignore"):
            seed_everything(0)
            return self._descend(self._small_model(), separate, halved)

    def _small_model(self) -> Model:
        replacements: dict[int, nn.Parameter] = {}
        for parameter in self._model.module.parameters():
            shape = [min(length, self._side) for length in parameter.shape]
            values = (0.01 * torch.randn(shape)).to(parameter)
            values.view(-1)[::3] = 0  # where even the smallest update is not lost to rounding
            stand_in = nn.Parameter(values, parameter.requires_grad)
            vars(stand_in).update(vars(parameter))
            replacements[id(parameter)] = stand_in

        small = copy.copy(self._model)
        small.module = copy.deepcopy(self._model.module, memo=replacements)
        return small

    def _descend(self, model: Model, separate: Sequence[str], halved: Sequence[str]) -> Trajectory:
        optimizer = self._optimizer.build(model)
        by_name = dict(model.module.named_parameters())
        for name in separate:
            give_own_group(optimizer, by_name[name])
        if has_modes(optimizer):
            optimizer.train()

        trained = list(model.parameters().values())
        targets = [torch.zeros_like(each) for each in trained]

        def closure() -> Tensor:
            losses = []
            for parameter, target in zip(trained, targets, strict=True):
                gradient = parameter.detach() - target
                parameter.grad = gradient
                losses.append(gradient.abs().square().sum() / 2)
            return torch.stack(losses).sum()

        trajectory = []
        needs_closure = False
        for step in range(STEPS):
            for target in targets:  # they move on, or SGD at a rate of 1 would arrive at once
                target += torch.randn(target.shape).to(target)
            closure()
            with torch.no_grad():
                needs_closure = step_optimizer(optimizer, closure, needs_closure)
            trajectory.append({name: each.detach().clone() for name, each in by_name.items()})
            if step == 0:
                for name in halved:
                    group = group_of(optimizer, by_name[name])
                    assert group is not None
                    group["lr"] = group["lr"] / 2
        return trajectory


def _problem_in(trial: _Trial, names: list[str]) -> str | None:
    try:
        plain = trial.run(names, halved=())
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return "fails if a parameter has a group of its own"

    moving = _differing(plain[0], plain[-1])
    # In two halves, or one rate for all groups would pass whenever every rate is set.
    for halved in (names[::2], names[1::2]):
        if not halved:
            continue
        slowed = trial.run(names, halved)
        changes = [_differing(*weights) for weights in zip(plain, slowed, strict=True)]
        first_changed = next((changed for changed in changes if changed), set())
        ignored = moving.intersection(halved).difference(*changes)
        if ignored or first_changed.difference(halved):
            return "does not follow a separate rate for each parameter group"
    return None


def _differing(one: dict[str, Tensor], other: dict[str, Tensor]) -> set[str]:
    names = set()
    for name, weights in one.items():
        if not torch.allclose(weights, other[name], rtol=0, atol=0, equal_nan=True):
            names.add(name)
    return names
