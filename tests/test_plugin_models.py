"""What a user's own model may be: with no list of matrices, with hidden state, or complex."""

import itertools
from collections import OrderedDict

import attrs
import numpy as np
import pytest
import safetensors.torch
import torch
from support import plugin, train_toy
from torch import nn

import rgcore
from rgcore.testing import check, toy


def model_plugin(make):
    """Its model "net" is the module that `make()` gives, with no matrices listed."""

    @attrs.frozen
    class Net:
        def build(self, data):
            return rgcore.Model(make(), {})

    return plugin(model={"net": Net})


def perceptron(middle):
    first = nn.Linear(toy.INFO.input_size, 24)
    last = nn.Linear(24, toy.INFO.classes)
    return nn.Sequential(OrderedDict(fc1=first, middle=middle, fc2=nn.Linear(24, 24), fc3=last))


def train(out, make_middle, changes=None, **choices):
    extra = model_plugin(lambda: perceptron(make_middle()))
    return train_toy(out, {"model": "net"} | (changes or {}), extra, **choices)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)


def test_a_plugins_model_has_its_matrices_and_roles_inferred():
    run = train("run", nn.ReLU, {"analysis.matrices": ["*"], "optimizer": "muon"})
    assert set(run.fits.matrix) == {"fc1.weight", "fc2.weight", "fc3.weight"}
    roles = [matrix["role"] for matrix in run.manifest["matrices"]]
    assert roles == ["hidden", "hidden", "head"]
    check("model", model_plugin(lambda: perceptron(nn.ReLU())).rg_models()["net"]())


class Ramp:
    def __init__(self):
        self.done = 0


class Stateful(nn.Module):
    """Every kind of state that `state_dict()` leaves out has a say in its output."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.history = []
        self.mean = torch.zeros(24)
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.noise = torch.Generator().manual_seed(1)
        self.numbers = np.random.default_rng(2)
        self.ramp = Ramp()
        self.dropout = nn.Dropout(0.3).eval()  # as a pretrained model comes

    def forward(self, x):
        self.calls += 1  # in evaluation too
        if not self.training:
            return x
        self.history.append(float(x.detach().mean()))
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        self.drift += 0.01
        self.ramp.done += 1
        self.first_mean = getattr(self, "first_mean", self.mean)
        shift = sum(self.history) + self.drift + self.numbers.random() + self.first_mean
        noise = torch.randn(x.shape, generator=self.noise)
        scale = 1 + self.calls / 20 + self.ramp.done / 30
        return self.dropout(x - self.mean + shift + noise) * scale


def test_state_outside_the_state_dict_is_resumed_and_owes_nothing_to_evaluation(capsys):
    whole = train("whole", Stateful, {"train.eval_every": 1})
    train("parts", Stateful, {"train.max_steps": 5})
    assert_same_weights(train("parts", Stateful, resume=True), whole)
    assert "could not" not in capsys.readouterr().err


class Unstorable(nn.Module):
    def __init__(self):
        super().__init__()
        self.ticks = itertools.count()
        self.activation = torch.relu

    def forward(self, x):
        if self.training and next(self.ticks) > 2:
            self.activation = torch.tanh
        return self.activation(x)


def test_state_that_no_checkpoint_can_hold_is_named():
    train("run", Unstorable, {"train.max_steps": 5})
    run = train("run", Unstorable, resume=True)
    (event,) = run.folder.read_table("events")
    assert "middle.activation, " in event["message"] and "middle.ticks" in event["message"]


class Wave(nn.Linear):
    def __init__(self):
        super().__init__(24, 24, bias=False, dtype=torch.cfloat)

    def forward(self, x):
        return super().forward(x.to(torch.cfloat)).abs()


@pytest.mark.parametrize("large_model", [2**24, 0])
@pytest.mark.parametrize("optimizer", ["sgd", "torch.optim.AdamW"])
def test_a_complex_layer_is_trained_and_skipped(optimizer, large_model, monkeypatch):
    monkeypatch.setattr("rgcore.training.snapshots.LARGE_MODEL", large_model)
    run = train("run", Wave, {"optimizer": optimizer, "analysis.matrices": ["*"]})
    assert run.status == "complete" and run.weights()["middle.weight"].is_complex()
    assert set(run.fits.matrix) == {"fc1.weight", "fc2.weight", "fc3.weight"}
    assert list(run.skipped.tensor) == ["middle.weight"] and "complex" in run.skipped.reason[0]


def test_an_intervention_sees_the_updates_of_a_complex_model():
    class Watch(rgcore.Intervention):
        def before_step(self, step):
            self.before = {name: p.clone() for name, p in step.model.parameters().items()}

        def after_step(self, step):
            for name, before in self.before.items():
                torch.testing.assert_close(step.update(name), step.parameter(name) - before)

    extra = model_plugin(lambda: perceptron(Wave()))
    extra.rg_interventions = plugin(intervention={"watch": Watch()}).rg_interventions
    changes = {"model": "net", "optimizer": "sgd", "interventions": ["watch"]}
    assert train_toy("run", changes, extra).status == "complete"


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": "adamw"},
        {"optimizer": "muon"},
        {"optimizer": {"use": "torch.optim.SGD", "to_adamw": ["middle.*"]}},
        {"optimizer": "sgd", "analysis.matrices": ["middle.*"]},
    ],
)
def test_what_cannot_take_a_complex_layer_says_so(changes):
    with pytest.raises(rgcore.InputError, match=r"middle\.weight.* is complex"):
        train("run", Wave, changes)


def test_weights_that_could_not_be_saved_are_refused_before_training():
    with pytest.raises(rgcore.InputError, match=r"middle\.weight is complex128"):
        train("run", lambda: nn.Linear(24, 24, dtype=torch.cdouble), {"optimizer": "sgd"})


def test_a_complex_layer_is_skipped_in_files_and_recordings():
    module = perceptron(Wave())
    safetensors.torch.save_file(module.state_dict(), "model.safetensors")
    with rgcore.Recorder(module, "recorded") as recorder:
        recorder.step()
    for run in (rgcore.inspect("model.safetensors", out="file"), rgcore.open_run("recorded")):
        assert "middle.weight" not in set(run.fits.matrix)
        (reason,) = run.skipped.query("tensor == 'middle.weight'").reason
        assert "complex" in reason


SPLIT = """
import torch

def split(model, lr=0.1):
    found = list(model.parameters())
    groups = [{"params": found[:2], "lr": lr / 50}, {"params": found[2:4]}]
    return torch.optim.SGD([*groups, {"params": found[4:], "lr": lr / 2}], lr=lr)
"""


def test_each_group_of_an_optimizer_shows_its_own_rate(tmp_path):
    (tmp_path / "groups.py").write_text(SPLIT)
    optimizer = {"use": "groups.py:split", "lr": 0.1, "min_lr": 0.01}
    changes = {"optimizer": optimizer, "schedule": "warmup-cosine", "train.eval_every": 1}
    rates = train_toy("run", changes).metrics.filter(regex="^lr_").dropna()
    peaks = {"lr_split": 0.1, "lr_split-group0": 0.002, "lr_split-group2": 0.05}
    assert rates.iloc[0].to_dict() == pytest.approx(peaks)
    floors = {"lr_split": 0.01, "lr_split-group0": 0.002, "lr_split-group2": 0.01}
    assert rates.iloc[-1].to_dict() == pytest.approx(floors)
    with pytest.raises(rgcore.InputError, match=r"min_lr \(0.2\) is above lr \(0.1\)"):
        train_toy("high", {"optimizer": optimizer | {"min_lr": 0.2}})
