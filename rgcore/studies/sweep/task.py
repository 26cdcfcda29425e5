"""One run of a sweep, as a worker or a cluster job does it."""

import contextlib
import os
from pathlib import Path
from typing import Any

import attrs

from ...base.console import note
from ...base.errors import explain
from ...base.files import write_bytes
from ...plugin.registry import Registry
from ...spec.draft import Draft
from ...spec.sections import Spec
from ...store.folder import RunFolder
from ...training.start import Permissions, start


@attrs.frozen
class Task:
    """One arm on one seed."""

    arm: str
    seed: int
    folder: Path
    table: dict[str, Any] = attrs.field(factory=dict, eq=False)  # its whole spec
    allow_changed_code: bool = attrs.field(default=False, eq=False)

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def error_file(self) -> Path:
        """A run can fail before it has a folder to say so in."""
        return self.folder.with_suffix(".error")

    def execute(self, threads: int, slot: int = 0) -> None:
        """Never raises: how it went is on disk. `slot` picks a GPU, if there are several."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log, contextlib.redirect_stderr(log):
            try:
                import torch

                changes: dict[str, Any] = {
                    "train.threads": self.table["train"].get("threads", threads)
                }
                if self.table["train"]["device"] in ("auto", "cuda") and torch.cuda.is_available():
                    changes["train.device"] = f"cuda:{slot % torch.cuda.device_count()}"
                registry = Registry.discover()
                spec = Draft(self.table, "").override(changes).check(Spec, registry)
                allowed = Permissions(
                    resume=True,
                    allow_large_capture=True,
                    allow_changed_code=self.allow_changed_code,
                )
                start(spec, RunFolder(self.folder), registry, allowed)
            except Exception as error:
                self.fail(str(explain(error)))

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


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
