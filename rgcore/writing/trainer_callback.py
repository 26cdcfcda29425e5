"""A recorder for the Trainer of transformers."""

import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from ..base.extras import require
from ..base.files import user_path
from .launches import launch
from .recorder import Recorder

_Callback: Any = require("transformers", "transformers").TrainerCallback
_RENAMED = {"loss": "train_loss", "learning_rate": "lr_model"}
_NO_METRIC = re.compile(r"^step$|(runtime|per_second|preparation_time|compilation_time)$")


class TrainerCallback(_Callback):  # type: ignore[misc]
    """Records a job of transformers' `Trainer`, with its steps, its logs and its restarts.

    Keywords are those of `Recorder`.
    """

    def __init__(self, out: str | os.PathLike[str], **options: Any) -> None:
        self._out, self._options = user_path(out), options
        self._recorder: Recorder | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Start or continue the recording. Any checkpoint has been loaded by now."""
        job = {"start": state.global_step, "last_step": state.max_steps}
        job["optimizer"] = given.get("optimizer")
        self._recorder = launch(given["model"], self._out, job, self._options)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Count the step here, since by `on_step_end` the gradients are gone."""
        if self._recorder:
            self._recorder.step(step=state.global_step + 1)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Add the numbers to the step's row."""
        logs: Mapping[str, Any] = given.get("logs") or {}
        if "train_runtime" in logs:  # the closing summary; next, the best model may be loaded
            self.on_train_end(args, state, control)
        elif self._recorder:
            self._recorder.log(
                **{
                    _RENAMED.get(name) or re.sub("^eval_", "val_", name): value
                    for name, value in logs.items()
                    if isinstance(value, numbers.Real) and not _NO_METRIC.search(name)
                }
            )

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Make the recording as safe as the checkpoint."""
        if self._recorder:
            self._recorder.commit()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Close the recording."""
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.close()
