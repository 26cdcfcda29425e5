"""Clips after each step, and logs what it saw. It waits for the device only when it logs."""

import math
from typing import Any

import torch
from torch import Tensor

from rgcore import Chart, Intervention, Model, Step

from . import QkClip
from .layers import find_layers
from .watch import Watch, try_scaling

TABLE = "qk_clip"


class Clipper(Intervention):
    """The `qk-clip` intervention. Its tensors have an entry for each head of each layer."""

    needs_updates = ()

    def __init__(self, config: QkClip, model: Model) -> None:
        self._config = config
        self._watches = [Watch(layer) for layer in find_layers(model.module, config.skip)]
        self._heads_per_layer = [watch.layer.heads for watch in self._watches]
        self._has_tried_scaling = False

        # The largest logits: of this step, of the steps since the last row of the table, and
        # over all heads, of the steps before that row.
        heads = sum(self._heads_per_layer)
        self._in_step = torch.full((heads,), -math.inf)
        self._since_row = torch.full((heads,), -math.inf)
        self._before_row = -math.inf

        self.charts = (
            Chart(
                "qk-clip: largest attention logit",
                TABLE,
                ("max_logit",),
                by="layer",
                threshold=config.threshold,
            ),
            Chart("qk-clip: clipped heads", TABLE, ("clipped_heads",), by="layer"),
        )

    def before_step(self, step: Step) -> None:
        self._in_step = step.reduce(self._take_logits(), "max")

    def after_step(self, step: Step) -> None:
        # Discard what was seen meanwhile: an optimizer's closure runs the model at other weights.
        self._take_logits()
        if not self._has_tried_scaling:  # only by now have rows that started at zero moved
            try_scaling(step.model, self._watches, step.batches[0])
            self._has_tried_scaling = True

        largest = self._in_step
        self._clip(largest)
        self._since_row = self._since_row.to(largest.device).maximum(largest)
        if step.number % self._config.log_every == 0:
            self._log(step)

    def metrics(self) -> dict[str, float]:
        largest = max(self._before_row, float(self._since_row.max()))
        if not math.isfinite(largest):
            return {}
        return {"max_attention_logit": largest}

    def state_dict(self) -> dict[str, Any]:
        return {"since_row": self._since_row, "before_row": self._before_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since_row = state["since_row"]
        self._before_row = state["before_row"]

    def _take_logits(self) -> Tensor:
        """Each head's largest logit since the last call."""
        return torch.cat([watch.take() for watch in self._watches])

    def _clip(self, largest: Tensor) -> None:
        """Scale each head that passed the threshold, so that it would just have reached it."""
        threshold = self._config.threshold
        all_factors = torch.where(largest > threshold, threshold / largest, 1.0)
        by_layer = all_factors.split(self._heads_per_layer)
        for watch, factors in zip(self._watches, by_layer, strict=True):
            # On a GPU, asking whether any head is clipped costs more than scaling by 1.
            if not factors.is_cpu or (factors < 1).any():
                watch.layer.scale_logits(factors)

    def _log(self, step: Step) -> None:
        """Log a row for each layer, and announce the first clip of the run."""
        threshold = self._config.threshold
        largest = self._since_row.cpu()
        by_layer = largest.split(self._heads_per_layer)
        for watch, logits in zip(self._watches, by_layer, strict=True):
            step.log(
                TABLE,
                layer=watch.layer.name,
                max_logit=float(logits.max()),
                clipped_heads=int((logits > threshold).sum()),
            )

        overall = float(largest.max())
        had_clipped = self._before_row > threshold
        if overall > threshold and not had_clipped:
            step.announce("qk-clip", f"qk-clip has begun to clip: a logit reached {overall:.4g}.")
        self._before_row = max(self._before_row, overall)
        self._since_row = torch.full_like(self._since_row, -math.inf)
