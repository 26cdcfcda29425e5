"""Per-step statistics and the last finite weights, kept on the device so that no step waits."""

from typing import Any

import torch
from torch import Tensor, nn


class Vitals:
    def __init__(self, module: nn.Module, step: int) -> None:
        parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        # Buffers such as running means belong to the last good state too.
        buffers = [b for b in module.buffers() if b.is_floating_point()]
        self._tensors = [*(p.detach() for p in parameters.values()), *buffers]
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self._position = {name: i for i, name in enumerate(parameters)}
        self._good = self._flatten()
        device = self._good.device
        self._is_matrix = torch.tensor([p.ndim > 1 for p in parameters.values()], device=device)
        self._first_step = step
        self._alive = torch.ones((), dtype=torch.bool, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)
        # Since the last row of metrics: steps, summed loss, summed gradient norm, clipped steps.
        self._sums = torch.zeros(4, device=device)
        self._largest_ratio = torch.zeros((), device=device)
        self._totals = {"steps": 0.0, "clipped": 0.0, "max_update_ratio": 0.0}

    def previous(self, name: str) -> Tensor:
        """A parameter as it was before this step."""
        at = self._position[name]
        return self._good.split(self._sizes)[at].view_as(self._tensors[at])

    def record(self, loss: Tensor, gradient_norm: Tensor, clip_norm: float) -> None:
        """Take in a finished step. From the first that is not finite on, nothing is taken in."""
        now, count = self._flatten(), len(self._position)
        moved, sizes = (
            torch.stack(torch._foreach_norm(flat.split(self._sizes)[:count]))
            for flat in (now - self._good, self._good)
        )
        self._alive &= (loss + gradient_norm + moved.sum()).isfinite()
        clipped = gradient_norm > (clip_norm or torch.inf)
        sums = torch.stack([torch.ones_like(loss), loss, gradient_norm, clipped.float()])
        ratio = torch.where(self._is_matrix & (sizes > 0) & self._alive, moved / sizes, 0).max()
        self._sums += torch.where(self._alive, sums, 0)
        self._largest_ratio = self._largest_ratio.maximum(ratio)
        self._good_steps += self._alive
        if not now.is_cpu:
            self._good = torch.where(self._alive, now, self._good)
        elif self._alive:
            self._good = now

    def alive(self) -> bool:
        """Waits for the device."""
        return bool(self._alive)

    def restore(self) -> int:
        """Put the last finite weights back. Returns their step."""
        for tensor, good in zip(self._tensors, self._good.split(self._sizes), strict=True):
            tensor.copy_(good.view_as(tensor))
        return self._first_step + int(self._good_steps)

    def take_row(self) -> dict[str, float]:
        """Columns of metrics.csv over the steps since the last row, and over all steps."""
        (steps, loss, norm, clipped), ratio = self._sums.tolist(), float(self._largest_ratio)
        self._sums.zero_()
        self._largest_ratio.zero_()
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
        return {"sums": self._sums, "ratio": self._largest_ratio, "totals": self._totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums.copy_(state["sums"])
        self._largest_ratio.copy_(state["ratio"])
        self._totals = state["totals"]

    def _flatten(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self._tensors])
