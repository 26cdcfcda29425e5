"""Watches live weights: captures them, and hands them to the analysis."""

import functools
from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from ..analysis.pool import Job
from ..analysis.rows import Sample
from ..base.console import finite_json
from ..plugin.analysis import SampledFit, Unavailable
from ..plugin.weights import GRADIENT, Tensors
from ..sources.captured import Captured
from ..sources.live import LiveWeights, Snapshot
from ..sources.source import Measurement, measurements
from .capture_plan import CapturePlan
from .writer import RunWriter

MAX_WAITING_BYTES = 2**26
MAX_WAITING_STEPS = 32


class Observer:
    """Keeps a copy of each step's weights for as long as a lag needs it."""

    def __init__(self, writer: RunWriter, plan: CapturePlan, tensors: Tensors) -> None:
        self._writer, self.plan = writer, plan
        self._live = LiveWeights(tensors, plan.dtype)
        self._kept: dict[int, Snapshot] = {}
        self._waiting: list[tuple[int, list[Job]]] = []
        self._waiting_bytes = 0

    def wants(self, step: int) -> bool:
        return self.plan.stores(step) or self.plan.sampling.needs(step)

    def observe(
        self,
        step: int,
        published: Snapshot | None = None,
        failures: Mapping[str, str] | None = None,
    ) -> None:
        """`published` has the tensors that go with the matrices, from `copy`.

        `failures` has the error of each kind of tensor, such as "momentum", whose publisher raised.
        """
        plan, sampling, sink = self.plan, self.plan.sampling, self._writer.sink
        stored = plan.captured if plan.stores(step) else []
        analysed = plan.analysed if sampling.needs(step) else []
        with self._writer.stopwatch.phase("capture"):
            copies, others = self._live.copy([*stored, *analysed]), dict(published or {})
            if GRADIENT in plan.published and sampling.samples(step):
                others |= self._live.copy_gradients(analysed)
            if stored and sink:
                sink.append(step, {n: copies[n] for m in stored for n in m.captured_as} | others)
        if analysed:
            self._kept[step] = {n: copies[n] for m in analysed for n in m.captured_as} | others
            if sampling.samples(step):
                self._enqueue(step, failures or {})
        self._kept = {at: x for at, x in self._kept.items() if sampling.needed_after(at, step)}

    def copy(self, tensor: Tensor) -> Tensor:
        """As it would be captured."""
        return self._live.copy_tensor(tensor)

    def latest_fit(self, matrix: str, spectrum: str) -> SampledFit | None:
        self._submit(wait=True)
        row = self._writer.results.latest(matrix, spectrum)
        if row is None:
            return None
        columns = finite_json(row.flat())  # as it would be read back after a resume
        return SampledFit(**attrs.asdict(row.fit), step=row.step, columns=columns)

    def commit(self) -> dict[str, int]:
        """As `RunWriter.commit`, with all that was observed."""
        self._submit(wait=False)
        return self._writer.commit()

    def state_dict(self) -> dict[int, Snapshot]:
        return self._kept

    def load_state_dict(self, state: dict[int, Snapshot], step: int) -> None:
        """Captures make up for what a changed analysis needs and the checkpoint lacks."""
        self._kept, sink = state, self._writer.sink
        names = [name for matrix in self.plan.analysed for name in matrix.captured_as]
        for at, held in (sink.contents() if sink else {}).items():
            if sink and self.plan.sampling.needed_after(at, step):
                kept = state.setdefault(at, {})
                kept |= {n: sink.read(at, n) for n in names if n in held and n not in kept}

    def _enqueue(self, step: int, failures: Mapping[str, str]) -> None:
        writer, kept = self._writer, dict(self._kept)
        source = Captured(
            range(step + 1), self.plan.analysed, kept, lambda at, name: kept[at][name]
        )
        jobs = [
            Job(each.matrix.entries, functools.partial(_samples, each, failures))
            for each in measurements(source, writer.pipeline, step)
        ]
        self._waiting.append((step, jobs))
        self._waiting_bytes += sum(x.nbytes for each in kept.values() for x in each.values())
        # On the CPU, training and analysis would fight over the cores, so they take turns.
        if writer.gpus or writer.manifest.launch.device != "cpu":
            self._submit(wait=False)
        elif self._waiting_bytes > MAX_WAITING_BYTES or len(self._waiting) >= MAX_WAITING_STEPS:
            self._submit(wait=True)

    def _submit(self, wait: bool) -> None:
        with self._writer.stopwatch.phase("analysis"):
            while self._waiting:
                self._writer.pool.submit(*self._waiting.pop(0))
            if wait:
                self._writer.pool.drain()
        self._waiting_bytes = 0


def _samples(
    measurement: Measurement, failures: Mapping[str, str], device: torch.device
) -> list[Sample]:
    """A tensor that is missing because its publisher has failed makes its rows errors."""
    samples = measurement.samples(device)
    for sample in samples:
        tensor = measurement.pipeline.published.get(sample.spectrum)
        if tensor is None or tensor not in failures:
            continue
        if measurement.source.published(measurement.step, measurement.matrix, tensor) is None:
            sample.values = Unavailable("error", failures[tensor])
    return samples
