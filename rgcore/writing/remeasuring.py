"""Finds the samples for a new analysis of a stored run.

Each row, which is one spectrum of one matrix at one step, comes from the first of these that holds:

1. A stored spectrum, if only the settings of the fit have changed.
2. The captured weights, which are measured again.
3. A stored spectrum that the new settings would make too.
4. Nothing. The row is left out where a gap is to be expected, and otherwise the whole is refused.

A spectrum that needs the model is costly, and its code may need the user's trust. So a stored one
is always used, if it is sound. Otherwise it is measured on the captured state.
"""

import contextlib
import functools
from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import attrs
import torch
from torch import Tensor

from ..analysis.limits import analysed_matrices
from ..analysis.pool import CPU, Job
from ..analysis.probed import Place, ProbeError, model_spectra, places, probed_samples
from ..analysis.rows import Sample
from ..analysis.sampling import Sampling
from ..base.console import note, progress
from ..base.errors import DamagedError, InputError
from ..contracts.analysis import Sink, Unavailable
from ..contracts.probes import Probe
from ..sources.captured import Captured
from ..sources.source import Measurement, measurements
from ..spec.sections import CADENCE_KEYS
from ..spec.structure import code_of
from ..store.recipe import label_of, makes_same_spectra
from .stored_samples import EarlierAnalysis, StoredSample
from .writer import RunWriter


class ModelOfRun(Protocol):
    """Rebuilds a stored run's model from the state in its captures."""

    def is_among(self, names: set[str]) -> bool:
        """Whether the captures of a step, which have these names, hold the state."""

    def probe(self, step: int, sink: Sink, device: torch.device) -> AbstractContextManager[Probe]:
        """The model as it was at that step."""


