"""One run of a sweep, as a worker or a cluster job does it."""

import contextlib
import os
from pathlib import Path
from typing import Any, TextIO

import attrs

from rgcore.base.console import note
from rgcore.base.errors import explain
from rgcore.base.files import write_bytes
from rgcore.base.process import tune_process
from rgcore.plugin.registry import Registry
from rgcore.spec.draft import Draft
from rgcore.spec.sections import Spec
from rgcore.store.folder import RunFolder
from rgcore.training import stopping
from rgcore.training.start import Permissions, start_on_every_rank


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
                is_leader = os.environ.get("RANK", "0") == "0"
                (self.fail if is_leader else note)(str(explain(error)))

    def _train(self, threads: int, slot: int) -> None:
        import torch

        train, registry = self.table["train"], Registry.discover()
        changes: dict[str, Any] = {"train.threads": train.get("threads", threads)}
        is_alone = os.environ.get("WORLD_SIZE", "1") == "1"  # ranks choose their own GPUs
        if is_alone and train["device"] in ("auto", "cuda") and torch.cuda.is_available():
            changes["train.device"] = f"cuda:{slot % torch.cuda.device_count()}"
        spec = Draft(self.table, "").override(changes).check(Spec, registry)
        allowed = Permissions(
            resume=True, allow_large_capture=True, allow_changed_code=self.allow_changed_code
        )
        start_on_every_rank(spec, RunFolder(self.folder), registry, allowed)

    def stop(self) -> None:
        stopping.requested.set()

    def status(self) -> str:
        return self.state()["status"]

    def fail(self, message: str) -> None:
        note(message)
        with contextlib.suppress(OSError):  # the disk may be full
            write_bytes(self.error_file, message.encode())

    def state(self) -> dict[str, Any]:
        """A row for the sweep's table."""
        run = RunFolder(self.folder)
        row: dict[str, Any] = {"arm": self.arm, "seed": self.seed, "status": "missing"}
        if run.exists():
            manifest, latest = run.manifest(), run.table("metrics").last() or {}
            step = max(manifest.step, latest.get("step", 0))
            row |= {"status": run.status(manifest), "step": step, "steps": manifest.steps}
            row |= {key: latest.get(key) for key in ("val_loss", "val_accuracy")}
        if self.error_file.exists():
            row |= {"status": "failed", "error": self.error_file.read_text(encoding="utf-8")}
        return row
