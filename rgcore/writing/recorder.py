"""Writes a run folder from inside someone else's training loop."""

import contextlib
import os
import shutil
import time
from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from ..analysis.analyzer import Analyzer
from ..analysis.method import Method
from ..analysis.sampling import Sampling
from ..base.console import note
from ..base.errors import InputError, describe
from ..base.stopwatch import Stopwatch
from ..kernels.isolation import default_settings
from ..plugin.registry import Registry
from ..sources.formats import memory_entries
from ..sources.layouts import Checkpoint
from ..spec.keywords import analysis_spec
from ..spec.sections import AnalysisSpec
from ..spec.structure import code_of
from ..store.folder import RunFolder
from ..store.log import Log
from ..store.manifest import new_manifest
from ..store.run import Run
from ..store.weights import save_weights, weights_of
from .capture_plan import LARGE_CAPTURE, CapturePlan
from .inspect import SERIES_SPECTRA
from .observer import Observer
from .publish import publish

SECONDS_BETWEEN_GPU_COMMITS = 30
MAX_WAITING_ROWS = 100
DISK_RESERVE = 2**30  # left free for the loop's own checkpoints
NO_VALUE = ("", "-", "n/a", "na", "nan", "none", "null")


class Recorder:
    """Use it in a `with` block, and call `step()` after each `optimizer.step()`.

    Other keywords are those of [analysis]. `capture` is a [capture] table, or "none". Captures
    stop, and the analysis goes on, at 8 GiB or when the disk is nearly full.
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
        **analysis: Any,
    ) -> None:
        registry, self._model = Registry.discover(), model
        analysis = {"spectra": SERIES_SPECTRA} | analysis
        if isinstance(capture, str) and capture != "none" and "matrices" in analysis:
            names = analysis["matrices"]
            capture = {"use": capture, "matrices": [names] if isinstance(names, str) else names}
        spec = analysis_spec(analysis, seed, registry, capture)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        found = Checkpoint("model", memory_entries(parameters))
        if not found.matrices:
            raise InputError(f"This {type(model).__name__} holds no weight matrix.")
        self._names = {name: found.original_name(name) for name in found.matrices}
        method = Method(spec.analysis, spec.seed)
        plan = CapturePlan.of(spec.capture, method, Sampling.of(method, None, None), found.matrices)
        self._step_bytes = sum(m.entries for m in plan.captured) * getattr(
            plan.dtype, "itemsize", 0
        )
        self._room = float("inf") if allow_large_capture else LARGE_CAPTURE
        self._storing, self._closed, self._committed = True, False, time.monotonic()
        self._rows: list[dict[str, Any]] = []
        self._folder, self._stopwatch = RunFolder(out), Stopwatch()
        self._log, self.steps = Log(self._folder), 0
        self._device = next(iter(self._parameters().values())).device
        self._manifest = new_manifest("recording", spec, found.matrices, registry, self._device)
        with contextlib.ExitStack() as opened, default_settings():
            advice = "Pass overwrite=True, or choose another folder."
            opened.enter_context(self._folder.claimed(None if overwrite else advice))
            if self._folder.exists():
                with self._folder.rehearsal() as scratch, contextlib.ExitStack() as rehearsing:
                    self._begin(scratch, spec, method, plan, rehearsing)
                    self._observer.observe(0, self._parameters())
                    self._observer.commit()
            self._begin(self._folder, spec, method, plan, opened)
            for name, reason in found.skipped.items():
                self._log.add("skipped", {"step": 0, "tensor": name, "reason": reason})
            self._observe()
            self._opened = opened.pop_all()

    def _begin(
        self,
        folder: RunFolder,
        spec: AnalysisSpec,
        method: Method,
        plan: CapturePlan,
        opened: contextlib.ExitStack,
    ) -> None:
        self._sink = spec.capture.sink.build(folder.captures) if spec.capture.sink else None
        results = folder.begin(self._manifest, code_of(spec.analysis), self._sink)
        analyzer = opened.enter_context(Analyzer(method, results))
        self._observer = Observer(plan, method, self._sink, results, analyzer, self._stopwatch)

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
        if not self._closed:
            self._closed = True
            stopped = isinstance(error, KeyboardInterrupt | SystemExit)
            status = "complete" if error is None else "interrupted" if stopped else "failed"
            with self._opened, default_settings():
                self._write_rows(keep=0)
                self._manifest |= {"error": describe(error)} if error else {}
                self._commit()
                if self._sink:
                    self._sink.close()
                for path in self._folder.ledger.claim_vacant(["final.safetensors"]).values():
                    save_weights(path, weights_of(self._model), self.steps)
                publish(self._folder, status=status)
                self._folder.write_manifest(self._manifest | {"status": status})
        return Run(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _parameters(self) -> dict[str, Tensor]:
        # Looked up anew, since a loop may replace its parameters.
        return {name: self._model.get_parameter(path) for name, path in self._names.items()}

    def _observe(self) -> None:
        if not self._observer.wants(self.steps):
            return
        if self._storing and self._observer.plan.stores(self.steps):
            self._room -= self._step_bytes
            free = shutil.disk_usage(self._folder.path).free - self._step_bytes
            if self._room < 0 or free < DISK_RESERVE:
                self._storing = False
                cause = "they would pass 8 GiB" if self._room < 0 else "the disk is nearly full"
                message = f"Captures stop here, because {cause}. The analysis goes on."
                note(f"Step {self.steps}: {message}")
                self._log.add("events", {"step": self.steps, "event": "full", "message": message})
        self._observer.observe(self.steps, self._parameters(), store=self._storing)

    def _write_rows(self, keep: int) -> None:
        while len(self._rows) > keep:
            self._log.add("metrics", self._rows.pop(0))

    def _commit(self) -> None:
        self._write_rows(keep=1)  # `log` may still add to the last
        self._observer.commit()
        self._log.commit()
        self._manifest |= {"step": self.steps, "seconds": self._stopwatch.totals({})}
        self._folder.write_manifest(self._manifest)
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