class Remeasuring:
    """Reads the run in `writer`'s folder, for the analysis in `writer`'s spec."""

    def __init__(
        self, writer: RunWriter, skip_damaged: bool, allow_gaps: bool, model: ModelOfRun | None
    ) -> None:
        self._model = model
        self._device = writer.gpus[0] if writer.gpus else CPU
        self._folder = writer.folder
        self._manifest = writer.manifest
        self._pipeline = writer.pipeline
        self._sink = writer.sink
        self._record = writer.record
        self._skip_damaged = skip_damaged

        # What the run has stored of earlier analyses.
        stored = list(self._folder.analyses(self._manifest.analysis).values())
        analysis = writer.spec.analysis
        code = code_of(*analysis.spectra, *analysis.nulls, *analysis.metrics)
        wanted = self._record.settings
        probed = [chosen.label for chosen, _ in model_spectra(self._pipeline)]
        self._earlier = [EarlierAnalysis(each, wanted, code, probed) for each in stored]
        self._current = self._folder.analysis(self._manifest.analysis)
        analysed_steps = {line["step"] for each in stored for line in each.journal}

        # How the new settings differ. With nothing changed at all, the point is to measure again.
        current = self._current.record.settings
        same_spectra = makes_same_spectra(current, wanted)
        self._only_refit = same_spectra and current != wanted
        # Gaps that the current analysis has too are no reason to refuse.
        self._allow_gaps = allow_gaps or same_spectra

        # What it has captured of the weights.
        captures: dict[int, set[str]] = {}  # the names at each step
        if self._sink:
            captures = {step: set(names) for step, names in self._sink.contents().items()}
        self._captures = captures
        known_steps = analysed_steps | captures.keys()
        last_step = max(known_steps, default=0)
        self._captured_until = last_step
        if captures and self._manifest.status == "running":
            # Captures are written in the background, so a live or crashed run's fits may be ahead.
            self._captured_until = max(captures)

        # The steps to analyse, and those that a lag counts.
        timeline: Sequence[int]
        if self._manifest.has_cadence:
            self._steps = self._sampled_steps(known_steps)
            timeline = range(last_step + 1)
        else:
            self._steps = sorted(analysed_steps)
            # The first sources have no rows if every spectrum has a lag. Negative steps stand in.
            without_rows = len(self._manifest.sources) - len(analysed_steps)
            timeline = [*range(-without_rows, 0), *self._steps]
        by_name = {matrix.name: matrix for matrix in self._manifest.matrices}
        matrices = analysed_matrices(self._pipeline, by_name)
        self._source = Captured(timeline, matrices, captures, self._read_capture)

        # What is learnt on the way.
        self._gaps = 0
        self._stale_code: dict[str, str] = {}

    def write(self, writer: RunWriter, number: int) -> None:
        """Store the new analysis under that number, in this writer's folder."""
        writer.results = writer.folder.new_analysis(number, self._record)
        with progress("analysis", len(self._steps)) as advance:
            for done, step in enumerate(self._steps):
                writer.pool.submit(step, self._jobs(step))
                advance(done)
            writer.pool.drain()

        is_inspection = self._manifest.kind == "inspection"
        if is_inspection and not any(writer.results.rows()) and any(self._current.rows()):
            raise InputError(
                f"{self._folder.path} holds no weights, and none of its stored spectra match these "
                "settings. Run rg inspect again to get other spectra. The earlier results stand."
            )
        if self._gaps and self._manifest.has_cadence:
            note(f"{self._gaps:,} rows are left out: the run holds no weights or spectra for them.")
        if self._stale_code:
            code = self._record.code | self._stale_code
            writer.results.write_record(attrs.evolve(self._record, code=code))
            note(
                f"The code of {', '.join(self._stale_code)} has changed, but the run holds no "
                "weights to build its spectra from. These fits are of the earlier code's spectra."
            )

    def _read_capture(self, step: int, name: str) -> Tensor:
        assert self._sink  # without one, the source holds nothing to ask for
        return self._sink.read(step, name)

    def _sampled_steps(self, known: set[int]) -> list[int]:
        """The steps that the new cadence samples. `known` have weights or spectra."""
        manifest = self._manifest
        sampling = Sampling.of(self._pipeline, manifest.steps, manifest.steps_per_epoch)
        planned = set(sampling.steps(max(known, default=0)))
        if not manifest.may_skip_steps:
            if 0 not in known:  # releases up to 0.2.0 did not sample step 0
                planned.discard(0)
            return sorted(planned)

        # A job may begin late, or pass over steps. The next step was then sampled in their place.
        was = self._current.record.settings
        now = self._record.settings
        if all(was.get(key) == now.get(key) for key in CADENCE_KEYS):
            sampled_before = {line["step"] for line in self._current.journal}
            return sorted((planned & known) | sampled_before)
        first = min(known, default=0)
        return sorted(step for step in planned if step >= first)

    def _jobs(self, step: int) -> Iterator[Job]:
        """One job for each matrix."""
        stored = {}
        for analysis in reversed(self._earlier):  # oldest first, so that the newest wins
            for sample in analysis.at(step):
                stored[sample.row.matrix, sample.row.spectrum] = sample
        for measurement in measurements(self._source, self._pipeline, step):
            yield self._job(measurement, stored)
        probed = self._probed(step, stored)
        if probed:
            yield Job(0, lambda device: probed)

    def _probed(self, step: int, stored: dict[Place, StoredSample]) -> list[Sample]:
        """The step's samples of the spectra that need the model."""
        wanted = places(self._pipeline, step, self._source.analysed)
        names = self._captures.get(step, set())
        has_state = self._model is not None and self._model.is_among(names)

        samples = {}
        for place in wanted:
            found = stored.get(place)
            is_sound = found and not found.stale_code and found.row.fit.status != "error"
            if found and (is_sound or not has_state):
                samples[place] = found.load(self._record.settings)
                self._stale_code |= found.stale_code
            elif not has_state:
                self._lack_state(step, label=place[1])
        if has_state:
            for sample in self._probe_state(step, skip=samples):
                samples[sample.matrix, sample.spectrum] = sample
        return [samples[place] for place in wanted if place in samples]

    def _probe_state(self, step: int, skip: Container[Place]) -> list[Sample]:
        @contextlib.contextmanager
        def open_probe() -> Iterator[Probe]:
            assert self._model
            assert self._sink
            try:
                with self._model.probe(step, self._sink, self._device) as probe:
                    yield probe
            except DamagedError as error:
                raise ProbeError(self._damage(error)) from error

        return probed_samples(self._pipeline, step, self._source.analysed, open_probe, skip)

    def _lack_state(self, step: int, label: str) -> None:
        """Count a model spectrum's row as a gap, or refuse the analysis."""
        was_recorded = self._manifest.may_skip_steps and self._is_unchanged(label)
        if self._allow_gaps or was_recorded or step > self._captured_until:
            self._gaps += 1
            return
        advice = "Train with capture.state = true, or with this spectrum in analysis.spectra."
        if self._manifest.kind != "training":
            advice = "Ask for it where the model is live: the recorder and inspect take probe=."
        raise InputError(
            f"{label} needs the whole model as it was at step {step}, which {self._folder.path} "
            f"did not capture. {advice} The earlier results stand."
        )

    def _job(self, measurement: Measurement, stored: dict[tuple[str, str], StoredSample]) -> Job:
        """Sort the matrix's spectra into those to measure, those to reuse, and gaps."""
        matrix = measurement.matrix
        to_measure = {}
        reused = []
        for label in [*measurement.earlier, *measurement.missing]:
            found = stored.get((matrix.name, label))
            if self._should_measure(measurement, label, found):
                to_measure[label] = measurement.earlier[label]
            elif found:
                reused.append(found.load(self._record.settings))
                self._stale_code |= found.stale_code
            elif self._may_lack(measurement, label):
                self._gaps += 1
            else:
                raise InputError(
                    f"{label} of {matrix.name} at step {measurement.step} needs weights that "
                    f"{self._folder.path} did not capture, and no stored spectra match these "
                    "settings. The earlier results stand."
                )

        narrowed = attrs.evolve(measurement, earlier=to_measure)
        entries = matrix.entries if to_measure else 0
        return Job(entries, functools.partial(self._samples, narrowed, reused))

    def _should_measure(
        self, measurement: Measurement, label: str, found: StoredSample | None
    ) -> bool:
        if label not in measurement.earlier:  # the weights were not captured
            return False
        tensor = self._pipeline.published.get(label)
        if tensor and not self._source.has_published(measurement.step, measurement.matrix, tensor):
            return False
        stored_will_do = found is not None and self._only_refit and not found.stale_code
        return not stored_will_do

    def _may_lack(self, measurement: Measurement, label: str) -> bool:
        """Whether a row that cannot be made is left out, and not refused."""
        if self._allow_gaps or measurement.step > self._captured_until:
            return True
        return self._was_unforeseen(measurement, label)

    def _was_unforeseen(self, measurement: Measurement, label: str) -> bool:
        """Whether the run learnt of this sample too late to keep the step that its lag needs."""
        if not self._manifest.may_skip_steps or label not in measurement.missing:
            return False
        if not self._source.holds(measurement.step, measurement.matrix):
            return False
        if measurement.step == self._manifest.steps:  # the end may come unannounced
            return True
        return self._is_unchanged(label)

    def _is_unchanged(self, label: str) -> bool:
        """Whether the current analysis has this spectrum, with the same options."""
        recorded = self._current.record.settings["spectra"]
        unchanged = [each for each in self._record.settings["spectra"] if each in recorded]
        return label in map(label_of, unchanged)

    def _samples(
        self, measurement: Measurement, reused: list[Sample], device: torch.device
    ) -> list[Sample]:
        """All of a matrix's samples, in the spec's order. This runs in the pool."""
        order = list(self._pipeline.lags)
        samples = [*self._measured(measurement, device), *reused]
        return sorted(samples, key=lambda sample: order.index(sample.spectrum))

    def _measured(self, measurement: Measurement, device: torch.device) -> list[Sample]:
        if not measurement.earlier:
            return []
        try:
            return measurement.samples(device)
        except DamagedError as error:
            damage = self._damage(error)
            step = measurement.step
            name = measurement.matrix.name
            return [
                Sample(step, name, label, measurement.columns(label), damage)
                for label in measurement.earlier
            ]

    def _damage(self, error: DamagedError) -> Unavailable:
        """What a row says of a damaged capture. Unless those are skipped, it raises."""
        if not self._skip_damaged:
            advice = "The earlier results stand. --skip-damaged analyses the rest."
            raise DamagedError(f"{error} {advice}") from error
        return Unavailable("damaged", str(error))
