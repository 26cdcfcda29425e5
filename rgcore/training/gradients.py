"""A step's loss and clipped gradient, on one rank or over several."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError
from ..contracts.training import Batch, Model
from ..optim import gradients
from .batches import example_count, joined, move, shard
from .device import autocast
from .experiment import Experiment
from .ranks import Ranks


class _Loss(nn.Module):
    """A model's loss as a forward pass, which is what DDP wraps."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = model.module
        self._loss = model.loss
        # Unless the loss leaves one out, DDP advises the user against looking for such parameters.
        self.spare = nn.Parameter(next(model.module.parameters()).new_zeros(1))

    def mark_spare_as_used(self) -> None:
        """DDP waits for the GPU in any step in which a parameter has had no gradient."""
        (0 * self.spare).sum().backward()

    def forward(self, batch: Batch) -> Tensor:
        return self._loss(batch)


class Gradients:
    """Each rank takes its stretch of the step's examples, and DDP adds up their gradients."""

    def __init__(self, experiment: Experiment, ranks: Ranks) -> None:
        self._experiment = experiment
        self._ranks = ranks
        if ranks.world_size > 1:
            _check_step_can_be_divided(experiment, ranks.world_size)

    def compute(self, batches: Sequence[Batch], step: int) -> tuple[Tensor, Tensor]:
        """Fills `.grad`. Returns the loss, and the gradient's norm before clipping."""
        module = self._experiment.model.module
        passes = self._passes(batches)

        module.zero_grad()
        loss = torch.zeros((), device=self._experiment.device)
        with torch.enable_grad(), self._own_randomness(step):
            for number, (batch, weight) in enumerate(passes, 1):
                is_last = number == len(passes)
                loss += self._backward(batch, weight, is_last)
                if number == 1 and not is_last:
                    _take_ownership_of_gradients(module)

        norm = self._clip()
        return self._ranks.all_reduce(loss, "sum"), norm

    def _passes(self, batches: Sequence[Batch]) -> list[tuple[Batch, float]]:
        """This rank's forward passes, each with its share of the terms of the step's loss."""
        ranks = self._ranks
        model = self._experiment.model
        own = batches
        if ranks.world_size > 1:
            own = shard(batches, ranks.rank, ranks.world_size)
        own = [batch for batch in own if model.loss_terms(batch)]
        if not own:
            # An idle rank must still join DDP's sum, so it takes one example with no weight.
            count = sum(example_count(batch) for batch in batches)
            examples = (shard(batches, number, count)[0] for number in range(count))
            return [(max(examples, key=model.loss_terms), 0.0)]

        total = sum(model.loss_terms(batch) for batch in batches)
        passes = joined(own, model.batches_per_pass(batches[0]))
        return [(batch, model.loss_terms(batch) / total) for batch in passes]

    def _backward(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        """Add one pass to `.grad`, and return its share of the loss."""
        experiment = self._experiment
        batch = move(batch, experiment.device)
        mixed_precision = autocast(experiment.spec.train, experiment.device)

        if self._ranks.world_size == 1:
            with mixed_precision:
                share = experiment.model.loss(batch) * weight
            share.backward()
            return share.detach()

        self._ddp.module.mark_spare_as_used()
        # The ranks add up their gradients once, in the last pass.
        syncing = contextlib.nullcontext() if is_last else self._ddp.no_sync()
        with syncing:
            with mixed_precision:
                share = self._ddp(batch) * weight
            (share * self._ranks.world_size).backward()  # since DDP takes the mean over the ranks
        return share.detach()

    @torch.no_grad()
    def _clip(self) -> Tensor:
        """Clip the gradient, and return its norm from before."""
        experiment = self._experiment
        parameters = [p for p in experiment.model.module.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients(parameters)).to(experiment.device)
        if experiment.spec.train.clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, experiment.spec.train.clip_norm, norm)
        return norm

    @functools.cached_property
    def _ddp(self) -> nn.parallel.DistributedDataParallel:
        # Looking for unused parameters also fixes DDP's buckets, and so the order of its sums.
        return nn.parallel.DistributedDataParallel(
            _Loss(self._experiment.model),
            process_group=self._ranks.group,
            find_unused_parameters=True,
        )

    @contextlib.contextmanager
    def _own_randomness(self, step: int) -> Iterator[None]:
        """Each rank drops out other units, and yet their generators stay in step."""
        if self._ranks.world_size == 1:
            yield
            return
        device = self._experiment.device
        keys = [self._experiment.spec.seed, step, self._ranks.rank]
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus, device_type="cuda"):
            torch.manual_seed(seed)
            yield


def _check_step_can_be_divided(experiment: Experiment, world_size: int) -> None:
    """Refuse to share a step among ranks if that would change its result."""
    train = experiment.spec.train
    count = train.batch_size * train.accumulate
    if count < world_size:
        raise InputError(f"A step has {count} examples, too few for {world_size} ranks.")

    for name, layer in experiment.model.module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
            raise InputError(
                f"{name} normalises over a batch, so dividing the examples among ranks would "
                "change the experiment. Train this model in one process."
            )


def _take_ownership_of_gradients(module: nn.Module) -> None:
    """Copy the first pass's gradients, before a second pass adds to them.

    A `.grad` that was None takes over the backward pass's own buffer. Under CUDA graphs the next
    pass writes to that same buffer (pytorch/pytorch#169545).
    """
    for parameter in module.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
