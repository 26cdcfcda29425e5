"""Whatever an optimizer keeps goes through a checkpoint that runs no code."""

import dataclasses
import itertools
import logging
import random
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rgcore
from rgcore.store.weights import load_checkpoint, save_checkpoint
from rgcore.training.optimizer_state import restore_optimizer, saved_optimizer


@dataclasses.dataclass(slots=True)
class Tally:
    total: float = 0.0


class Hoarder(torch.optim.Optimizer):
    """Each thing that it keeps enters the update, and `state_dict()` has hardly any of them."""

    def __init__(self, parameters):
        first, second = parameters
        super().__init__([{"params": [first]}, {"params": [second]}], {"level": torch.ones(2)})
        self.python, self.numpy = random.Random(1), np.random.default_rng(1)
        self.legacy, self.logger = np.random.RandomState(1), logging.getLogger("hoarder")
        self.network, self.start = nn.Linear(1, 1), first.data
        nn.init.ones_(self.network.weight)
        self.by_id = {}

    @torch.no_grad()
    def step(self):
        self.start = self.start + 1
        self.network.weight *= 1.1
        for at, group in enumerate(self.param_groups):
            [p] = group["params"]
            group["level"] = group["level"] * (2 + at)  # one tensor for both, until now
            if id(p) not in self.by_id:
                self.by_id[id(p)] = SimpleNamespace(tally=Tally(), seen=defaultdict(int))
            own = self.by_id[id(p)]
            own.tally.total += self.python.random() + self.numpy.random() + self.legacy.rand()
            own.seen[len(own.seen)] += 1
            p += own.tally.total + len(own.seen) + group["level"] + self.start
            p += self.network.weight[0]


def fresh(make=Hoarder):
    parameters = {name: nn.Parameter(torch.zeros(2)) for name in "ab"}
    return make(list(parameters.values())), parameters


def resumed(optimizer, parameters, make=Hoarder):
    save_checkpoint(Path("state.pt"), saved_optimizer(optimizer, parameters))
    twin, others = fresh(make)
    for name, parameter in parameters.items():
        others[name].detach().copy_(parameter)
    restore_optimizer(twin, others, load_checkpoint(Path("state.pt")))
    return twin, others


def test_attributes_objects_generators_and_ids_survive():
    optimizer, parameters = fresh()
    optimizer.step(), optimizer.step()
    twin, others = resumed(optimizer, parameters)
    for each in (optimizer, twin) * 2:
        each.step()
    torch.testing.assert_close(others, parameters, rtol=0, atol=0)


def test_what_cannot_be_saved_refuses_a_resume():
    def counting(parameters):
        optimizer = torch.optim.SGD(parameters)
        optimizer.steps = itertools.count()
        return optimizer

    with pytest.raises(rgcore.InputError, match=r"cannot be resumed.*itertools\.count"):
        resumed(*fresh(counting), counting)


def test_no_object_is_made_of_another_package():
    optimizer, parameters = fresh(torch.optim.SGD)
    optimizer.extra = Tally()
    with pytest.raises(rgcore.InputError, match="Tally, which is no part of its package"):
        resumed(optimizer, parameters, torch.optim.SGD)
