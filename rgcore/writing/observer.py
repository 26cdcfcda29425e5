"""Copies matrices out of a model that is being trained, and turns the copies into work.

The model's weights change at the next step, so a sample works on copies in main memory. A
spectrum with a lag, such as the update, also reads the copies of an earlier step. The observer
keeps each step's copies for as long as some later sample needs them.

`rg run` has one observer, and a recorder has one on each rank. An observer writes nothing.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import attrs
import torch
from torch import Tensor

from ..analysis.pipeline import Pipeline
from ..analysis.pool import Job
from ..analysis.probed import OpenProbe, errors_of, probed_samples
from ..analysis.rows import Sample
from ..analysis.sampling import Sampling
from ..contracts.analysis import Sink, Unavailable
from ..contracts.weights import GRADIENT, MatrixRef, Tensors
from ..kernels import devices
from ..sources.captured import Captured
from ..sources.source import Measurement, measurements
from ..spec.sections import AnalysisSpec
from .capture_plan import CapturePlan, tensor_names
from .headroom import Analysed, analyse_within_headroom

Snapshot = dict[str, Tensor]  # copies from one step, by the names that captures have


class Observer:
    """Reads a live model's `tensors`, and never changes them."""

    def __init__(self, plan: CapturePlan, pipeline: Pipeline, tensors: Tensors) -> None:
        self.plan = plan
        self.pipeline = pipeline
        self.matrices: Sequence[MatrixRef] = plan.analysed  # a rank may be given fewer
        self.kept: dict[int, Snapshot] = {}  # by step
        self._tensors = tensors
        self._probed: list[Sample] = []  # of the step that is being observed

    @classmethod
    def for_spec(
        cls,
        spec: AnalysisSpec,
        matrices: Mapping[str, MatrixRef],
        tensors: Tensors,
        last_step: int | None,
        home: torch.device,
    ) -> Self:
        """An observer of someone else's job, whose model is on the device `home`."""
        pipeline = Pipeline(spec.analysis, spec.seed)
        # The job's last step is only its own estimate, so no lag is refused for exceeding it.
        sampling = attrs.evolve(Sampling.of(pipeline, None, None), last=last_step)
        plan = CapturePlan.of(spec.capture, pipeline, sampling, matrices)
        devices.analysis_gpus(spec.analysis.device, home)  # refuses a device that is not there
        return cls(plan, pipeline, tensors)

    def wants(self, step: int) -> bool:
        """Whether the weights of this step are to be stored or analysed."""
        return self.plan.stores(step) or self.plan.sampling.needs(step)

    # Copying.

    def copy_matrices(self, matrices: Iterable[MatrixRef]) -> Snapshot:
        """Copy each matrix through its view: whole, or as its factors."""
        copies: Snapshot = {}
        for matrix in matrices:
            if all(name in copies for name in matrix.captured_as):
                continue
            weights = matrix.view.read(self._tensors)
            parts = [weights] if isinstance(weights, Tensor) else weights
            for name, part in zip(matrix.captured_as, parts, strict=True):
                copies[name] = self.copy(part)
        return copies

    def copy_gradients(self, matrices: Iterable[MatrixRef]) -> Snapshot:
        """Copy the gradients of those matrices that have one."""
        copies: Snapshot = {}
        for matrix in matrices:
            gradient = matrix.view.gradient(self._tensors)
            if gradient is not None:
                copies[matrix.published_as(GRADIENT)] = self.copy(gradient)
        return copies

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy in main memory, of the type that captures have."""
        # It is moved first and converted afterwards, because MPS cannot make float64.
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return copy.to(self.plan.dtype or tensor.dtype)

    # Keeping.

    def keep(self, step: int, copies: Snapshot) -> None:
        """Keep those of the copies that belong to this observer's matrices."""
        names = tensor_names(self.matrices)
        for tensor in sorted(self.plan.published):
            names += [matrix.published_as(tensor) for matrix in self.matrices]
        self.kept[step] = {name: copies[name] for name in names if name in copies}

    def kept_bytes(self) -> int:
        return sum(copy.nbytes for kept in self.kept.values() for copy in kept.values())

    def forget_unneeded(self, now: int) -> None:
        """Drop the steps that no sample after `now` reads."""
        is_needed = self.plan.sampling.needed_after
        self.kept = {step: kept for step, kept in self.kept.items() if is_needed(step, now)}

    def rewind(self, last: int) -> None:
        """Drop the steps after `last`."""
        self.kept = {step: kept for step, kept in self.kept.items() if step <= last}

    def state_dict(self) -> dict[int, Snapshot]:
        return self.kept

    def load_state_dict(self, state: dict[int, Snapshot], now: int, sink: Sink | None) -> None:
        """Go on from step `now`. A changed analysis takes what the state lacks from `sink`."""
        self.kept = state
        if sink is None:
            return
        for step, captured in sink.contents().items():
            if not self.plan.sampling.needed_after(step, now):
                continue
            kept = self.kept.setdefault(step, {})
            for name in tensor_names(self.matrices):
                if name in captured and name not in kept:
                    kept[name] = sink.read(step, name)

    # Analysing.

    def probe(self, step: int, open_probe: OpenProbe) -> list[str]:
        """Measure the spectra that need the live model now. The step's analysis then has them.

        Returns the reasons of any that have failed.
        """
        self._probed = probed_samples(self.pipeline, step, self.plan.analysed, open_probe)
        return errors_of(self._probed)

    def jobs(self, step: int, failures: Mapping[str, str]) -> list[Job]:
        """The analysis of a kept step, one job for each matrix, to be run at any later time.

        `failures` has the error of each kind of tensor, such as "momentum", whose publisher raised.
        """
        jobs = [
            Job(measurement.matrix.entries, functools.partial(_samples, measurement, failures))
            for measurement in self._measurements(step)
        ]
        probed = self._take_probed()
        if probed:
            jobs.append(Job(0, lambda device: probed))
        return jobs

    def analyse(self, step: int, home: torch.device) -> Analysed:
        """Analyse a kept step now, in the memory that a job on the device `home` leaves free."""
        analysed = analyse_within_headroom(self._measurements(step), self.pipeline, step, home)
        for sample in self._take_probed():
            analysed.results.append((sample, self.pipeline.fit(sample)))
        return analysed

    def _take_probed(self) -> list[Sample]:
        probed = self._probed
        self._probed = []
        return probed

    def _measurements(self, step: int) -> list[Measurement]:
        kept = dict(self.kept)  # a job may run after its steps have been forgotten here
        source = Captured(range(step + 1), self.matrices, kept, lambda at, name: kept[at][name])
        return list(measurements(source, self.pipeline, step))


def _samples(
    measurement: Measurement, failures: Mapping[str, str], device: torch.device
) -> list[Sample]:
    """The matrix's samples. Those whose tensor is missing because of a failure are errors."""
    samples = measurement.samples(device)
    for sample in samples:
        tensor = measurement.pipeline.published.get(sample.spectrum)
        if tensor is None or tensor not in failures:
            continue
        if measurement.source.published(measurement.step, measurement.matrix, tensor) is None:
            sample.values = Unavailable("error", failures[tensor])
    return samples
