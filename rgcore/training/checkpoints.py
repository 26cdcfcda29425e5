"""What a trainer saves as it goes, and when it ends."""

import time
from collections.abc import Iterable

import attrs

from ..spec.sections import Spec
from ..spec.structure import unstructure
from ..store.manifest import Manifest
from ..store.recipe import analysis_behind
from ..store.weights import save_checkpoint, save_weights, weights_of
from ..writing.publish import write_log_tables
from .loop import Status, Trainer
from .resume import training_code

SECONDS_BETWEEN_TABLES = 30


def note_feedback(manifest: Manifest, spec: Spec, spectra_read: Iterable[str]) -> None:
    """Make the analysis that interventions have read part of the recipe, as it decides weights."""
    manifest.spectra_read = sorted({*manifest.spectra_read, *spectra_read})
    manifest.feedback = analysis_behind(unstructure(spec), manifest.spectra_read)
    code = training_code(spec, manifest.spectra_read)
    manifest.launch = attrs.evolve(manifest.launch, code=code)


class Checkpoints:
    """Writes checkpoint.pt, and the best and the final weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._writer = trainer.writer
        self._tables_written_at = time.monotonic()
        self._best_step_written: int | None = None

    def save(self) -> None:
        """Write a checkpoint of the current step."""
        trainer = self._trainer
        writer = self._writer
        with writer.stopwatch.phase("checkpoint"):
            self._save_feedback()  # first, so that no checkpoint has read more than is recorded
            save_checkpoint(writer.folder.claim_file("checkpoint.pt"), trainer.state_dict())
            self._save_best()
            writer.save_manifest(step=trainer.step)

            if time.monotonic() - self._tables_written_at > SECONDS_BETWEEN_TABLES:
                write_log_tables(writer.folder)
                self._tables_written_at = time.monotonic()

    def save_results(self, status: Status) -> None:
        """Write what the run has come to, once the loop has ended."""
        trainer = self._trainer
        self._writer.commit()
        self._save_feedback()
        self._save_best()
        self._writer.manifest.step = trainer.step
        self._writer.manifest.final = trainer.evaluation.latest

        if status == "complete":
            with trainer.learner.at_evaluation_point():
                self._save_final()
        elif status == "diverged" and trainer.has_finite_weights:
            # The evaluation point comes from the optimizer's state, which may not be finite.
            self._save_final()

    def _save_final(self) -> None:
        weights = weights_of(self._trainer.experiment.model.module, copy=False)
        path = self._writer.folder.claim_file("final.safetensors")
        save_weights(path, weights, self._trainer.step)

    def _save_feedback(self) -> None:
        manifest = self._writer.manifest
        spectra_read = self._trainer.observation.spectra_read
        if not spectra_read.issubset(manifest.spectra_read):
            note_feedback(manifest, self._trainer.experiment.spec, spectra_read)
            self._writer.save_manifest()

    def _save_best(self) -> None:
        evaluation = self._trainer.evaluation
        best = evaluation.best
        self._writer.manifest.best = best
        if best and best["step"] != self._best_step_written:
            path = self._writer.folder.claim_file("best.safetensors")
            save_weights(path, evaluation.best_weights.read(), best["step"])
            self._best_step_written = best["step"]
