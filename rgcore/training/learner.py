"""One step, as every rank takes it: backward, clip, optimizer, interventions, in that order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from ..base.errors import RgError
from ..kernels.fused_attention import first_order_only
from ..optim import RuleOptimizer
from ..plugin.training import Batch
from ..plugin.weights import GRADIENT
from .attributes import ModelAttributes
from .device import rng_state, set_rng_state
from .experiment import Experiment
from .gradients import Gradients
from .monitor import StepMonitor
from .optimizer_state import restore_optimizer, saved_optimizer
from .ranks import Ranks
from .step import Step, Watcher


class Learner:
    """The part of a run that decides its weights. Only the leader has a `watcher`."""

    def __init__(self, experiment: Experiment, ranks: Ranks, watcher: Watcher | None) -> None:
        self.experiment, self.ranks, self.watcher = experiment, ranks, watcher
        self.step = 0
        self.monitor = self._new_monitor()
        self._gradients = Gradients(experiment, ranks)
        self._batches: Iterator[Batch] | None = None
        self._attributes = ModelAttributes(experiment.model)
        self.lost_attributes: list[str] = []  # of the model, which a resume could not bring back
        # Of each group's scheduled rate, for an optimizer that adapts group["lr"] itself.
        self._rate_scales = [1.0] * len(experiment.groups)
        optimizer: Any = experiment.optimizer
        self._needs_closure = False  # until it has refused to step without one
        self._has_modes = has_modes(optimizer)
        if self._has_modes:
            optimizer.train()

    def advance(self) -> Step:
        experiment, train = self.experiment, self.experiment.spec.train
        if self._batches is None:
            start = self.step * train.accumulate
            self._batches = experiment.dataset.batches(
                experiment.spec.seed, train.batch_size, start
            )
        self.step += 1
        batches = [next(self._batches) for _ in range(train.accumulate)]
        for group, rate in zip(experiment.optimizer.param_groups, self.rates(), strict=True):
            if group.get("lr") is not None:
                group["lr"] = rate
        closure, step = self._closure(batches), Step(self, self.step, batches)
        with first_order_only():
            loss, norm = self._gradients.compute(batches, self.step)
        with torch.no_grad():
            try:
                if self.monitor.earlier.admits(loss, norm):
                    self._update(step, closure)
            except Exception:
                self.monitor.record(loss, norm, train.clip_norm)
                if self.monitor.alive():  # otherwise it only choked on a run that had diverged
                    raise
            else:
                self.monitor.record(loss, norm, train.clip_norm)
        return step

    def rates(self) -> list[float]:
        """Of the update that produces the current step."""
        schedule, groups = self.experiment.schedule, self.experiment.groups
        update = min(self.step, self.experiment.horizon) - 1
        scaled = zip(self._rate_scales, groups, strict=True)
        return [scale * schedule(update, peak, floor) for scale, (_, peak, floor) in scaled]

    @contextlib.contextmanager
    def at_evaluation_point(self) -> Iterator[None]:
        """A schedule-free optimizer trains at one point, and is to be scored at another."""
        if not self._has_modes:
            yield
            return
        optimizer: Any = self.experiment.optimizer
        # Going there and back rounds, and how often we look must not change the run.
        with _restored(list(self.experiment.model.parameters().values())):
            optimizer.eval()
            try:
                yield
            finally:
                optimizer.train()

    def compare_ranks(self) -> None:
        digest = xxhash.xxh3_128()
        for parameter in self.experiment.model.module.parameters():
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        if not self.ranks.agree(digest.digest()):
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
            "model_attributes": self._attributes.state_dict(),
            **saved_optimizer(experiment.optimizer, experiment.parameters),
            "rate_scales": list(self._rate_scales),
            "interventions": [each.state_dict() for each in experiment.interventions],
            "rng": rng_state(experiment.device),
            "vitals": self.monitor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        experiment = self.experiment
        self.step, self._batches = state["step"], None
        experiment.model.module.load_state_dict(state["model"])
        self.lost_attributes = self._attributes.load_state_dict(state.get("model_attributes", {}))
        restore_optimizer(experiment.optimizer, experiment.parameters, state)
        self._rate_scales = state.get("rate_scales", self._rate_scales)
        for each, saved in zip(experiment.interventions, state["interventions"], strict=True):
            each.load_state_dict(saved)
        set_rng_state(state["rng"], experiment.device)
        self.monitor = self._new_monitor()
        self.monitor.load_state_dict(state["vitals"])

    def _update(self, step: Step, closure: Callable[[], Tensor]) -> None:
        experiment = self.experiment
        acting = list(zip(experiment.spec.interventions, experiment.interventions, strict=True))
        for chosen, intervention in acting:
            chosen.call(intervention.before_step, step)
        # Many optimizers write into .grad, and a closure replaces it. A spectrum wants this one.
        is_read = step.wanted(GRADIENT) and not isinstance(experiment.optimizer, RuleOptimizer)
        parameters = experiment.parameters.values() if is_read else ()
        gradients = {p: p.grad.clone() for p in parameters if p.grad is not None}
        before = self._live_rates()
        self._needs_closure = experiment.spec.optimizer.call(
            step_optimizer, experiment.optimizer, closure, self._needs_closure
        )
        for at, (was, now) in enumerate(zip(before, self._live_rates(), strict=True)):
            if was and now != was:
                self._rate_scales[at] *= now / was
        for chosen, intervention in acting:
            chosen.call(intervention.after_step, step)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

    def _live_rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.experiment.optimizer.param_groups]

    def _closure(self, batches: Sequence[Batch]) -> Callable[[], Tensor]:
        """The step's own loss at any weights: the same dropout, and no new running means."""
        module, device = self.experiment.model.module, self.experiment.device
        generator = torch if device.type == "cpu" else torch.get_device_module(device)
        first = generator.get_rng_state()

        def closure() -> Tensor:
            latest = generator.get_rng_state()
            generator.set_rng_state(first)
            with _restored(list(module.buffers())), first_order_only():
                loss = self._gradients.compute(batches, self.step)[0]
            generator.set_rng_state(latest)
            return loss

        return closure

    def _new_monitor(self) -> StepMonitor:
        declared = [each.needs_updates for each in self.experiment.interventions]
        everything, parameters = None in declared, self.experiment.parameters
        names = parameters if everything else {name for each in declared for name in each or ()}
        copied = [parameters[name] for name in names if name in parameters]
        return StepMonitor(self.experiment.model.module, self.step, copied)


def step_optimizer(optimizer: Any, closure: Callable[[], Tensor], sure: bool = False) -> bool:
    """Returns whether it has needed the closure, which would cost any other a second gradient."""
    if not (sure or getattr(optimizer, "needs_closure", False)):
        try:
            optimizer.step()
            return False
        except Exception as error:
            if "closure" not in f"{type(error).__name__} {error}".lower():
                raise
    optimizer.step(closure)
    return True


@contextlib.contextmanager
def _restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)


def has_modes(optimizer: object) -> bool:
    """Whether the optimizer has `train()` and `eval()`, as schedule-free ones do."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
