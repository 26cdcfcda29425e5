"""What an inspection checks before it starts, and the rows that it gives the writer."""

from collections import defaultdict
from collections.abc import Iterator

from rgcore import InputError, MatrixRef
from rgcore.base.console import Row
from rgcore.seams.specs import check_no_cadence
from rgcore.seams.writer import GRADIENT, UNFINISHED_FILES, RunWriter

from .duration import note_if_long
from .health import Health
from .series_source import CheckpointSeries

# What an inspection writes, beyond the files of every run.
_TABLES = ("skipped", "metrics", "matches", "health")
FILES = (*(f"log/{table}.jsonl" for table in _TABLES), *UNFINISHED_FILES)
NO_FLOW = "the earlier checkpoint has no matrix of this name and shape to compare it with"


class Inspection:
    """A series of checkpoints that this writer can analyse. Making one writes nothing.

    A `quick` one computes no spectrum, and gives only the table "health".
    """

    def __init__(self, series: CheckpointSeries, writer: RunWriter, quick: bool = False) -> None:
        self._quick = quick
        self._series = series
        self._writer = writer
        check_no_cadence(writer.spec.analysis)
        if not quick:
            self._check_spectra()
            writer.check_memory(series.selected())
        series.narrow()  # last, since it may read weights

    def matrices(self) -> list[MatrixRef]:
        """Each matrix once, as the last checkpoint that has it stores it."""
        by_name = {}
        for step in self._series.steps():
            for matrix in self._series.matrices(step):
                by_name[matrix.name] = matrix
        return list(by_name.values())

    def rehearse(self, trial: RunWriter) -> None:
        trial.rehearse(self._series)

    def write(self) -> None:
        """Log the metrics and the skipped tensors, and analyse all that the folder lacks."""
        for row in self._metrics():
            self._writer.log.add("metrics", row)
        for row in self._skipped():
            self._writer.log.add("skipped", row)
        for row in self._matches():
            self._writer.log.add("matches", row)
        if not self._quick:
            note_if_long(self._series, self._writer)
            self._writer.analyse(self._series, "inspecting")
        self._write_health()

    def _write_health(self) -> None:
        writer = self._writer
        health = Health(self._series, writer.spec.seed, next(iter(writer.gpus), None))
        fits = (row.flat() for row in writer.results.rows())
        with writer.stopwatch.phase("analysis"):
            rows = health.rows(fits)
        for row in rows:
            writer.log.add("health", row)

    def _check_spectra(self) -> None:
        """Refuse a spectrum that these checkpoints cannot give."""
        spectra = self._writer.needs()
        if not spectra:
            raise InputError("analysis.spectra is empty, so there is nothing to inspect.")
        for spectrum in spectra:
            if spectrum.tensor is not None:
                lacking = "gradients" if spectrum.tensor == GRADIENT else "a step of rg run"
                raise InputError(
                    f"{spectrum.label} needs {lacking}, which checkpoints do not hold."
                )
            chosen = spectrum.chosen_step
            if chosen is not None and chosen not in self._series.steps()[:-1]:
                raise InputError(
                    f"{spectrum.label} compares with step {chosen}, so it needs a checkpoint of "
                    "that step and a later one."
                )
            needed = 2 if isinstance(spectrum.lag, str) else 1 + spectrum.lag
            if len(self._series.steps()) < needed:
                raise InputError(f"{spectrum.label} compares checkpoints, so it needs {needed}.")

    def _metrics(self) -> list[Row]:
        """The metrics that were saved with the checkpoints, merged by step."""
        by_step: dict[int, Row] = defaultdict(dict)
        for checkpoint in self._series.checkpoints:
            for row in checkpoint.metrics:
                by_step[row["step"]] |= row
        return [by_step[step] for step in sorted(by_step)]

    def _matches(self) -> Iterator[Row]:
        """Each matrix that a checkpoint stores under another name than its row has."""
        for step in self._series.steps():
            for name, (stored_as, rule) in self._series.matches(step).items():
                yield {"step": step, "matrix": name, "stored_as": stored_as, "matched_by": rule}

    def _skipped(self) -> Iterator[Row]:
        """Each tensor and reason once, at the first checkpoint that has it."""
        seen = set()
        for step in self._series.steps():
            without_flow = dict.fromkeys(self._writer.unmatched(self._series, step), NO_FLOW)
            reasons = self._series.skipped(step) | without_flow
            for name, reason in reasons.items():
                if (name, reason) not in seen:
                    seen.add((name, reason))
                    yield {"step": step, "tensor": name, "reason": reason}
