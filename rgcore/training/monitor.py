"""Per-step statistics and the last finite weights, kept on the device so that no step waits."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, nn

COLUMNS = ("batch_loss", "grad_norm", "update_ratio", "clip_fraction", "max_update_ratio")


class StepMonitor:
    """Sees each step's loss, gradient and update, and can undo the step that diverged."""

    def __init__(self, module: nn.Module, step: int) -> None:
        parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        # Buffers such as running means belong to the last good state too.
        buffers = [b for b in module.buffers() if b.is_floating_point()]
        self._tensors = [*(p.detach() for p in parameters.values()), *buffers]
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self._position = {name: i for i, name in enumerate(parameters)}
        self._good = self._flatten()
        self._is_matrix = [p.ndim > 1 for p in parameters.values()]
        self._finite = torch.ones((), dtype=torch.bool, device=self._good.device)
        self._unread: list[tuple[Tensor, float]] = []
        self._alive, self._good_step = True, step
        # Since the last row of metrics: steps, summed loss, summed gradient norm, clipped steps.
        self._sums, self._largest_ratio = [0.0] * 4, 0.0
        self._totals = {"steps": 0.0, "clipped": 0.0, "max_update_ratio": 0.0}

    def previous(self, name: str) -> Tensor:
        """A parameter as it was before this step."""
        at = self._position[name]
        return self._good.split(self._sizes)[at].view_as(self._tensors[at])

    def record(self, loss: Tensor, gradient_norm: Tensor, clip_norm: float) -> None:
        """Take in a finished step. From the first that is not finite on, nothing is taken in."""
        now, count = self._flatten(), len(self._position)
        moved, sizes = (
            torch._foreach_norm(flat.split_with_sizes(self._sizes)[:count])
            for flat in (now - self._good, self._good)
        )
        figures = torch.stack([loss, gradient_norm, *moved, *sizes])
        self._unread.append((figures, clip_norm or math.inf))
        if not now.is_cpu:
            self._finite &= figures.isfinite().all()
            self._good = torch.where(self._finite, now, self._good)
        elif self.alive():
            self._good = now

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
            self._good_step += 1
            self._sums = list(map(operator.add, self._sums, (1, loss, norm, norm > limit)))
            each = zip(self._is_matrix, norms[:count], norms[count:], strict=True)
            ratios = (moved / size for is_matrix, moved, size in each if is_matrix and size)
            self._largest_ratio = max([self._largest_ratio, *ratios])

    def restore(self) -> int:
        """Put the last finite weights back. Returns their step."""
        self._read()
        for tensor, good in zip(self._tensors, self._good.split(self._sizes), strict=True):
            tensor.copy_(good.view_as(tensor))
        return self._good_step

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

    def _flatten(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self._tensors])
