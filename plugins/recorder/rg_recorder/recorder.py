"""Writes a run folder from inside someone else's training loop."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import nn

from rgcore.base.console import Row, note
from rgcore.base.errors import InputError, describe
from rgcore.base.files import user_path
from rgcore.kernels.isolation import default_settings
from rgcore.spec.keywords import Trackers
from rgcore.store.folder import RunFolder
from rgcore.store.run import Run
from rgcore.writing.capture_plan import LARGE_CAPTURE

from .metric_rows import checked_metrics
from .missing_run import MissingRun
from .preparation import Arguments
from .recorder_defaults import Request
from .team import meet
from .team_weights import shard_holders
from .teamwork import Teamwork


class Recorder:
    """Records a model from inside its training loop, on one rank or on all of them alike.

    Use it in a `with` block, and call `step()` after each `optimizer.step()`. Bad arguments raise
    `InputError`. Any other failure stops the recording with a warning, and the job goes on.

    `resume` continues this job's recording, and sets another job's aside. `start` is the step that
    the model is at now, and `last_step` the one that the job will end at. Given the `optimizer`,
    16-bit weights are read from its float32 masters. `capture` is a [capture] table, or "none".
    `layouts` and `split` are as for `inspect`. Other keywords are those of [analysis].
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
        layouts: Mapping[str, str] | None = None,
        split: bool = False,
        **analysis: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"A recorder needs a torch module, not a {type(model).__name__}.")
        self._path, self._is_closed = user_path(out), False
        self._work: Teamwork | None = None
        self._error: str | None = None
        self._has_written = False  # whether the folder holds this job's recording
        start = None if start is None else _step_number("start", start)
        self._steps = start or 0
        given = Arguments(
            model=model,
            out=self._path,
            request=Request(analysis, capture, trackers, seed),
            optimizer=optimizer,
            layouts=layouts,
            split=split,
            overwrite=overwrite,
            resume=resume,
            start=start,
            last_step=None if last_step is None else _step_number("last_step", last_step),
            room=math.inf if allow_large_capture else LARGE_CAPTURE,
        )
        with self._contained(passing=InputError), default_settings():
            if team := meet(str(self._path), shard_holders(model)):
                self._work, self._path = Teamwork(team), user_path(team.broadcast(self._path))
                self._work.open(given)
                self._steps = self._work.steps

    @property
    def steps(self) -> int:
        """The number of the latest step. After a resume, at first where the job seems to be."""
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
        work = self._work
        if work is None:
            return
        with self._contained():
            if work.needs_placing(number):
                with default_settings():
                    number = work.place(number, is_counted=step is not None)
                self._steps = number
            if work.advance(number, row):
                with default_settings():
                    work.observe()

    def log(self, **metrics: Any) -> None:
        """Add columns, such as val_loss, to the latest step's row. Rank 0 may call it alone."""
        if (step := metrics.pop("step", self._steps)) != self._steps:
            raise InputError(f"This is step {self._steps} of the recorder, not step {step}.")
        row = self._checked(metrics)
        if self._work:
            with self._contained():
                self._work.log(row)

    def commit(self) -> None:
        """Put all metrics on disk, as before a checkpoint. Rank 0 may call it alone."""
        if self._work:
            with self._contained():
                self._work.commit()

    def close(self, error: BaseException | None = None) -> Run:
        """Sample the last step, and write the tables and the report.

        With the `error` that has ended the job, it samples nothing and waits for no other rank.
        """
        self._is_closed = True
        if error is not None:
            self._abandon(error, is_the_jobs=True)
        elif work := self._work:
            with self._contained(), default_settings():
                work.finish()
                self._has_written = work.has_written
                self._work = None
        if self._error and not self._has_written:
            return MissingRun(self._path, self._error)
        return Run(RunFolder(self._path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _checked(self, metrics: Mapping[str, Any]) -> Row:
        if self._is_closed:
            raise InputError("This recorder is closed.")
        return checked_metrics(metrics)

    @contextlib.contextmanager
    def _contained(self, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """A failure within ends the recording, and reaches the job only if it is `passing`."""
        try:
            yield
            if self._work and (problem := self._work.team.problem):
                if self._work.team.size == 1:
                    raise problem
                self._warn(problem)  # the other ranks hear of it when they next meet
        except BaseException as error:
            reaches_job = isinstance(error, passing) or not isinstance(error, Exception)
            if reaches_job:
                self._error = describe(error)
            else:
                self._warn(error)
            self._abandon(error, is_the_jobs=False)
            if reaches_job:
                raise

    def _abandon(self, error: BaseException, is_the_jobs: bool) -> None:
        work = self._work
        self._work = None
        if work:
            self._has_written = work.has_written
        try:
            if work:
                with default_settings():
                    work.abandon(error, is_the_jobs)
        except Exception as failure:
            self._warn(failure)

    def _warn(self, error: BaseException) -> None:
        if self._error is None:
            self._error = describe(error)
            if self._work is None or self._work.team.leads or self._work.team.problem:
                with contextlib.suppress(OSError):  # its log may be on the full disk
                    note(
                        f"Warning: the recording in {self._path} has stopped at step "
                        f"{self._steps}, and the job goes on: {self._error}"
                    )


def _step_number(name: str, value: Any) -> int:
    number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and 0 <= number < 2**53 and number == int(number)):
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    return int(number)
