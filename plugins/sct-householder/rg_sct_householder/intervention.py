"""Keeps the factors U and V orthonormal, logs their errors, and holds the latch.

The latch has two states. While it is open, the forward pass quantises the factors as the spec
asks. Once a factor's orthogonality error passes `latch`, it fires: quantisation is off for the
rest of the run, a resumed run included.
"""

import math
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
    """The `sct` intervention.

    The latch judges the factors as the next forward pass will see them. It looks at every check
    and, until it fires, after every step that has no retraction.
    """

    def __init__(self, config: Sct, layers: dict[str, SpectralLinear]) -> None:
        self._config = config
        self._layers = layers
        self._retraction = config.retraction.build()
        self._latched_at: int | None = None
        self._largest_error = 0.0
        self.charts = _charts(config.latch)

    def after_step(self, step: Step) -> None:
        config = self._config
        factors = self._trained_factors()
        is_retracting = config.every != "never" and step.number % config.every == 0
        is_checking = step.number == 1 or step.number % config.check_every == 0

        if is_checking:
            errors = self._check(step, factors, is_retracting)
            self._update_latch(step, errors)
        elif is_retracting:
            retract_in_place(factors, self._retraction)
        elif self._latched_at is None:
            errors = _measure(orthogonality_error, factors)
            self._update_latch(step, errors)

    def metrics(self) -> dict[str, float]:
        return {"max_factor_error": self._largest_error}

    def state_dict(self) -> dict[str, Any]:
        return {"latched_at": self._latched_at, "largest_error": self._largest_error}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_latch(state["latched_at"])
        self._largest_error = state["largest_error"]

    def _trained_factors(self) -> dict[str, Tensor]:
        """Each U and V that is not frozen, by its parameter's name."""
        factors: dict[str, Tensor] = {}
        for path, layer in self._layers.items():
            if layer.U.requires_grad:
                factors[f"{path}.U"] = layer.U
            if layer.V.requires_grad:
                factors[f"{path}.V"] = layer.V
        return factors

    def _check(
        self, step: Step, factors: dict[str, Tensor], is_retracting: bool
    ) -> dict[str, float]:
        """Retract if it is due, log a row for each factor, and return the errors that are left."""
        before = _measure(error_and_spread, factors)
        update_norms = {name: float(step.update(name).norm()) for name in factors}

        if is_retracting and factors:
            seconds = self._timed_retraction(factors)
            errors_after = _measure(orthogonality_error, factors)
        else:
            seconds = dict.fromkeys(factors, 0.0)
            errors_after = {name: before[name][0] for name in factors}

        for name in factors:
            error, spread = before[name]
            if not (math.isfinite(error) and math.isfinite(spread)):
                raise RgError(f"The factor {name} is not finite, or has lost rank.")
            step.log(
                TABLE,
                factor=name,
                retracted=is_retracting,
                error_before=error,
                error_after=errors_after[name],
                spread=spread,
                update_norm=update_norms[name],
                seconds=seconds[name],
            )
            self._largest_error = max(self._largest_error, error)
        return errors_after

    def _timed_retraction(self, factors: dict[str, Tensor]) -> dict[str, float]:
        """Retract all factors together, and share out the seconds by their sizes."""
        device = next(iter(factors.values())).device
        start = time.perf_counter()
        retract_in_place(factors, self._retraction)
        torch.get_device_module(device).synchronize()
        elapsed = time.perf_counter() - start

        entries = sum(factor.numel() for factor in factors.values())
        return {name: elapsed * factor.numel() / entries for name, factor in factors.items()}

    def _update_latch(self, step: Step, errors: dict[str, float]) -> None:
        """Fire the latch if it is open and an error is above its limit."""
        if self._latched_at is not None or not errors:
            return
        worst = max(errors, key=lambda name: errors[name])
        limit = self._config.latch
        if errors[worst] > limit:
            effect = "was not on" if self._config.quantize == "none" else "is off from now on"
            step.announce(
                "latch",
                f"The latch has fired: {worst} has an orthogonality error of {errors[worst]:.4g}, "
                f"above {limit:g}. Quantisation {effect}.",
            )
            self._set_latch(step.number)

    def _set_latch(self, latched_at: int | None) -> None:
        self._latched_at = latched_at
        quantize = self._config.quantize if latched_at is None else "none"
        for layer in self._layers.values():
            layer.quantize = quantize


def _measure(function: Callable[[Tensor], Tensor], factors: dict[str, Tensor]) -> dict[str, Any]:
    """Apply `function` to each stack of like factors, and give the result of each by name."""
    results: dict[str, Any] = {}
    for names, stack in stacks(factors):
        results.update(zip(names, function(stack).tolist(), strict=True))
    return results


def _charts(latch: float) -> list[Chart]:
    def chart(title: str, column: str, log: bool = False, threshold: float | None = None) -> Chart:
        return Chart(title, TABLE, (column,), by="factor", log_scale=log, threshold=threshold)

    return [
        chart("error before; dotted: the latch", "error_before", log=True, threshold=latch),
        chart("error after; dotted: the latch", "error_after", log=True, threshold=latch),
        chart("singular value spread", "spread"),
        chart("norm of a factor's update", "update_norm", log=True),
        chart("seconds of retraction for each factor", "seconds"),
    ]
