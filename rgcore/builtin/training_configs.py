"""Optimizers and schedules."""

import math
from typing import TYPE_CHECKING

import attrs

from ..base.errors import InputError
from ..plugin.options import check_floor, option
from ..plugin.training import Model, Optimizer, Schedule

if TYPE_CHECKING:
    from ..optim import Rule


@attrs.frozen(kw_only=True)
class Sgd:
    """Stochastic gradient descent with momentum."""

    lr: float = option(0.05, "Peak learning rate.", gt=0)
    min_lr: float = option(0.0, "Floor of the schedule.", ge=0)
    momentum: float = option(0.9, "0 turns it off.", ge=0, lt=1)
    nesterov: bool = option(True, "Look ahead along the momentum.")
    weight_decay: float = option(1e-4, "Added to the gradient, of matrices only.", ge=0)

    def __attrs_post_init__(self) -> None:
        check_floor(self)

    def build(self, model: Model) -> Optimizer:
        from ..optim import SgdRule

        return _one_rule("sgd", self, model, SgdRule(self.momentum, self.nesterov))


@attrs.frozen(kw_only=True)
class AdamW:
    """Adam with decoupled weight decay."""

    lr: float = option(1e-3, "Peak learning rate.", gt=0)
    min_lr: float = option(0.0, "Floor of the schedule.", ge=0)
    betas: tuple[float, float] = option((0.9, 0.999), "Decay of the two moments.", ge=0, lt=1)
    eps: float = option(1e-8, "Added to the denominator.", gt=0)
    weight_decay: float = option(0.01, "Decoupled, of matrices only.", ge=0)

    def __attrs_post_init__(self) -> None:
        check_floor(self)

    def build(self, model: Model) -> Optimizer:
        from ..optim import AdamWRule

        return _one_rule("adamw", self, model, AdamWRule(self.betas, self.eps))


def _one_rule(name: str, config: Sgd | AdamW, model: Model, rule: "Rule") -> Optimizer:
    from ..optim import RuleOptimizer, groups

    rates = {"lr": config.lr, "min_lr": config.min_lr, "weight_decay": config.weight_decay}
    return RuleOptimizer(groups(name, model.parameters().values(), rule, **rates))


@attrs.frozen(kw_only=True)
class WarmupCosine:
    """A linear rise to the peak, then a cosine down to the floor at the horizon."""

    warmup_steps: int | None = option(
        None, "Length of the rise; none by default.", one_of="w", ge=0
    )
    warmup_epochs: float | None = option(None, "The same in epochs.", one_of="w", ge=0)
    warmup_fraction: float | None = option(
        None, "The same as a share of the horizon.", one_of="w", ge=0, le=1
    )

    def build(self, steps: int, steps_per_epoch: float) -> Schedule:
        warmup = round(
            self.warmup_steps
            or (self.warmup_epochs or 0) * steps_per_epoch
            or (self.warmup_fraction or 0) * steps
        )
        if warmup > steps:
            raise InputError(
                f"schedule: the warm-up takes {warmup:,} steps and the horizon is {steps:,}, so "
                "the peak would never be reached. Shorten it; or keep the horizon, and stop early "
                "with train.max_steps."
            )

        def rate(update: int, peak: float, floor: float) -> float:
            if update < warmup:
                return peak * (update + 1) / warmup
            progress = (update - warmup) / max(1, steps - warmup - 1)
            return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2

        return rate


@attrs.frozen(kw_only=True)
class Constant:
    """The peak rate throughout."""

    def build(self, steps: int, steps_per_epoch: float) -> Schedule:
        return lambda update, peak, floor: peak
