"""Statistics of every step. They stay on the device until they are asked for."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from .snapshots import FullSnapshot, SampledSnapshot, is_large

COLUMNS = ("batch_loss", "grad_norm", "update_ratio", "clip_fraction", "max_update_ratio")


@attrs.define
class _Window:
    """Sums over the steps since the last row of metrics."""

    steps: float = 0.0
    loss: float = 0.0
    grad_norm: float = 0.0
    clipped_steps: float = 0.0
    max_update_ratio: float = 0.0


@attrs.define
class _Totals:
    """Over all the windows that have ended. The names are keys of a checkpoint."""

    steps: float = 0.0
    clipped: float = 0.0
    max_update_ratio: float = 0.0


class StepMonitor:
    """Sees each step's loss, gradient and update, and finds the first step that is not finite.

    Whatever is to look at every step belongs in `before_update` and `after_update`. Its `snapshot`
    can give the weights from before the step, at least of the parameters that are `tracked`.
    """

    def __init__(
        self, module: nn.Module, step: int, *, clip_norm: float, tracked: Sequence[Tensor]
    ) -> None:
        parameters = [p for p in module.parameters() if p.requires_grad]
        # Buffers such as running means belong to the last finite state too.
        buffers = [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        self.snapshot: FullSnapshot | SampledSnapshot
        if is_large(module):
            self.snapshot = SampledSnapshot(parameters, buffers, tracked)
        else:
            self.snapshot = FullSnapshot(parameters, buffers)

        self.last_finite_step = step
        self._has_diverged = False
        self._clip_norm = clip_norm or math.inf
        self._is_matrix = [parameter.ndim > 1 for parameter in parameters]
        self._unread: list[Tensor] = []  # the measurements of each step, still on the device
        self._window = _Window()
        self._totals = _Totals()

    def before_update(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """The gradients are ready and clipped. Returns whether the update is to be applied."""
        return self.snapshot.prepare(loss, grad_norm)

    def after_update(self, loss: Tensor, grad_norm: Tensor) -> None:
        """The optimizer and the interventions have moved the weights."""
        self._unread.append(self.snapshot.measure(loss, grad_norm))

    def has_diverged(self) -> bool:
        """Whether any step so far was not finite. This waits for the device."""
        self._read_steps()
        return self._has_diverged

    def take_columns(self) -> dict[str, float]:
        """The columns for a row of metrics.csv. A new window then begins."""
        self._read_steps()
        window = self._window
        self._window = _Window()
        if not window.steps:
            return {}

        totals = self._totals
        totals.steps += window.steps
        totals.clipped += window.clipped_steps
        totals.max_update_ratio = max(totals.max_update_ratio, window.max_update_ratio)
        return {
            "batch_loss": window.loss / window.steps,
            "grad_norm": window.grad_norm / window.steps,
            "update_ratio": window.max_update_ratio,
            "clip_fraction": totals.clipped / totals.steps,
            "max_update_ratio": totals.max_update_ratio,
        }

    def _read_steps(self) -> None:
        """Fetch the unread steps. From the first that is not finite on, none is counted."""
        if not self._unread:
            return
        steps = torch.stack(self._unread).tolist()  # [steps, 2 + 2 * parameters]
        self._unread = []

        for measurements in steps:
            if self._has_diverged or not math.isfinite(sum(measurements)):
                self._has_diverged = True
                return
            self._count_step(measurements)

    def _count_step(self, measurements: list[float]) -> None:
        loss, grad_norm, *norms = measurements
        update_norms = norms[: len(self._is_matrix)]
        weight_norms = norms[len(self._is_matrix) :]

        self.last_finite_step += 1
        window = self._window
        window.steps += 1
        window.loss += loss
        window.grad_norm += grad_norm
        if grad_norm > self._clip_norm:
            window.clipped_steps += 1

        per_parameter = zip(self._is_matrix, update_norms, weight_norms, strict=True)
        for is_matrix, update_norm, weight_norm in per_parameter:
            if is_matrix and weight_norm > 0:
                window.max_update_ratio = max(window.max_update_ratio, update_norm / weight_norm)

    def state_dict(self) -> dict[str, Any]:
        self._read_steps()
        window = self._window
        return {
            "sums": [window.steps, window.loss, window.grad_norm, window.clipped_steps],
            "ratio": window.max_update_ratio,
            "totals": attrs.asdict(self._totals),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        steps, loss, grad_norm, clipped_steps = map(float, state["sums"])
        self._window = _Window(steps, loss, grad_norm, clipped_steps, float(state["ratio"]))
        self._totals = _Totals(**state["totals"])
