"""Optimizers and schedules."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import attrs

from rgcore import InputError, Model, Optimizer, Schedule, check_floor, option

if TYPE_CHECKING:
    from rgcore.optim import Rule

# The share of the way from the floor to the peak, by how much of the decay is done.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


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
        from rgcore.optim import SgdRule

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
        from rgcore.optim import AdamWRule, check_real

        check_real("AdamW", model, model.parameters().values())
        return _one_rule("adamw", self, model, AdamWRule(self.betas, self.eps))


def _one_rule(name: str, config: Sgd | AdamW, model: Model, rule: "Rule") -> Optimizer:
    """An optimizer that applies one rule to all of the model's parameters."""
    from rgcore.optim import RuleOptimizer, groups

    rates = {"lr": config.lr, "min_lr": config.min_lr, "weight_decay": config.weight_decay}
    return RuleOptimizer(groups(name, model.parameters().values(), rule, **rates))


@attrs.frozen(kw_only=True)
class _Warmup:
    """A schedule that starts with a linear rise to the peak."""

    warmup_steps: int | None = option(
        None, "Length of the rise; none by default.", one_of="warmup", ge=0
    )
    warmup_epochs: float | None = option(None, "The same in epochs.", one_of="warmup", ge=0)
    warmup_fraction: float | None = option(
        None, "The same as a share of the horizon.", one_of="warmup", ge=0, le=1
    )

    def _warmup(self, steps: int, steps_per_epoch: float) -> int:
        """The length of the rise in steps, whichever option gave it."""
        if self.warmup_steps:
            warmup = self.warmup_steps
        elif self.warmup_epochs:
            warmup = round(self.warmup_epochs * steps_per_epoch)
        else:
            warmup = round((self.warmup_fraction or 0) * steps)
        if warmup > steps:
            raise InputError(
                f"schedule: the warm-up takes {warmup:,} steps and the horizon is {steps:,}, so "
                "the peak would never be reached. Shorten it; or keep the horizon, and stop early "
                "with train.max_steps."
            )
        return warmup


def _rise_hold_fall(warmup: int, decay_start: int, steps: int, shape: str) -> Schedule:
    """A linear rise to the peak, the peak until `decay_start`, and then a fall of that shape."""

    def rate(update: int, peak: float, floor: float) -> float:
        if update < warmup:
            return peak * (update + 1) / warmup
        if update < decay_start:
            return peak
        progress = (update - decay_start) / max(1, steps - decay_start - 1)
        return floor + (peak - floor) * _SHAPES[shape](progress)

    return rate


@attrs.frozen(kw_only=True)
class WarmupCosine(_Warmup):
    """A linear rise to the peak, then a cosine down to the floor at the horizon."""

    def build(self, steps: int, steps_per_epoch: float) -> Schedule:
        warmup = self._warmup(steps, steps_per_epoch)
        return _rise_hold_fall(warmup, warmup, steps, "cosine")


@attrs.frozen(kw_only=True)
class WarmupLinear(_Warmup):
    """A linear rise to the peak, then a straight line down to the floor at the horizon."""

    def build(self, steps: int, steps_per_epoch: float) -> Schedule:
        warmup = self._warmup(steps, steps_per_epoch)
        return _rise_hold_fall(warmup, warmup, steps, "linear")


@attrs.frozen(kw_only=True)
class WarmupStableDecay(_Warmup):
    """A linear rise to the peak, which holds until a last fall to the floor at the horizon."""

    decay_steps: int | None = option(
        None, "Length of the fall; a fifth of the horizon by default.", one_of="decay", ge=0
    )
    decay_epochs: float | None = option(None, "The same in epochs.", one_of="decay", ge=0)
    decay_fraction: float | None = option(
        None, "The same as a share of the horizon.", one_of="decay", ge=0, le=1
    )
    shape: Literal["linear", "cosine", "sqrt"] = option(
        "linear", 'Of the fall; "sqrt" is 1 - sqrt(progress).'
    )

    def build(self, steps: int, steps_per_epoch: float) -> Schedule:
        warmup = self._warmup(steps, steps_per_epoch)
        decay = self._decay(steps, steps_per_epoch)
        if warmup + decay > steps + 1:  # two shares that add up to 1 may both round up
            raise InputError(
                f"schedule: the warm-up takes {warmup:,} steps and the decay {decay:,}, and the "
                f"horizon is only {steps:,}. Shorten one of them."
            )
        return _rise_hold_fall(warmup, max(warmup, steps - decay), steps, self.shape)

    def _decay(self, steps: int, steps_per_epoch: float) -> int:
        """The length of the fall in steps, whichever option gave it."""
        if self.decay_steps is not None:
            return self.decay_steps
        if self.decay_epochs is not None:
            return round(self.decay_epochs * steps_per_epoch)
        fraction = 0.2 if self.decay_fraction is None else self.decay_fraction
        return round(fraction * steps)


class Constant:
    """The peak rate throughout."""

    def __init__(self, steps: int, steps_per_epoch: float) -> None:
        """Every schedule is told the horizon. This one has no use for it."""

    def __call__(self, update: int, peak: float, floor: float) -> float:
        return peak
