"""Per-step statistics, which stay on the device until they are asked for."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .earlier import NoCopy, WholeCopy, is_large

COLUMNS = ("batch_loss", "grad_norm", "update_ratio", "clip_fraction", "max_update_ratio")


class StepMonitor:
    """Sees each step's loss, gradient and update. It can give the update of those `copied`."""

    def __init__(self, module: nn.Module, step: int, copied: Sequence[Tensor]) -> None:
        parameters = [p for p in module.parameters() if p.requires_grad]
        # Buffers such as running means belong to the last good state too.
        buffers = [b for b in module.buffers() if b.is_floating_point()]
        self.earlier = (
            NoCopy(parameters, buffers, copied)
            if is_large(module)
            else WholeCopy(parameters, buffers)
        )
        self._is_matrix = [p.ndim > 1 for p in parameters]
        self._unread: list[tuple[Tensor, float]] = []
        self._alive, self.good_step = True, step
        # Since the last row of metrics: steps, summed loss, summed gradient norm, clipped steps.
        self._sums, self._largest_ratio = [0.0] * 4, 0.0
        self._totals = {"steps": 0.0, "clipped": 0.0, "max_update_ratio": 0.0}

    def record(self, loss: Tensor, gradient_norm: Tensor, clip_norm: float) -> None:
        """Take in a finished step. From the first that is not finite on, nothing is taken in."""
        self._unread.append((self.earlier.figures(loss, gradient_norm), clip_norm or math.inf))

    def alive(self) -> bool:
        """Waits for the device."""
        self._read()
        return self._alive

    def _read(self) -> None:
        if not self._unread:
            return
        (figures, limits), self._unread = zip(*self._unread, strict=True), []
        for row, limit in zip(torch.stack(figures).tolist(), limits, strict=True):
            self._alive &= math.isfinite(sum(row))
            if not self._alive:
                return
            (loss, norm, *norms), count = row, len(self._is_matrix)
            self.good_step += 1
            self._sums = list(map(operator.add, self._sums, (1, loss, norm, norm > limit)))
            each = zip(self._is_matrix, norms[:count], norms[count:], strict=True)
            ratios = (moved / size for is_matrix, moved, size in each if is_matrix and size)
            self._largest_ratio = max([self._largest_ratio, *ratios])

    def take_row(self) -> dict[str, float]:
        """Columns of metrics.csv over the steps since the last row, and over all steps."""
        self._read()
        (steps, loss, norm, clipped), ratio = self._sums, self._largest_ratio
        self._sums, self._largest_ratio = [0.0] * 4, 0.0
        if not steps:
            return {}
        totals = self._totals
        totals["steps"] += steps
        totals["clipped"] += clipped
        totals["max_update_ratio"] = max(totals["max_update_ratio"], ratio)
        return {
            "batch_loss": loss / steps,
            "grad_norm": norm / steps,
            "update_ratio": ratio,
            "clip_fraction": totals["clipped"] / totals["steps"],
            "max_update_ratio": totals["max_update_ratio"],
        }

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {"sums": self._sums, "ratio": self._largest_ratio, "totals": self._totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._largest_ratio = list(map(float, state["sums"])), float(state["ratio"])
        self._totals = state["totals"]
