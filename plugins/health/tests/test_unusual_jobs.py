"""Loops that are out of the ordinary: the healthy get no alert, and the sick get one."""

import copy
import math

import pytest
import torch
from torch import nn

import rgcore

CHEAP = {"capture": "none", "nulls": [], "spectra": ["weight-esd"], "every": 1000, "watch": 2}

pytestmark = pytest.mark.slow


def network():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12)) for _ in range(2)]
    for block in blocks:
        block.add_module("out", nn.Linear(12, 12))
    return nn.Sequential(*blocks)


def loss_of(model):
    batch = torch.randn(64, 12)
    return (model(batch) - batch).square().mean()


def take_step(model, optimizer):
    optimizer.zero_grad()
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    return loss


def sgd(model, lr=0.01):
    return torch.optim.SGD(model.parameters(), lr=lr)


def alerts():
    return [(row["kind"], row["step"]) for row in rgcore.open_run("run").rows("alerts")]


def test_a_teacher_within_the_model_is_not_meant_to_train():
    model = nn.ModuleDict({"student": network(), "teacher": network()})
    optimizer = sgd(model.student)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for _ in range(14):
            recorder.step(loss=take_step(model.student, optimizer))
    assert alerts() == []


def test_a_norm_that_is_seldom_logged_is_not_compared_with_the_clipped_one():
    model = network()
    optimizer = sgd(model)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for step in range(1, 21):
            optimizer.zero_grad()
            (1000 * loss_of(model)).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            recorder.step(grad_norm=norm if step == 16 else None)
    assert norm > 100
    assert alerts() == []


@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_gradient_of_a_closure_is_that_of_its_own_step(by_keyword):
    model = network()
    optimizer = sgd(model)
    norms = []

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        norms.append(model[0][0].weight.grad.norm().item())
        return loss

    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for _ in range(2):
            loss = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
            recorder.step(loss=loss)
    health = rgcore.open_run("run").health
    assert list(health[health.matrix == "0.0.weight"].grad_norm)[1:] == pytest.approx(norms)


@pytest.mark.parametrize(("lr", "expected"), [(0.0, []), (None, [("not-training", 8)])])
def test_a_model_that_stands_still_gets_an_alert_unless_its_rate_is_zero(lr, expected):
    model = network()
    optimizer = sgd(copy.deepcopy(model)) if lr is None else sgd(model, lr)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for _ in range(12):
            recorder.step(loss=take_step(model, optimizer))
    assert alerts() == expected


@pytest.mark.parametrize(
    ("overflows", "expected"), [(range(1, 4), []), (range(5, 99), [("not-training", 14)])]
)
def test_a_scaler_may_skip_some_steps_but_not_all(overflows, expected):
    model = network()
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler("cpu")
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for step in range(1, 17):
            loss = loss_of(model)
            scaler.scale(loss).backward()
            if step in overflows:
                model[0][0].weight.grad[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            recorder.step(loss=loss)
    assert alerts() == expected
    assert "health" not in [row["event"] for row in rgcore.open_run("run").rows("events")]


def test_a_job_that_restores_its_weights_hears_of_the_next_nan_too():
    model = network()
    optimizer = sgd(model)
    saved = copy.deepcopy(model.state_dict())
    options = CHEAP | {"on_alert": lambda alert: model.load_state_dict(saved)}
    with rgcore.Recorder(model, "run", **options) as recorder:
        for step in range(1, 13):
            if step in (3, 9):
                model[0][0].weight.data[0, 0] = math.nan
            recorder.step(**{"Loss/train": take_step(model, optimizer)})
    assert alerts() == [("non-finite", 4), ("non-finite", 10)]
    assert rgcore.open_run("run").health.loss.dropna().iloc[-1] > 0


def test_a_job_may_train_its_biases_alone():
    model = network()
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.ndim == 1], lr=0.01)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for _ in range(12):
            recorder.step(loss=take_step(model, optimizer))
    assert alerts() == []


@pytest.mark.parametrize(("first_zero", "expected"), [(1, ["not-training"]), (2, [])])
def test_a_gradient_of_zero_gets_an_alert_if_it_was_never_anything_else(first_zero, expected):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    options = CHEAP | {"watch": {"every": 2, "ignore": ["dead-units"]}}
    with rgcore.Recorder(model, "run", **options) as recorder:
        for step in range(1, 13):
            optimizer.zero_grad()
            weight = 1 if step < first_zero else 0
            (weight * loss_of(model)).backward()
            optimizer.step()
            recorder.step()
    assert [kind for kind, _ in alerts()] == expected


def test_huge_weights_are_still_finite():
    model = network()
    weight = model[0][0].weight.data.mul_(1e25).double()
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        recorder.step()
    row = rgcore.open_run("run").rows("health")[0]
    assert row["norm"] == pytest.approx(weight.norm().item())
    assert row["spectral_norm"] == pytest.approx(torch.linalg.matrix_norm(weight, 2).item())
    assert "the norm of 0.0.weight has reached" in rgcore.open_run("run").alerts.message.item()


@pytest.mark.parametrize("left_out", [["A", "B"], ["B"]])
def test_an_adapter_that_the_optimizer_lacks_is_said_to_be_left_out(left_out):
    model = network()
    model.add_module("lora_A", nn.Linear(12, 4, bias=False))
    model.add_module("lora_B", nn.Linear(4, 12, bias=False))
    nn.init.zeros_(model.lora_B.weight)
    model.forward = lambda batch: model[:2](batch) + model[2:](batch)
    lacking = [f"lora_{factor}.weight" for factor in left_out]
    held = [each for name, each in model.named_parameters() if name not in lacking]
    optimizer = torch.optim.SGD(held, lr=0.01)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for _ in range(10):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            recorder.step()
    message = rgcore.open_run("run").alerts.message.item()
    assert "lora_B.weight is not in the optimizer" in message


@pytest.mark.parametrize(
    ("fallen", "expected"), [("readout", []), ("value_head", []), ("first", ["rank-collapse"])]
)
def test_a_head_may_fall_to_rank_one_wherever_it_is_defined(fallen, expected):
    torch.manual_seed(0)
    names = ("readout", "value_head", "first", "second")
    model = nn.ModuleDict({name: nn.Linear(48, 48) for name in names})
    optimizer = sgd(model)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for step in range(1, 31):
            optimizer.zero_grad()
            features = model.second(model.first(torch.randn(64, 48)).tanh())
            (model.value_head(features) + model.readout(features)).square().mean().backward()
            optimizer.step()
            if step == 10:
                model[fallen].weight.data.fill_(0.02)
            recorder.step()
    assert [kind for kind, _ in alerts()] == expected
