"""The recorder as a job sees it: it checks the job's calls, and contains rg's own failures."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from torch import distributed, nn

from rg_health.contract import Alert
from rg_health.settings import watch_settings
from rg_inspect.probes import ProbeArgument
from rgcore import Run
from rgcore.base.console import note
from rgcore.base.errors import InputError, describe
from rgcore.base.files import user_path
from rgcore.seams.specs import Trackers
from rgcore.seams.writer import LARGE_CAPTURE, RunFolder, default_settings

from .failures import MissingRun, show_traceback
from .metric_rows import Metrics, checked_metrics
from .optimizers import JobOptimizers
from .options import Options
from .planning import plan_recording
from .ranks.rendezvous import rendezvous
from .ranks.session import DistributedSession
from .ranks.weights import shard_holders
from .sampler import Sampler
from .session import Session
from .watching import Watcher


class Recorder:
    """Records a model from inside its training loop, on one rank or on all of them alike.

    Use it in a `with` block, and call `step()` after each `optimizer.step()`. Bad arguments raise
    `InputError`. Any other failure stops the recording with a warning, and the job goes on.

    `resume` continues this job's recording, and sets another job's aside. `start` is the step that
    the model is at now, and `last_step` the one that the job will end at. `optimizer` names the
    job's optimizers, which the recorder otherwise finds itself, for their float32 masters and
    evaluated weights. `capture` is a [capture] table, or "none". `layouts` and `split` are as for
    `inspect`. Other keywords are those of [analysis].

    `watch` is the number of steps between readings of the job's health, or a [watch] table; 0 is
    off. `on_alert` is called with each `Alert`, on every rank, at the end of that call to `step`.

    `probe()` returns the loss on a fixed batch, for spectra that need the model, such as "hessian".
    """

    def __init__(
        self,
        model: nn.Module,
        out: str | os.PathLike[str],
        *,
        resume: bool = False,
        overwrite: bool = False,
        start: int | None = None,
        last_step: int | None = None,
        optimizer: Any = None,
        trackers: Trackers = (),
        capture: str | Mapping[str, Any] = "tensorstore",
        allow_large_capture: bool = False,
        seed: int = 1337,
        probe: ProbeArgument = None,
        layouts: Mapping[str, str] | None = None,
        split: bool = False,
        watch: int | Mapping[str, Any] = 10,
        on_alert: Callable[[Alert], object] | None = None,
        **analysis: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"A recorder needs a torch module, not a {type(model).__name__}.")
        self._path = user_path(out)
        start = None if start is None else _step_number("start", start)
        last_step = None if last_step is None else _step_number("last_step", last_step)
        settings = watch_settings(watch)
        if on_alert is not None and not callable(on_alert):
            raise InputError(f"on_alert must be a function, not a {type(on_alert).__name__}.")
        if on_alert is not None and not settings.every:
            raise InputError("on_alert would never be called, since watch=0 turns alerts off.")
        self._on_alert = on_alert
        self._watcher: Watcher | None = None
        self._optimizers = JobOptimizers(optimizer)
        options = Options(
            model=model,
            out=self._path,
            resume=resume,
            overwrite=overwrite,
            start=start,
            last_step=last_step,
            optimizers=self._optimizers,
            trackers=trackers,
            capture=capture,
            max_capture_bytes=math.inf if allow_large_capture else LARGE_CAPTURE,
            seed=seed,
            probe=probe,
            layouts=layouts,
            split=split,
            watch=settings,
            analysis=analysis,
        )
        self._steps = options.start or 0
        self._session: Session | DistributedSession | None = None  # None once it has ended
        self._error: str | None = None
        self._is_closed = False
        self._has_written = False  # whether the ended session has left this job's recording

        with self._contained(passing=InputError), default_settings():
            self._session = self._new_session(options)
            if self._session:
                self._session.open()
                self._steps = self._session.position.step
                self._session.plan.inputs.expect(is_sampled=True)  # the step is not yet known
                if settings.every:
                    self._watcher = Watcher(options, self._session)

    @property
    def steps(self) -> int:
        """The latest step. Just after a resume, this is rg's estimate of the job's step."""
        return self._steps

    @property
    def error(self) -> str | None:
        """Why the recording has stopped, if it has."""
        return self._error

    def step(self, step: int | None = None, **metrics: Any) -> None:
        """Count one update. Keywords become columns of metrics.csv.

        `step` is the job's own count. If it goes back, what was recorded is set aside first.
        """
        number = self._steps + 1 if step is None else _step_number("step", step)
        row = self._checked(metrics)
        self._steps = number

        session = self._session
        if session is None:
            return
        alerts: list[Alert] = []
        with self._contained():
            if session.position.needs_seek(number):
                with default_settings():
                    session.seek(number, is_jobs_count=step is not None)
                if step is None:
                    self._steps = session.position.step + 1

            session.advance(self._steps, row)
            alerts = self._watch_and_observe(session, row)
        self._tell_job(alerts)

    def log(self, **metrics: Any) -> None:
        """Add columns, such as val_loss, to the latest step's row. Rank 0 may call it alone."""
        step = metrics.pop("step", self._steps)
        if step != self._steps:
            raise InputError(f"This is step {self._steps} of the recorder, not step {step}.")
        row = self._checked(metrics)
        if self._session:
            with self._contained():
                self._session.log(row)
                if self._watcher:
                    self._watcher.see_metrics(self._steps, row)

    def commit(self) -> None:
        """Put all metrics on disk, as before a checkpoint. Rank 0 may call it alone."""
        if self._session:
            with self._contained():
                self._session.commit()

    def close(self, error: BaseException | None = None) -> Run:
        """Sample the last step, and write the tables and the report.

        With the `error` that has ended the job, it samples nothing and waits for no other rank.
        """
        self._is_closed = True
        alerts = self._last_alerts(error)
        if error is not None:
            self._abandon(error, is_jobs_error=True)
        elif self._session:
            with self._contained(), default_settings():
                self._session.plan.inputs.expect(is_sampled=False)
                self._session.finish()
                self._has_written = self._session.position.has_written
                self._session = None
        self._optimizers.close()
        if error is None:
            self._tell_job(alerts)

        if self._error and not self._has_written:
            return MissingRun(self._path, self._error)
        return Run(RunFolder(self._path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _new_session(self, options: Options) -> Session | DistributedSession | None:
        """None if the other ranks record without this one."""
        if distributed.is_available() and distributed.is_initialized():
            group = rendezvous(str(options.out), shard_holders(options.model))
            if group is None:
                return None
            if group.size > 1:
                self._path = user_path(group.broadcast(options.out))
                return DistributedSession(options, group, on_failure=self._warn)

        plan = plan_recording(options)
        return Session(options, plan, Sampler(options.model, plan))

    def _watch_and_observe(
        self, session: Session | DistributedSession, row: Metrics
    ) -> list[Alert]:
        """Read the health and sample the weights, as far as either is due. Returns the alerts."""
        watcher = self._watcher
        alerts = watcher.after_step(self._steps, row) if watcher else []
        if watcher and not session.position.is_sampled and watcher.wants_sample(alerts):
            session.position.is_sampled = True
            session.position.needs_weights = True

        if session.position.needs_weights:
            with default_settings(), watcher.paused() if watcher else contextlib.nullcontext():
                session.observe()
        if watcher:
            watcher.prepare()
        sampling = session.plan.observer.plan.sampling
        session.plan.inputs.expect(sampling.samples(self._steps + 1))
        return alerts

    def _last_alerts(self, error: BaseException | None) -> list[Alert]:
        """End the watch. A job may have stopped for a NaN that no reading has met yet."""
        alerts = []
        other_ranks_may_be_gone = error is not None and not isinstance(self._session, Session)
        if self._watcher and not other_ranks_may_be_gone:
            with self._contained():
                alerts = self._watcher.finish()
        self._stop_watching()
        return alerts

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher = None

    def _tell_job(self, alerts: list[Alert]) -> None:
        """What `on_alert` raises is the job's own way to stop, so it is not contained."""
        if self._on_alert:
            for alert in alerts:
                self._on_alert(alert)

    def _checked(self, metrics: Mapping[str, Any]) -> Metrics:
        if self._is_closed:
            raise InputError("This recorder is closed.")
        return checked_metrics(metrics)

    @contextlib.contextmanager
    def _contained(self, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """End the recording if the block fails.

        The job sees the exception only if it is of the type `passing`, or an interrupt.
        """
        try:
            yield
        except BaseException as error:
            if isinstance(error, passing) or not isinstance(error, Exception):
                self._error = describe(error)
                self._abandon(error, is_jobs_error=False)
                raise
            show_traceback(error)
            self._warn(error)
            self._abandon(error, is_jobs_error=False)

    def _abandon(self, error: BaseException, is_jobs_error: bool) -> None:
        self._optimizers.close()
        self._stop_watching()
        session = self._session
        if session is None:
            return
        self._session = None
        if hasattr(session, "plan"):  # ranks that have failed to open have none
            session.plan.inputs.expect(is_sampled=False)
        self._has_written = session.position.has_written
        try:
            with default_settings():
                session.abandon(error, is_jobs_error)
        except Exception as failure:
            self._warn(failure)

    def _warn(self, error: BaseException) -> None:
        """Note the first failure, and tell the user of it."""
        if self._error is not None:
            return
        self._error = describe(error)
        if isinstance(self._session, DistributedSession) and not self._session.tells_user:
            return
        with contextlib.suppress(OSError):  # the job's log may be on the full disk
            note(
                f"Warning: the recording in {self._path} has stopped at step {self._steps}, "
                f"and the job goes on: {self._error}"
            )


def _step_number(name: str, value: Any) -> int:
    """The value as an int. It may be a whole float, or a tensor or array of one entry."""
    number = value
    if getattr(value, "shape", None) in ((), (1,)):
        number = value.item()
    is_real = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_real and 0 <= number < 2**53 and number == int(number)):
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    return int(number)
