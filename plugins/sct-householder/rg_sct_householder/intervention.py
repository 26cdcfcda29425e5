"""Retracts the factors, logs how they are doing, and holds the latch."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rgcore import Chart, Intervention, RgError, Step
from rgcore.factors import error_and_spread, orthogonality_error, retract_in_place, stacks

from . import Sct
from .layer import SpectralLinear

TABLE = "retraction"


class KeepOrthonormal(Intervention):
    """The latch judges the factors as the next forward pass will see them.

    It looks at every check and, until it fires, after every step that has no retraction.
    """

    def __init__(self, config: Sct, layers: dict[str, SpectralLinear]) -> None:
        self._config, self._layers = config, layers
        self._retraction = config.retraction.build()
        self._latched_at: int | None = None
        self._largest_error = 0.0
        self.charts = [
            Chart(f"{title}; dotted: the latch", TABLE, (column,), "factor", True, config.latch)
            for column, title in (("error_before", "error before"), ("error_after", "error after"))
        ] + [
            Chart("singular value spread", TABLE, ("spread",), "factor"),
            Chart("norm of a factor's update", TABLE, ("update_norm",), "factor", True),
            Chart("seconds of retraction for each factor", TABLE, ("seconds",), "factor"),
        ]

    def after_step(self, step: Step) -> None:
        config = self._config
        factors: dict[str, Tensor] = {
            f"{path}.{side}": factor
            for path, layer in self._layers.items()
            for side, factor in (("U", layer.U), ("V", layer.V))
            if factor.requires_grad
        }
        retracting = config.every != "never" and step.number % config.every == 0
        if step.number == 1 or step.number % config.check_every == 0:
            self._judge(step, self._check(step, factors, retracting))
        elif retracting:
            retract_in_place(factors, self._retraction)
        elif self._latched_at is None:
            self._judge(step, _each(orthogonality_error, factors))

    def _check(self, step: Step, factors: dict[str, Tensor], retracting: bool) -> dict[str, float]:
        both = _each(error_and_spread, factors)
        before, spreads = ({name: both[name][i] for name in factors} for i in (0, 1))
        norms = {name: float(step.update(name).norm()) for name in factors}
        after, seconds = before, dict.fromkeys(factors, 0.0)
        if retracting and factors:
            start = time.perf_counter()
            retract_in_place(factors, self._retraction)
            torch.get_device_module(next(iter(factors.values())).device).synchronize()
            each = (time.perf_counter() - start) / sum(f.numel() for f in factors.values())
            seconds = {name: each * factor.numel() for name, factor in factors.items()}
            after = _each(orthogonality_error, factors)
        for name in factors:
            if not before[name] < float("inf") or not spreads[name] < float("inf"):
                raise RgError(f"The factor {name} is not finite, or has lost rank.")
            step.log(
                TABLE,
                factor=name,
                retracted=retracting,
                error_before=before[name],
                error_after=after[name],
                spread=spreads[name],
                update_norm=norms[name],
                seconds=seconds[name],
            )
        self._largest_error = max([self._largest_error, *before.values()])
        return after

    def _judge(self, step: Step, errors: dict[str, float]) -> None:
        worst, limit = max(errors, key=errors.__getitem__, default=""), self._config.latch
        if self._latched_at is None and worst and errors[worst] > limit:
            effect = "was not on" if self._config.quantize == "none" else "is off from now on"
            step.announce(
                "latch",
                f"The latch has fired: {worst} has an orthogonality error of {errors[worst]:.3g}, "
                f"above {limit:g}. Quantisation {effect}.",
            )
            self._set_latch(step.number)

    def _set_latch(self, step: int | None) -> None:
        self._latched_at = step
        for layer in self._layers.values():
            layer.quantize = self._config.quantize if step is None else "none"

    def metrics(self) -> dict[str, float]:
        return {"max_factor_error": self._largest_error}

    def state_dict(self) -> dict[str, Any]:
        return {"latched_at": self._latched_at, "largest_error": self._largest_error}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_latch(state["latched_at"])
        self._largest_error = state["largest_error"]


def _each(measure: Callable[[Tensor], Tensor], factors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        name: value
        for names, stack in stacks(factors)
        for name, value in zip(names, measure(stack).tolist(), strict=True)
    }
