"""Whatever an optimizer keeps goes through a checkpoint that runs no code."""

import dataclasses
import io
import itertools
import logging
import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rgcore
from rgcore.plugin.registry import Registry
from rgcore.testing import toy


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


def keeper(optimizer, parameters):
    model = rgcore.Model(nn.ParameterDict(parameters), {})
    return Registry.discover().first("rg_state_keeper", model=model, optimizer=optimizer)


def resumed(optimizer, parameters, make=Hoarder):
    file = io.BytesIO()
    torch.save(keeper(optimizer, parameters).state_dict(), file)
    file.seek(0)
    twin, others = fresh(make)
    for name, parameter in parameters.items():
        others[name].detach().copy_(parameter)
    keeper(twin, others).load_state_dict(torch.load(file, weights_only=True))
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


def train(out, steps, **choices):
    spec = {"data": "toy", "model": "toy", "optimizer": "adamw", "capture": "none"}
    spec["train"] = {"steps": 6, "max_steps": steps}
    spec["analysis"] = {"matrices": ["fc2.weight"], "nulls": [], "metrics": []}
    return rgcore.run(spec, out, plugins={"toy": toy}, **choices)


def test_without_this_plugin_only_a_plain_checkpoint_resumes(monkeypatch, tmp_path):
    whole = train(tmp_path / "whole", 6).weights()
    train(tmp_path / "packed", 3)
    with monkeypatch.context() as patch:
        patch.setenv("RG_DISABLE_PLUGINS", "imports")
        with pytest.raises(rgcore.InputError, match=r'cannot be resumed.*"imports" is disabled'):
            train(tmp_path / "packed", 6, resume=True)
        train(tmp_path / "plain", 2)
        train(tmp_path / "plain", 4, resume=True)
    for name in ("plain", "packed"):
        resumed_weights = train(tmp_path / name, 6, resume=True).weights()
        torch.testing.assert_close(resumed_weights, whole, rtol=0, atol=0)
