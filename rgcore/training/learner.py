"""One step, as every rank takes it: backward, clip, optimizer, interventions, in that order."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from ..base.errors import RgError
from ..contracts.step import Step
from ..contracts.training import Batch
from ..contracts.weights import GRADIENT
from ..kernels.fused_attention import first_order_only
from ..optim import RuleOptimizer
from ..plugin.registry import Registry
from .device import rng_state, set_rng_state
from .experiment import Experiment
from .gradients import Gradients
from .monitor import StepMonitor
from .observation import Observation
from .ranks import Ranks
from .rates import LearningRates
from .state import state_keeper
from .step import LiveStep
from .stepping import Closure, has_modes, step_optimizer
from .watcher import LoopWatcher


class Learner:
    """The part of a run that decides its weights. Only rank 0 has an `observation`."""

    def __init__(
        self,
        experiment: Experiment,
        registry: Registry,
        ranks: Ranks,
        observation: Observation | None,
    ) -> None:
        self.experiment = experiment
        self.ranks = ranks
        self.observation = observation

        optimizer: Any = experiment.optimizer
        self.step = 0
        self.rates = LearningRates(
            optimizer, experiment.groups, experiment.schedule, experiment.horizon
        )
        self.monitor = self._new_monitor()
        self.watcher = LoopWatcher()  # the trainer of rank 0 puts its own here
        self.lost_state: list[str] = []  # the names of what a resume could not bring back

        self._gradients = Gradients(experiment, ranks)
        self._stream: Iterator[Batch] | None = None
        self._state_keeper = state_keeper(experiment.model, optimizer, registry)
        self._needs_closure = False  # until the optimizer has refused to step without one
        self._has_modes = has_modes(optimizer)
        if self._has_modes:
            optimizer.train()

    def advance(self) -> Step:
        """Take the next step."""
        batches = self._next_batches()
        self.step += 1
        self.rates.apply(self.step)
        step = LiveStep(self, self.step, batches)
        closure = self._closure(batches)

        self.watcher.before_step(self.step)
        with first_order_only():
            loss, grad_norm = self._gradients.compute(batches, self.step)
        self.watcher.before_update(self.experiment.optimizer, loss, grad_norm)

        with torch.no_grad():
            try:
                if self.monitor.before_update(loss, grad_norm):
                    self._update(step, closure)
            except Exception:
                # An optimizer may choke on numbers that are not finite. The loop reports such a
                # run as diverged, and any other error is a real one.
                self.monitor.after_update(loss, grad_norm)
                if not self.monitor.has_diverged():
                    raise
            else:
                self.monitor.after_update(loss, grad_norm)
        self.watcher.after_step()
        return step

    def _update(self, step: Step, closure: Closure) -> None:
        """Move the weights by the gradients that are ready."""
        experiment = self.experiment
        interventions = experiment.chosen_interventions()

        for chosen, intervention in interventions:
            chosen.call(intervention.before_step, step)

        kept_gradients = self._gradients_to_keep(step)
        with self.rates.tracking_changes():
            self._needs_closure = experiment.spec.optimizer.call(
                step_optimizer, experiment.optimizer, closure, self._needs_closure
            )

        for chosen, intervention in interventions:
            chosen.call(intervention.after_step, step)

        for parameter, gradient in kept_gradients.items():
            parameter.grad = gradient

    def _next_batches(self) -> list[Batch]:
        spec = self.experiment.spec
        if self._stream is None:
            position = self.step * spec.train.accumulate
            dataset = self.experiment.dataset
            self._stream = dataset.batches(spec.seed, spec.train.batch_size, position)
        return [next(self._stream) for _ in range(spec.train.accumulate)]

    def _gradients_to_keep(self, step: Step) -> dict[Tensor, Tensor]:
        """Copies of the gradients, if a spectrum is going to read them.

        Many optimizers write into `.grad`, and a closure replaces it. Rules leave it alone.
        """
        if not step.wanted(GRADIENT) or isinstance(self.experiment.optimizer, RuleOptimizer):
            return {}
        parameters = self.experiment.parameters.values()
        return {p: p.grad.clone() for p in parameters if p.grad is not None}

    def _closure(self, batches: Sequence[Batch]) -> Closure:
        """The step's own loss at any weights, with the same dropout and no new running means."""
        module = self.experiment.model.module
        device = self.experiment.device
        generator = torch if device.type == "cpu" else torch.get_device_module(device)
        state_at_start = generator.get_rng_state()

        def closure() -> Tensor:
            state_now = generator.get_rng_state()
            generator.set_rng_state(state_at_start)
            with _restored(module.buffers()), first_order_only():
                loss, _ = self._gradients.compute(batches, self.step)
            generator.set_rng_state(state_now)
            return loss

        return closure

    def rewind(self) -> bool:
        """After a divergence, go back to the last finite step. False if its weights are lost."""
        self.step = self.monitor.last_finite_step
        return self.monitor.snapshot.rewind()

    @contextlib.contextmanager
    def at_evaluation_point(self) -> Iterator[None]:
        """A schedule-free optimizer trains at one point, and is to be scored at another."""
        if not self._has_modes:
            yield
            return
        optimizer: Any = self.experiment.optimizer
        # Going there and back rounds, and how often we look must not change the run.
        with _restored(self.experiment.model.parameters().values()):
            optimizer.eval()
            try:
                yield
            finally:
                optimizer.train()

    def compare_ranks(self) -> None:
        """Raise unless all ranks hold the same weights, bit for bit. Every rank must call it."""
        digest = xxhash.xxh3_128()
        for parameter in self.experiment.model.module.parameters():
            as_bytes = parameter.detach().cpu().flatten().view(torch.uint8)
            digest.update(as_bytes.numpy().data)
        if not self.ranks.all_equal(digest.digest()):
            raise RgError(
                f"By step {self.step} the ranks hold different weights. A plugin that acts on what "
                "one rank has seen must pass that through Step.reduce."
            )

    def state_dict(self) -> dict[str, Any]:
        """Everything but the position in the data, which follows from the step."""
        experiment = self.experiment
        return {
            "step": self.step,
            "model": experiment.model.module.state_dict(),
            **self._state_keeper.state_dict(),
            "rate_scales": list(self.rates.factors),
            "interventions": [each.state_dict() for each in experiment.interventions],
            "rng": rng_state(experiment.device),
            "vitals": self.monitor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        experiment = self.experiment
        self.step = state["step"]
        self._stream = None

        experiment.model.module.load_state_dict(state["model"])
        self.lost_state = self._state_keeper.load_state_dict(state)
        self.rates.factors = state.get("rate_scales", self.rates.factors)
        for each, saved in zip(experiment.interventions, state["interventions"], strict=True):
            each.load_state_dict(saved)
        set_rng_state(state["rng"], experiment.device)

        self.monitor = self._new_monitor()  # its snapshot must be of the loaded weights
        self.monitor.load_state_dict(state["vitals"])

    def _new_monitor(self) -> StepMonitor:
        experiment = self.experiment
        return StepMonitor(
            experiment.model.module,
            self.step,
            clip_norm=experiment.spec.train.clip_norm,
            tracked=self._parameters_whose_update_is_read(),
        )

    def _parameters_whose_update_is_read(self) -> list[Tensor]:
        parameters = self.experiment.parameters
        names: set[str] = set()
        for intervention in self.experiment.interventions:
            if intervention.needs_updates is None:
                return list(parameters.values())
            names.update(intervention.needs_updates)
        return [parameter for name, parameter in parameters.items() if name in names]


@contextlib.contextmanager
def _restored(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put the tensors' values back at the end of the block."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in saved:
            tensor.detach().copy_(copy)
