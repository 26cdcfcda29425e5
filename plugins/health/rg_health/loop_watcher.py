"""Watches the health of `rg run`. A resumed run gets the readings of an unbroken one."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from rgcore import MatrixRef
from rgcore.base.errors import describe
from rgcore.seams.loop import LoopWatcher
from rgcore.seams.writer import RunWriter

from .instruments import Instruments
from .log import Checkup, HealthLog
from .settings import Watch
from .triage import installed_rules


class RunWatcher(LoopWatcher):
    """If measuring fails, that is said once and the training goes on."""

    _log: HealthLog  # once the run has begun

    def __init__(
        self, settings: Watch, module: nn.Module, matrices: Iterable[MatrixRef], writer: RunWriter
    ) -> None:
        self._every = settings.every
        self._writer = writer
        self._rules = installed_rules(writer.registry, settings.ignore)
        self._instruments = Instruments(module, matrices)
        self._step = 0
        self._optimizer: Any = None  # of the step that is to be read
        self._is_resumed = False
        self._is_read = False  # whether the latest step has been
        self._has_failed = False

    def begin(self, step: int) -> None:
        self._step = step
        self._log = HealthLog(self._writer, self._rules, self._every)
        if not self._is_resumed:
            self._read()

    def before_step(self, step: int) -> None:
        self._step = step
        self._is_read = False
        if not self._has_failed:
            with self._guarded():
                self._instruments.prepare(step, is_read=step == 1 or step % self._every == 0)

    def before_update(self, optimizer: Any, loss: Tensor, grad_norm: Tensor) -> None:
        if self._has_failed:
            return
        self._instruments.see_metrics(self._step, {"loss": loss, "grad_norm": grad_norm})
        if self._instruments.is_armed:
            self._optimizer = optimizer
            with self._guarded():
                self._instruments.see_optimizer(optimizer)

    def after_step(self) -> None:
        if self._instruments.is_armed:
            self._instruments.see_rates(self._optimizer)  # an intervention may have set some
            self._read(is_last=self._step == self._writer.manifest.steps)

    def see_scores(self, row: Mapping[str, Any]) -> None:
        if not self._has_failed:
            self._instruments.see_metrics(self._step, {"val_loss": row["val_loss"]})

    def see_divergence(self) -> None:
        if not self._is_read:
            self._read(is_last=True)

    def close(self) -> None:
        self._instruments.close()

    def state_dict(self) -> dict[str, Any]:
        return self._instruments.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self._instruments.load_state_dict(state)
            self._is_resumed = True

    def _read(self, is_last: bool = False) -> None:
        self._is_read = True
        if self._has_failed:
            return
        reading = None
        with self._guarded():
            reading = self._instruments.read(self._step)
        gaps = list(self._instruments.gaps.values())
        self._log.add(self._step, Checkup(reading=reading, gaps=gaps, is_last=is_last))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            self.close()
            message = f"The job's health is no longer watched: {describe(error)}"
            self._log.add(self._step, Checkup(gaps=[message]))
