"""The learning rate of each parameter group, at each step."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import attrs

from ..base.errors import InputError
from ..contracts.training import Optimizer, Schedule
from ..plugin.options import Component


@attrs.frozen
class GroupRates:
    """A parameter group's name, and the two rates that its schedule moves between."""

    name: str
    peak: float
    floor: float


class LearningRates:
    """Sets each group's "lr" from the schedule. This is the one place that writes a rate.

    Some optimizers adapt group["lr"] themselves. Their changes are kept as a factor on the
    scheduled rate, since the schedule would otherwise undo them at the next step.
    """

    def __init__(
        self, optimizer: Optimizer, groups: list[GroupRates], schedule: Schedule, horizon: int
    ) -> None:
        self._optimizer = optimizer
        self._groups = groups
        self._schedule = schedule
        self._horizon = horizon
        self.factors = [1.0] * len(groups)
        self._has_stepped = False  # whether the optimizer has used the rates that it was last given

    def at(self, step: int) -> list[float]:
        """Each group's rate in a step, counted from 1. Past the horizon, the last rate holds."""
        update = min(step, self._horizon) - 1
        return [
            factor * self._schedule(update, group.peak, group.floor)
            for factor, group in zip(self.factors, self._groups, strict=True)
        ]

    def apply(self, step: int) -> None:
        """Give the optimizer the rates of a step."""
        for group, rate in zip(self._optimizer.param_groups, self.at(step), strict=True):
            if group.get("lr") is not None:
                group["lr"] = rate
        self._has_stepped = False

    def override(self, group: dict[str, Any], rate: float) -> None:
        """Replace a group's rate for the step under way. The next `apply` undoes it."""
        if self._has_stepped:
            raise InputError("The optimizer has already stepped. Call set_rate in before_step.")
        if not (math.isfinite(rate) and rate >= 0):
            raise InputError(f"A rate must be a finite number of at least 0, not {rate}.")
        group["lr"] = rate

    @contextlib.contextmanager
    def tracking_changes(self) -> Iterator[None]:
        """Carry any change of a rate in this block over to all later steps."""
        before = self._current()
        self._has_stepped = True
        yield
        for index, (old, new) in enumerate(zip(before, self._current(), strict=True)):
            if old and new != old:
                self.factors[index] *= new / old

    def _current(self) -> list[float]:
        return [_rate_of(group) for group in self._optimizer.param_groups]


def describe_groups(
    chosen: Component, optimizer: Optimizer, schedule: Schedule, horizon: int
) -> list[GroupRates]:
    """Check a new optimizer's parameter groups, and read their names and rates."""
    param_groups = optimizer.param_groups
    members: list[int] = []
    for group in param_groups:
        members.extend(id(parameter) for parameter in group["params"])
    if len(members) != len(set(members)):
        raise InputError(f"{chosen} would update a parameter twice.")

    is_constant = schedule(0, 1.0, 0.0) == 1.0 and schedule(horizon - 1, 1.0, 0.0) == 1.0
    if not is_constant and any(group.get("lr") is None for group in param_groups):
        raise InputError(f"{chosen} has no lr for a schedule to set. Drop the schedule.")

    groups = []
    for number, group in enumerate(param_groups):
        name = group.get("name", f"group{number}")
        floor = float(group.get("min_lr", 0))
        groups.append(GroupRates(name, _rate_of(group), floor))

    spec_rate = getattr(chosen.config, "lr", None)
    return [_with_distinct_name(group, groups, spec_rate) for group in groups]


def _with_distinct_name(
    group: GroupRates, groups: list[GroupRates], spec_rate: object
) -> GroupRates:
    """Each name is a column of metrics.csv, so groups that differ in their rates cannot share one.

    The group with the spec's own rate keeps the name, or else the first. Others add their number.
    """
    namesakes = [other for other in groups if other.name == group.name]
    with_spec_rate = [other for other in namesakes if other.peak == spec_rate]
    keeper = (with_spec_rate or namesakes)[0]
    if group == keeper:
        return group
    return attrs.evolve(group, name=f"{group.name}-group{groups.index(group)}")


def _rate_of(group: dict[str, Any]) -> float:
    """A group's "lr", or 0 for an optimizer that has none."""
    return float(group.get("lr") or 0)
