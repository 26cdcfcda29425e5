"""The training loop of rank 0: step, observe, checkpoint, evaluate.

A run ends in one of three states. It is "complete" after its last step. It is "interrupted" if it
was asked to stop, and then has a checkpoint at that step. It has "diverged" if a loss or a weight
is no longer finite, and then goes back to its last finite step.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Literal

from ..base.console import note, progress
from ..kernels.threads import reserved_cores
from ..writing.writer import RunWriter
from .evaluation import Evaluation
from .experiment import Experiment
from .learner import Learner
from .observation import Observation
from .ranks import Command, Ranks
from .snapshots import is_large
from .watcher import LoopWatcher

Status = Literal["complete", "interrupted", "diverged"]
STEPS_BETWEEN_GPU_CHECKS = 50


class Trainer:
    """Steps an experiment, and shows its weights to a run's writer."""

    def __init__(self, experiment: Experiment, writer: RunWriter, ranks: Ranks) -> None:
        self.experiment = experiment
        self.writer = writer
        self.ranks = ranks
        self.observation = Observation(experiment, writer)
        self.learner = Learner(experiment, writer.registry, ranks, self.observation)
        self.evaluation = Evaluation(self.learner, writer)
        self.has_finite_weights = True
        watcher = writer.registry.first("rg_loop_watcher", experiment=experiment, writer=writer)
        self.watcher: LoopWatcher = watcher or LoopWatcher()
        self.learner.watcher = self.watcher

        # Checking for divergence waits for the GPU, which would slow a small model's steps.
        can_wait = experiment.device.type == "cpu" or is_large(experiment.model.module)
        self._check_every = 1 if can_wait else STEPS_BETWEEN_GPU_CHECKS

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self.learner.step

    def run(self, save: Callable[[], None], stop: Callable[[], bool]) -> Status:
        """Train to the end, or until `stop()` is true. `save()` writes a checkpoint."""
        with (
            progress("training", self.experiment.steps, self.step) as show_progress,
            self.writer.stopwatch.phase("train"),
            reserved_cores(self.experiment.spare_cores()),
            contextlib.closing(self.watcher),
        ):
            self._begin()
            self.watcher.begin(self.step)
            status = self._train(save, stop, show_progress)
        self.ranks.barrier(Command.END)
        return status

    def _train(
        self, save: Callable[[], None], stop: Callable[[], bool], show_progress: Callable[..., None]
    ) -> Status:
        experiment = self.experiment
        learner = self.learner

        while True:
            # A step is evaluated after its checkpoint, so a run that is extended goes on exactly
            # as if it had never had a last step.
            if self.evaluation.is_due(self.step):
                row = self.evaluation.add_row()
                self.watcher.see_scores(row)
                if not math.isfinite(row["val_loss"]):
                    self.watcher.see_divergence()
                    return "diverged"
            if self.step == experiment.steps:
                return "complete"

            _, other_rank_stops = self.ranks.barrier(Command.STEP)
            step = learner.advance()

            is_last = self.step == experiment.steps
            stopping = stop() or other_rank_stops
            saving = stopping or is_last or self.step % experiment.spec.train.checkpoint_every == 0
            observing = self.observation.is_due(self.step)
            reads_weights = saving or observing or self.evaluation.is_due(self.step)

            checking = reads_weights or self.step % self._check_every == 0
            if checking and learner.monitor.has_diverged():
                self.watcher.see_divergence()
                self.has_finite_weights = learner.rewind()
                return "diverged"

            if observing:
                with learner.at_evaluation_point():
                    self.observation.observe(step)
            if reads_weights:  # so that any copy of the weights can take the gradients' memory
                experiment.model.module.zero_grad()
            if saving:
                self._compare_ranks()
                save()
            if stopping and not is_last:
                return "interrupted"
            show_progress(self.step, self._progress_text())

    def _begin(self) -> None:
        """Observe the initial weights, or tell the user what a resume has lost."""
        log = self.writer.log
        self.evaluation.earlier_seconds = self.writer.manifest.seconds.get("train", 0.0)

        if self.step == 0:
            for name, reason in self.experiment.skipped.items():
                note(f"Skipped {name}: {reason}.")
                log.add("skipped", {"step": 0, "tensor": name, "reason": reason})
            self.learner.rates.apply(1)  # so that a probe sees the rates of the first step
            self.observation.observe_start()

        if self.learner.lost_state:
            message = (
                f"The checkpoint could not hold {', '.join(self.learner.lost_state)}. If "
                "training depends on that, the weights will differ from an unbroken run's."
            )
            log.announce(self.step, "resume", message)

    def _compare_ranks(self) -> None:
        if self.ranks.world_size > 1:
            self.ranks.barrier(Command.COMPARE)
            self.learner.compare_ranks()

    def _progress_text(self) -> str:
        text = f"step {self.step:,}"
        latest = self.evaluation.latest
        if latest:
            text += f", val loss {latest['val_loss']:.4f} at step {latest['step']:,}"
        return text

    def state_dict(self) -> dict[str, Any]:
        """The contents of checkpoint.pt. All that has been observed is made durable first."""
        observer = self.observation.observer
        log_lengths = self.writer.commit()
        own = {
            "best": self.evaluation.state_dict(),
            "observer": observer.state_dict(),
            "log": log_lengths,
            "watcher": self.watcher.state_dict(),
        }
        return self.learner.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load all but the observer's part, which needs the run folder to be rewound first."""
        self.learner.load_state_dict(state)
        self.evaluation.load_state_dict(state["best"])
        self.watcher.load_state_dict(state.get("watcher", {}))
