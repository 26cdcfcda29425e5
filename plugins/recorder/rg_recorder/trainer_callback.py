"""A recorder for the Trainer of transformers.

A step is recorded after every other callback's `on_step_end`, where some prune or rescale the
weights. So a sample holds what a checkpoint of that step does.
"""

import inspect
import numbers
import re
from collections.abc import Mapping
from typing import Any

from torch.utils.hooks import RemovableHandle

from rgcore.base.extras import require

from .callback import BaseCallback
from .trainer_losses import TrainerLosses

_transformers: Any = require("transformers", "transformers")
_callbacks: Any = _transformers.trainer_callback
_RENAMED = {"loss": "train_loss", "learning_rate": "lr_model"}
_NO_METRIC = re.compile(r"^step$|(runtime|per_second|preparation_time|compilation_time)$")


class TrainerCallback(BaseCallback, _callbacks.TrainerCallback):  # type: ignore[misc]
    """Records a job of transformers' `Trainer`, with its steps, its logs and its restarts.

    Its first argument is the run folder. It takes the same keywords as `Recorder`.
    """

    _load_hook: RemovableHandle | None = None
    _losses: TrainerLosses | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Go to the end of the Trainer's callbacks."""
        _move_to_end(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Start or continue the recording. Any checkpoint has been loaded by now."""
        _move_to_end(self)  # `add_callback` may have been called since the Trainer was made
        self._remove_load_hook()
        self._launch(
            given["model"],
            start=state.global_step,
            last_step=state.max_steps,
            optimizer=given.get("optimizer"),
        )
        self._stop_seeing_losses()  # of a job that an exception has ended
        trainer = _caller(_transformers.Trainer)
        # On XLA the Trainer filters nothing, since waiting for each loss is slow there.
        if trainer and args.logging_nan_inf_filter and args.device.type != "xla":
            self._losses = TrainerLosses(trainer)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Hold on to the gradients, which the Trainer drops before `on_step_end`."""
        self._hold_gradients(given["model"])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Count the step, with its loss if that is one which the Trainer will hide."""
        metrics = self._losses.end_step() if self._losses else {}
        self._record_step(state.global_step, metrics)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """If the job is ending, see that the recording closes before the best model is loaded.

        No event marks that moment: some releases of transformers load it before their closing log.
        """
        is_ending = control.should_training_stop and self._recorder is not None
        if is_ending and args.load_best_model_at_end and self._load_hook is None:
            model = given["model"]
            self._load_hook = model.register_load_state_dict_pre_hook(lambda *_: self._close())

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Do as at an epoch's end, since early stopping decides here."""
        self.on_epoch_end(args, state, control, **given)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Add the numbers to the step's row."""
        logs: Mapping[str, Any] = given.get("logs") or {}
        if "train_runtime" in logs:  # the closing summary; next, the best model may be loaded
            self._close()
        elif self._recorder:
            metrics = _metrics(logs)
            if self._losses and "train_loss" in metrics:
                metrics["train_loss"] = self._losses.corrected(metrics["train_loss"])
            self._recorder.log(**metrics)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Make the recording as safe as the checkpoint."""
        if self._recorder:
            self._recorder.commit()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Close the recording."""
        self._remove_load_hook()
        self._stop_seeing_losses()
        self._close()

    def _stop_seeing_losses(self) -> None:
        if self._losses:
            self._losses.close()
            self._losses = None

    def _remove_load_hook(self) -> None:
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None


def _metrics(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers among the Trainer's logs, under rg's names."""
    metrics: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, numbers.Real) and not _NO_METRIC.search(name):
            column = _RENAMED.get(name) or re.sub("^eval_", "val_", name)
            metrics[column] = value
    return metrics


def _move_to_end(callback: TrainerCallback) -> None:
    handler = _caller(_callbacks.CallbackHandler)
    if handler and callback in handler.callbacks:
        # A new list, since the handler is going through the old one.
        others = [other for other in handler.callbacks if other is not callback]
        handler.callbacks = [*others, callback]


def _caller(kind: type) -> Any:
    """The nearest object of this class that has a method on the stack, or None.

    The Trainer hands a callback neither itself nor its list of callbacks.
    """
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, kind):
            return owner
        frame = frame.f_back
    return None
