"""Watches the job's health from inside the recorder.

Every rank has a watcher, and all of them know from the count of steps when a reading is due. Rank 0
measures its own model, judges the reading, and tells the others of the alerts. The others measure
too only if the weights are sharded, since it then takes all of them to gather a matrix.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rg_health.contract import Alert, Reading
from rg_health.instruments import Instruments
from rg_health.log import Checkup
from rg_inspect.modules import is_sharded
from rgcore.base.errors import describe
from rgcore.seams.writer import default_settings

from .failures import show_traceback
from .options import Options
from .ranks.session import DistributedSession
from .session import Session

SAMPLES_FOR_ALERTS = 3  # in one launch


class Watcher:
    """Follows an open session. If measuring fails, that is said once and the recording goes on."""

    def __init__(self, options: Options, session: Session | DistributedSession) -> None:
        self._options = options
        self._session = session
        self._every = options.watch.every
        self._step = session.position.step
        self._stride = 1  # by which the job's count last went up
        self._has_stepped = False
        self._is_read = True  # whether the latest step has been
        self._samples_left = SAMPLES_FOR_ALERTS
        self._instruments: Instruments | None = None
        self._opening: Reading | None = None  # until the job shows which step that is of
        self._failure: str | None = None
        self._hook = _on_optimizer_step(self)

        if session.is_leader or is_sharded(options.model):
            with self._guarded(), default_settings():
                matrices = session.plan.found.matrices.values()
                self._instruments = Instruments(options.model, matrices)
                self._opening = self._instruments.read(options.start or 0)
                # A restart may turn out to be at any step, so the first is always measured.
                self._instruments.prepare(self._step + 1, is_read=True)

    @property
    def is_armed(self) -> bool:
        """Whether the step that the job is taking is to be read."""
        return self._instruments is not None and self._instruments.is_armed

    def see_optimizer(self, optimizer: Any) -> None:
        if self._instruments and self.is_armed:
            with self._guarded():
                self._instruments.see_optimizer(optimizer)

    def see_metrics(self, step: int, row: Mapping[str, Any]) -> None:
        if self._instruments and row:
            self._instruments.see_metrics(step, row)

    def after_step(self, step: int, row: Mapping[str, Any]) -> list[Alert]:
        """The job has taken this step. Call `prepare` once the recorder has done with it."""
        if not self._has_stepped:
            self._step = step - 1
            if self._opening and self._opening.step != self._step:
                self._opening = None
        elif step <= self._step:  # a rollback
            self._step = step - 1
            self._opening = None
            if self._instruments:
                self._instruments.forget()
        self._has_stepped = True

        self._stride = step - self._step
        self._is_read = self._is_due(step)
        self._step = step
        self.see_metrics(step, row)
        return self._check(is_last=step == self._options.last_step) if self._is_read else []

    def wants_sample(self, alerts: list[Alert]) -> bool:
        """Whether these alerts get a full sample. Weights that are not finite have no spectra."""
        if not self._samples_left or all(alert.kind == "non-finite" for alert in alerts):
            return False
        self._samples_left -= 1
        return True

    def prepare(self) -> None:
        """Get ready for the next step. A job that counts in strides is expected to go on so."""
        if self._instruments:
            step = self._step + self._stride
            with self._guarded():
                self._instruments.prepare(step, self._is_due(step))

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For passes that are rg's own, and not the job's."""
        return self._instruments.paused() if self._instruments else contextlib.nullcontext()

    def finish(self) -> list[Alert]:
        """Read the weights that the job ends with, unless that has been done."""
        if self._is_read:
            return []
        self._is_read = True
        if self._instruments:
            with self._guarded():
                self._instruments.prepare(self._step, is_read=False)
        return self._check(is_last=True)

    def close(self) -> None:
        self._hook.remove()
        if self._instruments:
            self._instruments.close()
            self._instruments = None

    def _is_due(self, step: int) -> bool:
        """Step 1 is read too, so that rules know how the job began."""
        if step in (1, self._options.last_step):
            return True
        return step // self._every > self._step // self._every

    def _check(self, is_last: bool) -> list[Alert]:
        checkup = Checkup(opening=self._opening, is_last=is_last)
        self._opening = None
        if self._instruments:
            with self._guarded(), default_settings():
                reading = self._instruments.read(self._step)
                gaps = list(self._instruments.gaps.values())
                checkup = attrs.evolve(checkup, reading=reading, gaps=gaps)
        if self._failure:
            checkup = attrs.evolve(checkup, gaps=[self._failure])
        return self._session.judge(checkup)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            show_traceback(error)
            self._failure = f"The job's health is no longer watched: {describe(error)}"
            self.close()


def _on_optimizer_step(watcher: Watcher) -> Any:
    """Show it every optimizer that is about to step, for as long as the job holds on to it."""
    reference = weakref.ref(watcher)

    def hook(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # what follows would break the job's graph
            return None
        alive = reference()
        if alive is None or not alive.is_armed:
            return None

        # With a closure, as under Lightning, this step's gradients exist only once that has run.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _watched(kwargs["closure"], alive, optimizer)}
        if len(args) == 2 and callable(args[1]):  # the first is the optimizer
            return (args[0], _watched(args[1], alive, optimizer)), kwargs
        alive.see_optimizer(optimizer)
        return None

    handle = register_optimizer_step_pre_hook(hook)
    weakref.finalize(watcher, handle.remove)
    return handle


def _watched(closure: Callable[..., Any], watcher: Watcher, optimizer: Any) -> Callable[..., Any]:
    """The closure, but it also shows the watcher the gradients that it has made."""

    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        watcher.see_optimizer(optimizer)
        return loss

    return run
