"""What the callbacks of all frameworks share: a recorder for each launch of the job."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rgcore.base.files import user_path

from .recorder import Recorder

# A framework may not tell its callbacks of an exception, which leaves their recorder open.
_OPEN: weakref.WeakValueDictionary[Path, Recorder] = weakref.WeakValueDictionary()


def launch(
    model: nn.Module, out: Path, job: Mapping[str, Any], user: Mapping[str, Any]
) -> Recorder:
    """Make a launch's recorder. The user's keywords win over those that the job gives.

    A restart runs the same line again. So it continues the folder, whatever `overwrite` says.
    """
    options = {**job, **user}
    options["overwrite"] = bool(options.get("overwrite")) and not options["start"]
    options["resume"] = options.get("resume", True) and not options["overwrite"]

    earlier = _OPEN.pop(out, None)
    if earlier:
        earlier.close(SystemExit("the job was started again"))
    recorder = Recorder(model, out, **options)
    _OPEN[out] = recorder
    return recorder


class BaseCallback:
    """Holds the recorder while the job runs, and its outcome afterwards."""

    def __init__(self, out: str | os.PathLike[str], **options: Any) -> None:
        self._out = user_path(out)
        self._options = options
        self._recorder: Recorder | None = None  # while a job runs
        self._error: str | None = None  # of the recorder that was closed last
        self._gradients: list[tuple[Tensor, Tensor]] = []  # each after its parameter

    @property
    def error(self) -> str | None:
        """Why the latest recording has stopped, if it has. The job goes on regardless."""
        return self._recorder.error if self._recorder else self._error

    def _launch(self, model: nn.Module, **job: Any) -> None:
        self._recorder = launch(model, self._out, job, self._options)

    def _hold_gradients(self, model: nn.Module) -> None:
        """Hold them for `_record_step`, since the framework may drop them. Nothing is copied."""
        parameters = model.parameters()
        self._gradients = [(each, each.grad) for each in parameters if each.grad is not None]

    def _record_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        gradients = self._gradients
        self._gradients = []
        if self._recorder:
            with _attached(gradients):
                self._recorder.step(step=step, **metrics)

    def _close(self, error: BaseException | None = None) -> None:
        self._gradients = []
        recorder = self._recorder
        self._recorder = None
        if recorder:
            recorder.close(error)
            self._error = recorder.error


@contextlib.contextmanager
def _attached(gradients: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Give the parameters their gradients back for a while."""
    attached = []
    for parameter, gradient in gradients:
        if parameter.grad is None:
            # torch refuses it if another callback has resized or moved the parameter.
            with contextlib.suppress(RuntimeError):
                parameter.grad = gradient
                attached.append(parameter)
    try:
        yield
    finally:
        for parameter in attached:
            parameter.grad = None
