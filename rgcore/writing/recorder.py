"""Writes a run folder from inside someone else's training loop."""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from ..analysis.pipeline import Pipeline
from ..analysis.pool import CPU
from ..analysis.sampling import Sampling
from ..base.console import Row
from ..base.errors import InputError, describe
from ..kernels.isolation import default_settings
from ..plugin.registry import Registry
from ..sources.layouts import Layouts
from ..sources.modules import gathered, is_sharded, live_checkpoint
from ..spec.keywords import analysis_spec
from ..store.folder import RunFolder
from ..store.manifest import Launch, Manifest
from ..store.run import Run
from ..store.weights import save_weights, weights_of
from .capture_plan import LARGE_CAPTURE, CapturePlan
from .inspect import SERIES_SPECTRA, with_row_names
from .observer import Observer
from .writer import RunWriter, status_after

SECONDS_BETWEEN_GPU_COMMITS = 30
MAX_WAITING_ROWS = 100
DISK_RESERVE = 2**30  # left free for the loop's own checkpoints
NO_VALUE = ("", "-", "n/a", "na", "nan", "none", "null")


class Recorder:
    """Records a model from inside its training loop.

    Use it in a `with` block, and call `step()` after each `optimizer.step()`.
    Other keywords are those of [analysis]. `capture` is a [capture] table, or "none". Captures
    stop, and the analysis goes on, at 8 GiB or when the disk is nearly full. `layouts` and `split`
    are as for `inspect`.
    """

    def __init__(
        self,
        model: nn.Module,
        out: str | os.PathLike[str],
        *,
        capture: str | Mapping[str, Any] = "tensorstore",
        overwrite: bool = False,
        allow_large_capture: bool = False,
        seed: int = 1337,
        layouts: Mapping[str, str] | None = None,
        split: bool = False,
        **analysis: Any,
    ) -> None:
        registry, self._model = Registry.discover(), model
        analysis = {"spectra": SERIES_SPECTRA} | analysis
        if isinstance(capture, str) and capture != "none" and "matrices" in analysis:
            names = analysis["matrices"]
            capture = {"use": capture, "matrices": [names] if isinstance(names, str) else names}
        spec = analysis_spec(analysis, seed, registry, capture)
        if is_sharded(model):
            raise InputError(
                "This model is sharded over several ranks, and a recorder needs whole matrices. "
                "Call rgcore.inspect(model) on every rank instead, or inspect its checkpoints."
            )
        reading = Layouts(registry, layouts, split)
        (found,) = reading.find([live_checkpoint(model)])
        spec = with_row_names(spec, [found])
        if not found.matrices:
            raise InputError(f"This {type(model).__name__} holds no weight matrix.")
        self._device = next((parameter.device for parameter in model.parameters()), CPU)
        self._room = math.inf if allow_large_capture else LARGE_CAPTURE
        self._storing, self._closed, self._committed = True, False, time.monotonic()
        self._rows: list[Row] = []
        self.steps = 0
        with contextlib.ExitStack() as opened, default_settings():
            pipeline, tensors = Pipeline(spec.analysis, spec.seed), found.checkpoint.tensors
            plan = CapturePlan.of(
                spec.capture, pipeline, Sampling.of(pipeline, None, None), found.matrices
            )

            def rehearse(trial: RunWriter) -> None:
                Observer(trial, plan, tensors).observe(0)
                trial.commit()

            self._writer = writer = RunWriter(RunFolder(out), spec, pipeline, self._device)
            advice = "Pass overwrite=True, or choose another folder."
            opened.enter_context(writer.claimed(None if overwrite else advice))
            launch = Launch.now(spec, registry, self._device)
            manifest = Manifest.new("recording", spec, found.matrices.values(), launch)
            manifest.sources = [reading.source(found.checkpoint)] if layouts or split else []
            writer.begin(manifest, rehearse)
            for name, reason in found.skipped.items():
                writer.log.add("skipped", {"step": 0, "tensor": name, "reason": reason})
            self._observer = Observer(writer, plan, tensors)
            self._observe()
            self._opened = opened.pop_all()

    def step(self, **metrics: Any) -> None:
        """Count one update. Keywords become columns of metrics.csv."""
        row = self._checked(metrics, self.steps + 1)
        self.steps += 1
        if row:
            self._add(row)
        overdue = time.monotonic() - self._committed > SECONDS_BETWEEN_GPU_COMMITS
        if overdue or self._observer.wants(self.steps):
            with default_settings():
                self._observe()
                sampled = self._observer.plan.sampling.samples(self.steps)
                if overdue or (sampled and self._device.type == "cpu"):
                    self._commit()

    def log(self, **metrics: Any) -> None:
        """Add columns, such as val_loss, to the current step's row."""
        self._add(self._checked(metrics, self.steps))

    def _checked(self, metrics: Mapping[str, Any], step: int) -> dict[str, Any]:
        if self._closed:
            raise InputError("This recorder is closed.")
        if metrics.get("step", step) != step:
            raise InputError(f"This is step {step} of the recorder, not step {metrics['step']}.")
        return {key: _metric(key, value) for key, value in metrics.items()}

    def _add(self, row: dict[str, Any]) -> None:
        if not self._rows or self._rows[-1]["step"] != self.steps:
            if len(self._rows) > MAX_WAITING_ROWS:
                self._write_rows(keep=0)
            self._rows.append({"step": self.steps})
        self._rows[-1] |= row | {"step": self.steps}

    def close(self, error: BaseException | None = None) -> Run:
        """Finish the analysis, and write the tables and the report."""
        writer = self._writer
        if not self._closed:
            self._closed = True
            with self._opened, default_settings():
                self._write_rows(keep=0)
                writer.manifest.error = describe(error) if error else None
                self._commit()
                for path in writer.folder.ledger.claim_vacant(["final.safetensors"]).values():
                    save_weights(path, gathered(weights_of(self._model)), self.steps)
                writer.finish(status_after(error) if error else "complete")
        return Run(writer.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _observe(self) -> None:
        plan = self._observer.plan
        if self._storing and plan.dtype and plan.stores(self.steps):
            size = sum(matrix.entries for matrix in plan.captured) * plan.dtype.itemsize
            self._room -= size
            free = shutil.disk_usage(self._writer.folder.path).free - size
            if self._room < 0 or free < DISK_RESERVE:
                self._storing = False
                cause = "they would pass 8 GiB" if self._room < 0 else "the disk is nearly full"
                message = f"Captures stop here, because {cause}. The analysis goes on."
                self._writer.log.announce(self.steps, "full", message)
        self._observer.observe(self.steps, store=self._storing)

    def _write_rows(self, keep: int) -> None:
        while len(self._rows) > keep:
            self._writer.log.add("metrics", self._rows.pop(0))

    def _commit(self) -> None:
        self._write_rows(keep=1)  # `log` may still add to the last
        self._observer.commit()
        self._writer.save_manifest(step=self.steps)
        self._committed = time.monotonic()


def _metric(key: str, value: Any) -> Any:
    """A number, text, or None for a blank cell."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().clone()  # reading it now would make the loop wait for the GPU
    if getattr(value, "size", None) == 1:  # from numpy
        value = value.item()
    if isinstance(value, str) and value.strip().lower() in NO_VALUE:
        return None
    if not isinstance(value, int | float | str | None):
        raise InputError(f"The metric {key} must be one real number, text or None.")
    return value
