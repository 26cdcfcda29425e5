"""A recorder for Lightning's Trainer.

A step is a batch in which any optimizer has stepped. Lightning's own `global_step` counts each
optimizer apart, so with two of them it passes over every other number.

Other callbacks and the module may still change the weights in `on_train_batch_end`. So a step is
only counted there, and is recorded when the next thing begins: a checkpoint, a validation, the
epoch's end or a batch. This callback goes first, so that none of those has changed anything yet.
"""

import importlib.util
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rg_inspect.shards import local_values
from rgcore.base.extras import require

from .callback import BaseCallback

_CHECKPOINT_KEY = "rgcore_step"


def _bases() -> tuple[type, ...]:
    """Lightning comes as two packages, each with its own class. Those in use are loaded already."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    chosen = [name for name in packages if name in sys.modules]
    if not chosen:
        installed = [name for name in packages if importlib.util.find_spec(name.split(".")[0])]
        chosen = [installed[0] if installed else packages[0]]
    return tuple(require(package, "lightning").Callback for package in chosen)


_Callback: Any = type("Callback", _bases(), {})


class LightningCallback(BaseCallback, _Callback):  # type: ignore[misc]
    """Records a Lightning job, with its steps, its loss, what it logs, and its restarts.

    Its first argument is the run folder. It takes the same keywords as `Recorder`.
    """

    def __init__(self, out: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(out, **options)
        self._step = 0
        self._global_step = 0  # Lightning's count at that step
        self._is_step_pending = False  # counted, and not yet recorded
        self._losses: list[Tensor] = []  # of the batches of this step
        self._seen: dict[str, Tensor] = {}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        """Go on from the checkpoint's count of steps."""
        self._global_step = checkpoint.get("global_step", 0)
        self._step = checkpoint.get(_CHECKPOINT_KEY, self._global_step)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Start or continue the recording. Any checkpoint has been loaded by now."""
        if trainer.global_step != self._global_step:  # the count is of another job
            self._step = trainer.global_step
            self._global_step = trainer.global_step
        self._is_step_pending = False
        self._losses = []
        last_step = _last_step(trainer, module)
        self._launch(
            module,
            start=self._step,
            last_step=last_step if self._step < last_step < math.inf else None,
            optimizer=trainer.optimizers,
        )
        self._newly_logged(trainer)
        if self in trainer.callbacks:
            # A new list, since Lightning is going through the old one.
            others = [other for other in trainer.callbacks if other is not self]
            trainer.callbacks = [self, *others]

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Count a step once its batches are accumulated. Its `loss` is their mean."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            # Lightning has divided it by this, even in an epoch's last step, which may have fewer.
            self._losses.append(loss.detach().float() * trainer.accumulate_grad_batches)
        if trainer.global_step != self._global_step:
            self._step += 1
            self._global_step = trainer.global_step
            self._is_step_pending = True
            self._hold_gradients(module)  # Lightning drops them before a validation

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        """Record the step that has ended."""
        self._record_pending_step(trainer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        """Record the step that has ended."""
        self._record_pending_step(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        """Add what has been logged since to the latest step's row."""
        self._record_pending_step(trainer)
        if self._recorder:
            logged = self._newly_logged(trainer)
            logged.pop("loss", None)
            self._recorder.log(**logged)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Add what has been logged since to the latest step's row."""
        self.on_validation_end(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """Add what the module logged at the last epoch's end, where its hook comes after ours."""
        self.on_validation_end(trainer, module)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        """Make the recording as safe as the checkpoint, and store the count of steps in that."""
        self._record_pending_step(trainer)
        if self._step != self._global_step:
            is_within_batch = trainer.global_step != self._global_step
            checkpoint[_CHECKPOINT_KEY] = self._step + 1 if is_within_batch else self._step
        if self._recorder:
            self._recorder.commit()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """Close the recording."""
        self.on_validation_end(trainer, module)
        self._seen = {}
        self._close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Close it as failed or interrupted."""
        if trainer.world_size == 1:  # other ranks may be anywhere, and a sample needs them all
            self._record_pending_step(trainer)
        self._seen = {}
        self._close(exception)

    def _record_pending_step(self, trainer: Any) -> None:
        if not self._is_step_pending:
            return
        self._is_step_pending = False
        metrics: dict[str, Any] = self._newly_logged(trainer)
        if self._losses:
            metrics["loss"] = sum(self._losses) / len(self._losses)
            self._losses = []
        if self._step != self._global_step:  # which the names of checkpoints go by
            metrics["global_step"] = self._global_step
        self._record_step(self._step, metrics)

    def _newly_logged(self, trainer: Any) -> dict[str, Tensor]:
        """Lightning keeps every metric's latest value. One that is logged again is new memory."""
        new = {}
        for name, value in trainer.callback_metrics.items():
            if name == "step" or not isinstance(value, Tensor) or value.numel() != 1:
                continue
            if name not in self._seen or not _is_same_memory(value, self._seen[name]):
                new[name] = value
        self._seen |= new
        return new


def _last_step(trainer: Any, module: Any) -> float:
    """Where the job will end, if each optimizer steps in each batch. Else it is only a guess.

    A wrong guess costs the last sample its spectra with a lag, and changes no number.
    """
    batches = trainer.estimated_stepping_batches
    if module.automatic_optimization or trainer.max_steps < 0:
        return batches
    return min(batches, math.ceil(trainer.max_steps / max(len(trainer.optimizers), 1)))


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return local_values(one).data_ptr() == local_values(other).data_ptr()
