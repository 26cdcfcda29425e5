"""Watches live weights: captures them, and hands them to the analysis. It never changes them."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..analysis.analyzer import Analyzer, Job, measure_stored
from ..analysis.method import Method
from ..analysis.sampling import GRADIENT
from ..base.stopwatch import Stopwatch
from ..plugin.analysis import Sink
from ..store.analyses import StoredAnalysis
from .capture_plan import CapturePlan

MAX_WAITING_BYTES = 2**26
MAX_WAITING_STEPS = 32
Snapshot = dict[str, Tensor]


class Observer:
    def __init__(
        self,
        plan: CapturePlan,
        method: Method,
        sink: Sink | None,
        results: StoredAnalysis,
        analyzer: Analyzer,
        stopwatch: Stopwatch,
    ) -> None:
        self.plan, self._method, self._sink = plan, method, sink
        self._results, self._analyzer, self._stopwatch = results, analyzer, stopwatch
        self._kept: dict[int, Snapshot] = {}
        self._waiting: list[tuple[int, list[Job]]] = []
        self._waiting_bytes = 0

    def wants(self, step: int) -> bool:
        return self.plan.stores(step) or self.plan.sampling.needs(step)

    def observe(self, step: int, parameters: Mapping[str, Tensor], store: bool = True) -> None:
        plan, sampling = self.plan, self.plan.sampling
        stored = _tensor_names(plan.captured) if store and plan.stores(step) else []
        analysed = _tensor_names(plan.analysed) if sampling.needs(step) else []
        with self._stopwatch.phase("capture"):
            sources = {name: parameters[name] for name in (*stored, *analysed)}
            gradients = {}
            if sampling.gradient_spectra and sampling.samples(step):
                gradients = {
                    matrix.name + GRADIENT: gradient
                    for matrix in plan.analysed
                    if not matrix.factors and (gradient := parameters[matrix.name].grad) is not None
                }
            copies = {
                # In two moves: MPS cannot make float64.
                name: tensor.detach()
                .to("cpu", copy=True)
                .to(plan.dtype or tensor.dtype)
                .contiguous()
                for name, tensor in (sources | gradients).items()
            }
            if stored and self._sink:
                self._sink.append(step, {name: copies[name] for name in (*stored, *gradients)})
        if analysed:
            self._kept[step] = {name: copies[name] for name in (*analysed, *gradients)}
        if sampling.samples(step) and analysed:
            self._enqueue(step, on_cpu=all(tensor.is_cpu for tensor in sources.values()))
        self._kept = {
            at: kept for at, kept in self._kept.items() if sampling.needed_after(at, step)
        }

    def latest_row(self, matrix: str, spectrum: str) -> dict[str, Any] | None:
        self._finish_analysis()
        return self._results.latest(matrix, spectrum)

    def commit(self) -> None:
        """Return once all that was observed is on disk."""
        self._finish_analysis()
        if self._sink:
            with self._stopwatch.phase("capture"):
                self._sink.commit()

    def state_dict(self) -> dict[int, Snapshot]:
        return self._kept

    def load_state_dict(self, state: dict[int, Snapshot], step: int) -> None:
        """Captures make up for what a changed analysis needs and the checkpoint lacks."""
        self._kept = state
        names = _tensor_names(self.plan.analysed)
        for at, held in (self._sink.contents() if self._sink else {}).items():
            if self._sink and self.plan.sampling.needed_after(at, step):
                kept = state.setdefault(at, {})
                kept |= {n: self._sink.read(at, n) for n in names if n in held and n not in kept}

    def _enqueue(self, step: int, on_cpu: bool) -> None:
        references = self.plan.sampling.references(step)
        steps = {step, *references.values()}
        snapshots = {at: snapshot for at, snapshot in self._kept.items() if at in steps}

        def read(at: int, name: str) -> Tensor:
            return snapshots[at][name]

        jobs = []
        for matrix in self.plan.analysed:
            possible = {
                label: at
                for label, at in references.items()
                if at is None or matrix.tensors[0] in snapshots.get(at, ())
            }
            has_gradient = matrix.name + GRADIENT in snapshots[step]
            arguments = (self._method, step, matrix, possible, matrix.narrowing(read), has_gradient)
            jobs.append(Job(matrix.entries, functools.partial(measure_stored, *arguments)))
        self._waiting.append((step, jobs))
        self._waiting_bytes += sum(t.nbytes for s in snapshots.values() for t in s.values())
        # On the CPU, training and analysis would fight over the cores, so they take turns.
        if not on_cpu:
            self._submit()
        elif self._waiting_bytes > MAX_WAITING_BYTES or len(self._waiting) >= MAX_WAITING_STEPS:
            self._finish_analysis()

    def _submit(self) -> None:
        with self._stopwatch.phase("analysis"):
            while self._waiting:
                self._analyzer.submit(*self._waiting.pop(0))
        self._waiting_bytes = 0

    def _finish_analysis(self) -> None:
        self._submit()
        with self._stopwatch.phase("analysis"):
            self._analyzer.drain()


def _tensor_names(matrices: Any) -> list[str]:
    return list(dict.fromkeys(name for matrix in matrices for name in matrix.tensors))
