"""rg's optimizers keep the whole of torch's interface."""

import copy

import pytest
import torch
from support import gaussian
from torch import nn

import rgcore
from rgcore.optim import AdamWRule, RuleOptimizer, SgdRule, groups

NAMES = ["sgd", "adamw", "muon"]


def build(name):
    module = nn.ParameterDict({"weight": gaussian(4, 6), "bias": gaussian(4, seed=1)})
    model = rgcore.Model(module, {"weight": rgcore.MatrixInfo("hidden")})
    return rgcore.choose("optimizer", name).build(model)


def parameters(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def descend(optimizer, steps=1):
    def closure():
        optimizer.zero_grad()
        loss = sum(p.square().sum() for p in parameters(optimizer))
        loss.backward()
        return loss.item()

    with torch.no_grad():
        return [optimizer.step(closure) for _ in range(steps)]


@pytest.mark.parametrize("name", NAMES)
def test_closures_hooks_and_schedulers(name):
    optimizer, seen = build(name), []
    assert isinstance(optimizer, torch.optim.Optimizer)
    optimizer.register_step_post_hook(lambda own, *_: seen.append(own.param_groups[0]["lr"]))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: float(epoch == 0))
    first, second = descend(optimizer, 2)
    scheduler.step()
    third, fourth = descend(optimizer, 2)
    assert first > second > third == fourth
    assert seen == [optimizer.param_groups[0]["initial_lr"]] * 2 + [0, 0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", ["torch", "0.2.0"])
def test_a_saved_state_resumes_exactly(name, form):
    optimizer, resumed = build(name), build(name)
    descend(optimizer, 3)
    old = {"state": [optimizer.state[p] for p in parameters(optimizer)]}
    torch.save(optimizer.state_dict() if form == "torch" else old, "state.pt")
    resumed.load_state_dict(torch.load("state.pt", weights_only=True))
    for own, trained in zip(parameters(resumed), parameters(optimizer), strict=True):
        own.detach().copy_(trained)
    twin = copy.deepcopy(optimizer)
    assert descend(optimizer, 3) == descend(resumed, 3) == descend(twin, 3)


def test_state_of_any_type_survives():
    optimizer, resumed = build("sgd"), build("sgd")
    state = {"count": torch.tensor(2**40 + 1), "mask": torch.tensor([True]), "phase": "warm"}
    optimizer.state[parameters(optimizer)[0]] = state
    resumed.load_state_dict(optimizer.state_dict())
    found = resumed.state[parameters(resumed)[0]]
    assert found == state and found["mask"].dtype == torch.bool


def test_an_added_group_takes_the_shared_rule():
    first, added = (nn.Parameter(gaussian(3, 3, seed=seed)) for seed in (0, 1))
    twins = copy.deepcopy([first, added])
    ours = RuleOptimizer(groups("adamw", [first], AdamWRule(), lr=0.1, weight_decay=0.2))
    theirs = torch.optim.AdamW(twins[:1], lr=0.1, weight_decay=0.2)
    ours.add_param_group({"params": added, "lr": 0.01})
    theirs.add_param_group({"params": twins[1], "lr": 0.01})
    assert descend(ours, 3) == pytest.approx(descend(theirs, 3), rel=1e-6)


def test_an_added_group_names_its_rule_if_the_others_differ():
    optimizer, added = build("muon"), nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match='needs a "rule"'):
        optimizer.add_param_group({"params": added, "lr": 0.25})
    rule = SgdRule(momentum=0)
    optimizer.add_param_group({"params": added, "lr": 0.25, "rule": rule, "weight_decay": 0})
    descend(optimizer)
    assert added.item() == 0.5
