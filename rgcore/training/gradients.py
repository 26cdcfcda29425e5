"""A step's loss and clipped gradient, on one rank or over several."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError
from ..optim import gradients
from ..plugin.training import Batch, Model
from .batches import examples, joined, move, part
from .device import autocast
from .experiment import Experiment
from .ranks import Ranks


class _Loss(nn.Module):
    """A model's loss as a forward pass, which is what DDP wraps."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self._loss = model.module, model.loss
        # Without one that is unused, DDP advises the user against looking for such parameters.
        self.unused = nn.Parameter(next(model.module.parameters()).new_zeros(1))

    def forward(self, batch: Batch) -> Tensor:
        return self._loss(batch)


class Gradients:
    """Each rank takes its stretch of the step's examples, and DDP adds up their gradients."""

    def __init__(self, experiment: Experiment, ranks: Ranks) -> None:
        self._experiment, self._ranks, train = experiment, ranks, experiment.spec.train
        if (count := train.batch_size * train.accumulate) < ranks.count:
            raise InputError(f"A step has {count} examples, too few for {ranks.count} ranks.")
        for name, layer in experiment.model.module.named_modules() if ranks.count > 1 else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
                raise InputError(
                    f"{name} normalises over a batch, so dividing the examples among ranks would "
                    "change the experiment. Train this model in one process."
                )

    def compute(self, batches: Sequence[Batch], step: int) -> tuple[Tensor, Tensor]:
        """Fills `.grad`. Returns the loss, and the gradient's norm before clipping."""
        experiment, ranks = self._experiment, self._ranks
        model, device, train = experiment.model, experiment.device, experiment.spec.train
        total = sum(map(examples, batches))
        own = batches if ranks.count == 1 else part(batches, ranks.rank, ranks.count)
        passes = [
            (batch, examples(batch) / total)
            for batch in joined(own, model.batches_per_pass(batches[0]))
        ] or [(part(batches, total - 1, total)[0], 0.0)]  # an idle rank still joins DDP's sum
        model.module.zero_grad()
        loss = torch.zeros((), device=device)
        with torch.enable_grad(), self._own_randomness(step):
            for number, (batch, weight) in enumerate(passes, 1):
                waits = ranks.count > 1 and number < len(passes)
                with self._ddp.no_sync() if waits else contextlib.nullcontext():
                    with autocast(train, device):
                        forward = model.loss if ranks.count == 1 else self._ddp
                        share = forward(move(batch, device)) * weight
                    (share * ranks.count if ranks.count > 1 else share).backward()  # DDP averages
                loss += share.detach()
        with torch.no_grad():
            parameters = [p for p in model.module.parameters() if p.grad is not None]
            norm = nn.utils.get_total_norm(gradients(parameters)).to(device)
            if train.clip_norm:
                nn.utils.clip_grads_with_norm_(parameters, train.clip_norm, norm)
        return ranks.reduce(loss, "sum"), norm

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
        if self._ranks.count == 1:
            yield
            return
        device = self._experiment.device
        keys = [self._experiment.spec.seed, step, self._ranks.rank]
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        with torch.random.fork_rng([device] * (device.type == "cuda"), device_type="cuda"):
            torch.manual_seed(seed)
            yield
