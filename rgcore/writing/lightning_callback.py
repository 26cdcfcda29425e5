"""A recorder for Lightning's Trainer."""

import importlib.util
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..base.extras import require
from ..base.files import user_path
from ..sources.pieces import local_values
from .launches import launch
from .recorder import Recorder


def _bases() -> tuple[type, ...]:
    """Lightning comes as two packages, each with its own class. Those in use are loaded already."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    installed = [x for x in packages if importlib.util.find_spec(x.partition(".")[0])]
    chosen = [x for x in packages if x in sys.modules] or installed[:1] or packages[:1]
    return tuple(require(package, "lightning").Callback for package in chosen)


_Callback: Any = type("Callback", _bases(), {})


class LightningCallback(_Callback):  # type: ignore[misc]
    """Records a Lightning job, with its steps, its loss, what it logs, and its restarts.

    Keywords are those of `Recorder`.
    """

    def __init__(self, out: str | os.PathLike[str], **options: Any) -> None:
        self._out, self._options = user_path(out), options
        self._recorder: Recorder | None = None
        self._losses: list[Tensor] = []  # of the batches of this step
        self._seen: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Start or continue the recording. Any checkpoint has been loaded by now."""
        is_automatic = module.automatic_optimization  # or else a batch may be any number of steps
        last = trainer.estimated_stepping_batches if is_automatic else trainer.max_steps
        job = {"start": trainer.global_step, "last_step": last if 0 < last < math.inf else None}
        job["optimizer"] = trainer.optimizers
        self._recorder, self._losses = launch(module, self._out, job, self._options), []
        self._newly_logged(trainer)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Count a step once its batches are accumulated. Its `loss` is their mean."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            # Lightning has divided it by this, even in an epoch's last step, which may have fewer.
            self._losses.append(loss.detach().float() * trainer.accumulate_grad_batches)
        if self._recorder and trainer.global_step != self._recorder.steps:
            losses, self._losses = self._losses, []
            mean = {"loss": sum(losses) / len(losses)} if losses else {}
            self._recorder.step(step=trainer.global_step, **self._newly_logged(trainer) | mean)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        """Add what has been logged since to the latest step's row."""
        if self._recorder:
            logged = self._newly_logged(trainer)
            self._recorder.log(**{name: x for name, x in logged.items() if name != "loss"})

    # The module's own hook for an epoch's end comes after ours, so the next start takes the rest.
    on_train_epoch_end = on_train_epoch_start = on_validation_end

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        """Make the recording as safe as the checkpoint."""
        if self._recorder:
            self._recorder.commit()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """Close the recording."""
        self.on_validation_end(trainer, module)
        self._close(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Close it as failed or interrupted."""
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        recorder, self._recorder = self._recorder, None
        self._losses, self._seen = [], {}
        if recorder:
            recorder.close(error)

    def _newly_logged(self, trainer: Any) -> dict[str, Tensor]:
        """Lightning keeps every metric's latest value. One that is logged again is new memory."""
        new = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if name != "step" and isinstance(value, Tensor) and value.numel() == 1
            if name not in self._seen or not _is_same_memory(value, self._seen[name])
        }
        self._seen |= new
        return new


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return local_values(one).data_ptr() == local_values(other).data_ptr()
