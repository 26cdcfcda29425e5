"""Clips after each step, and keeps the log of that. It waits for the device only to log."""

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
        self._heads = [watch.layer.heads for watch in self._watches]
        self._is_tried = False
        self._in_step = self._since_row = torch.full((sum(self._heads),), -math.inf)
        self._before_row = -math.inf  # the largest logit of all the steps that have been logged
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
        self._in_step = step.reduce(self._take(), "max")

    def after_step(self, step: Step) -> None:
        self._take()  # an optimizer's closure has run the model at other weights
        if not self._is_tried:  # by now, rows that started at zero have moved
            try_scaling(step.model, self._watches, step.batches[0])
            self._is_tried = True
        threshold, largest = self._config.threshold, self._in_step
        factors = torch.where(largest > threshold, threshold / largest, 1.0)
        for watch, own in zip(self._watches, factors.split(self._heads), strict=True):
            if not own.is_cpu or (own < 1).any():
                watch.layer.scale_logits(own)
        self._since_row = self._since_row.to(largest.device).maximum(largest)
        if step.number % self._config.log_every == 0:
            self._log(step)

    def metrics(self) -> dict[str, float]:
        largest = max(self._before_row, float(self._since_row.max()))
        return {"max_attention_logit": largest} if math.isfinite(largest) else {}

    def state_dict(self) -> dict[str, Any]:
        return {"since_row": self._since_row, "before_row": self._before_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since_row, self._before_row = state["since_row"], state["before_row"]

    def _take(self) -> Tensor:
        return torch.cat([watch.take() for watch in self._watches])

    def _log(self, step: Step) -> None:
        threshold, largest = self._config.threshold, self._since_row.cpu()
        for watch, own in zip(self._watches, largest.split(self._heads), strict=True):
            top, clipped = float(own.max()), int((own > threshold).sum())
            step.log(TABLE, layer=watch.layer.name, max_logit=top, clipped_heads=clipped)
        overall = float(largest.max())
        if overall > threshold >= self._before_row:
            step.announce("qk-clip", f"qk-clip has begun to clip: a logit reached {overall:.4g}.")
        self._before_row = max(self._before_row, overall)
        self._since_row = torch.full_like(self._since_row, -math.inf)
