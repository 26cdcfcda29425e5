"""What a trainer saves as it goes, and when it ends."""

import time
from collections.abc import Iterable
from contextlib import nullcontext

import attrs

from ..spec.sections import Spec
from ..spec.structure import unstructure
from ..store.manifest import Manifest
from ..store.recipe import analysis_behind
from ..store.weights import save_checkpoint, save_weights, weights_of
from ..writing.publish import write_log_tables
from .loop import Trainer
from .resume import training_code

SECONDS_BETWEEN_TABLES = 30


def note_feedback(manifest: Manifest, spec: Spec, spectra_read: Iterable[str]) -> None:
    """The analysis that training has read becomes part of the recipe."""
    manifest.spectra_read = read = sorted({*manifest.spectra_read, *spectra_read})
    manifest.feedback = analysis_behind(unstructure(spec), read)
    manifest.launch = attrs.evolve(manifest.launch, code=training_code(spec, read))


class Checkpoints:
    """Writes checkpoint.pt, and the best and the final weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._writer = trainer, trainer.writer
        self._tables_written = time.monotonic()
        self._best_written: int | None = None

    def save(self) -> None:
        trainer, writer = self._trainer, self._writer
        with writer.stopwatch.phase("checkpoint"):
            self._save_feedback()  # first, so that no checkpoint has read more than is recorded
            save_checkpoint(writer.folder.claim_file("checkpoint.pt"), trainer.state_dict())
            self._save_best()
            writer.save_manifest(step=trainer.step)
            if time.monotonic() - self._tables_written > SECONDS_BETWEEN_TABLES:
                write_log_tables(writer.folder)
                self._tables_written = time.monotonic()

    def save_results(self, status: str) -> None:
        trainer, writer = self._trainer, self._writer
        trainer.observer.commit()
        self._save_feedback()
        self._save_best()
        writer.manifest.step, writer.manifest.final = trainer.step, trainer.latest
        if status == "interrupted" or not trainer.has_finite_weights:
            return
        # After a divergence, the optimizer's own state may not be finite.
        with trainer.learner.at_evaluation_point() if status == "complete" else nullcontext():
            weights = weights_of(trainer.experiment.model.module, copy=False)
            save_weights(writer.folder.claim_file("final.safetensors"), weights, trainer.step)

    def _save_feedback(self) -> None:
        trainer, manifest = self._trainer, self._writer.manifest
        if trainer.watcher.spectra_read - set(manifest.spectra_read):
            note_feedback(manifest, trainer.experiment.spec, trainer.watcher.spectra_read)
            self._writer.save_manifest()

    def _save_best(self) -> None:
        evaluation = self._trainer.evaluation
        best = self._writer.manifest.best = evaluation.best
        if best and best["step"] != self._best_written:
            path = self._writer.folder.claim_file("best.safetensors")
            save_weights(path, evaluation.best_weights.read(), best["step"])
            self._best_written = best["step"]
