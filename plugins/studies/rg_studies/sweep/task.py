"""One run of a sweep, as a worker or a cluster job does it."""

import contextlib
import os
from pathlib import Path
from typing import Any, TextIO

import attrs

from rgcore import note, open_run, write_bytes
from rgcore.base.console import Row
from rgcore.base.errors import explain
from rgcore.base.process import tune_process
from rgcore.seams.runs import is_run, latest_metrics
from rgcore.seams.specs import Draft, Registry, Spec, request_stop, train


@attrs.frozen
class Progress:
    """How far a run has come, and its latest scores."""

    step: int = 0
    steps: int | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None


@attrs.frozen
class TaskState:
    """How one run of a sweep stands."""

    arm: str
    seed: int
    folder: Path
    status: str
    progress: Progress | None  # None before the run has a folder
    error: str | None

    def row(self) -> Row:
        """As `rg sweep --json` prints it."""
        row: Row = {"arm": self.arm, "seed": self.seed, "status": self.status}
        if self.progress:
            row |= attrs.asdict(self.progress)
        if self.error is not None:
            row["error"] = self.error
        return row | {"run": self.folder}


@attrs.frozen
class SweepTask:
    """One arm on one seed. Executors know it as a `Task`."""

    arm: str
    seed: int
    folder: Path
    table: dict[str, Any] = attrs.field(factory=dict, eq=False)  # its whole spec
    allow_changed_code: bool = attrs.field(default=False, eq=False)

    @property
    def name(self) -> str:
        return f"{self.arm}/{self.seed}"

    @property
    def error_file(self) -> Path:
        """A run can fail before it has a folder to say so in."""
        return self.folder.with_suffix(".error")

    @property
    def log_file(self) -> Path:
        return self.folder.with_suffix(".log")

    def open_log(self) -> TextIO:
        """To append to. Each line is written at once, so that a process that dies loses none."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return self.log_file.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")

    def execute(self, threads: int, slot: int = 0) -> None:
        tune_process()
        with self.open_log() as log, contextlib.redirect_stderr(log):
            try:
                self._train(threads, slot)
            except Exception as error:
                message = str(explain(error))
                if os.environ.get("RANK", "0") == "0":
                    self.fail(message)
                else:
                    note(message)  # only the first rank writes to the sweep's folder

    def _train(self, threads: int, slot: int) -> None:
        import torch

        settings = self.table["train"]
        changes: dict[str, Any] = {"train.threads": settings.get("threads", threads)}
        is_alone = os.environ.get("WORLD_SIZE", "1") == "1"  # ranks choose their own GPUs
        if is_alone and settings["device"] in ("auto", "cuda") and torch.cuda.is_available():
            changes["train.device"] = f"cuda:{slot % torch.cuda.device_count()}"

        registry = Registry.discover()
        spec = Draft(self.table, "").override(changes).check(Spec, registry)
        train(spec, self.folder, registry, allow_changed_code=self.allow_changed_code)

    def stop(self) -> None:
        request_stop()

    def status(self) -> str:
        return self.state().status

    def fail(self, message: str) -> None:
        note(message)
        with contextlib.suppress(OSError):  # the disk may be full
            write_bytes(self.error_file, message.encode())

    def error(self) -> str | None:
        """Why the latest attempt failed, if it did."""
        if not self.error_file.exists():
            return None
        return self.error_file.read_text(encoding="utf-8")

    def state(self) -> TaskState:
        """Reads how the run stands now. Any process may call this."""
        status = "missing"
        progress = None
        if is_run(self.folder):
            run = open_run(self.folder)
            manifest = run.record
            latest = latest_metrics(run)
            status = manifest.status
            progress = Progress(
                step=max(manifest.step, latest.get("step", 0)),
                steps=manifest.steps,
                val_loss=latest.get("val_loss"),
                val_accuracy=latest.get("val_accuracy"),
            )

        error = self.error()
        if error is not None:
            status = "failed"
        return TaskState(self.arm, self.seed, self.folder, status, progress, error)
