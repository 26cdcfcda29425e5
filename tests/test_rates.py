"""An intervention sets one parameter's rate. The reference is torch, with a group for it."""

from pathlib import Path

import pytest
import schedulefree
import torch
from support import plugin, train_toy

import rgcore
from rgcore.testing import toy

NAME = "fc2.weight"
SEED = 3
STEPS = 8
BATCH = 16
QUICK = {"seed": SEED, "capture": "none", "analysis.spectra": []}
QUICK |= {"train": {"steps": STEPS, "batch_size": BATCH, "clip_norm": 0}}
WARMUP = {"schedule": {"use": "warmup-linear", "warmup_steps": 2}}


def factor(step):
    """It changes from step to step, is sometimes 0, and sometimes leaves the rate alone."""
    return (0.0, 3.0, None, 0.5)[step % 4]


class Scaler(rgcore.Intervention):
    needs_rates = (NAME,)

    def before_step(self, step):
        if factor(step.number) is not None:
            step.set_rate(NAME, factor(step.number) * step.rate(NAME))


def train(out, changes, intervention=None, **choices):
    extra = plugin(intervention={"scaler": intervention or Scaler()})
    return train_toy(out, QUICK | {"interventions": ["scaler"]} | changes, extra, **choices)


def plain_weights(make_optimizer):
    torch.manual_seed(SEED)
    model = toy.rg_models()["toy"]().build(toy.INFO)
    parameters = model.parameters()
    rest = [parameter for name, parameter in parameters.items() if name != NAME]
    optimizer = make_optimizer([{"params": rest}, {"params": [parameters[NAME]]}])
    peak = optimizer.param_groups[0]["lr"]
    schedule = rgcore.choose("schedule", WARMUP["schedule"]).build(STEPS, STEPS)
    dataset = toy.rg_datasets()["toy"]().build()
    dataset.load()
    batches = dataset.batches(SEED, BATCH, 0)

    getattr(optimizer, "train", lambda: None)()
    for step in range(1, STEPS + 1):
        rate = schedule(step - 1, peak, 0.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.param_groups[1]["lr"] = rate if factor(step) is None else factor(step) * rate
        optimizer.zero_grad()
        model.loss(next(batches)).backward()
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    return model.module.state_dict()


@pytest.mark.parametrize(
    ("use", "reference"),
    [
        ("adamw", torch.optim.AdamW),
        ("torch.optim.AdamW", torch.optim.AdamW),
        ("schedulefree.AdamWScheduleFree", schedulefree.AdamWScheduleFree),  # its state has rates
    ],
)
def test_it_trains_as_a_group_of_its_own_does_and_resumes(use, reference):
    options = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.0}
    changes = WARMUP | {"optimizer": {"use": use} | options}
    whole = train("whole", changes).weights()
    expected = plain_weights(lambda groups: reference(groups, **options))
    torch.testing.assert_close(dict(whole), dict(expected), rtol=0, atol=1e-6)

    train("parts", changes | {"train.max_steps": 5})
    torch.testing.assert_close(
        train("parts", changes, resume=True).weights(), whole, rtol=0, atol=0
    )


@pytest.mark.parametrize("use", ["muon", "torch.optim.Muon"])  # the second is joined with AdamW
def test_only_that_parameter_moves_further(use):
    changes = {"optimizer": {"use": use, "lr": 0.02}, "train.max_steps": 1}
    torch.manual_seed(SEED)
    first = toy.rg_models()["toy"]().build(toy.INFO).module.state_dict()
    plain = train("plain", changes, rgcore.Intervention()).weights()
    scaled = train("scaled", changes).weights()
    for name, start in first.items():
        expected = (plain[name] - start) * (factor(1) if name == NAME else 1)
        assert expected.norm() > 0
        torch.testing.assert_close(scaled[name] - start, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("needs", "moment", "rate", "cause"),
    [
        ((), "before_step", 0.1, "list it in needs_rates"),
        (("fc9.weight",), "before_step", 0.1, "no such parameter"),
        ((NAME,), "after_step", 0.1, "Call set_rate in before_step"),
        ((NAME,), "before_step", float("nan"), "finite number"),
    ],
)
def test_mistakes(needs, moment, rate, cause):
    intervention = rgcore.Intervention()
    intervention.needs_rates = needs
    setattr(intervention, moment, lambda step: step.set_rate(NAME, rate))
    with pytest.raises(rgcore.RgError, match=cause):
        train("run", {}, intervention)


@pytest.mark.parametrize(
    ("use", "needs", "cause"),
    [
        ("pytorch_optimizer.Prodigy", [NAME], "does not follow a separate rate"),
        # Here the first group, whose rate Prodigy takes for all, is among those that are set.
        ("pytorch_optimizer.Prodigy", None, "does not follow a separate rate"),
        ("torch.optim.Rprop", [NAME], "does not follow a separate rate"),  # only in its first step
        ("torch.optim.LBFGS", [NAME], "fails if a parameter has a group of its own"),
    ],
)
def test_an_optimizer_that_would_not_obey_is_refused_before_the_run(use, needs, cause):
    intervention = Scaler()
    intervention.needs_rates = needs or list(toy.ToyModel().build(toy.INFO).parameters())
    with pytest.raises(rgcore.InputError, match=cause):
        train("run", {"optimizer": use}, intervention)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "optimizer",
    [
        "pytorch_optimizer.SOAP",
        {"use": "pytorch_optimizer.SAM", "base_optimizer": "adamw"},
        {"use": "torch.optim.SGD", "lr": 1.0},
    ],
)
def test_a_late_start_a_closure_or_a_high_rate_is_no_reason_to_refuse(optimizer, capsys):
    assert train("run", {"optimizer": optimizer}).status == "complete"
    assert "could not check" not in capsys.readouterr().err


def test_the_shape_of_an_input(digits):
    info = rgcore.choose("dataset", {"use": "mnist", "path": str(digits)}).build().info
    assert info.input_shape == (1, 6, 6)
    assert rgcore.DataInfo("tokens", 16, 257).input_shape == (16,)
    with pytest.raises(ValueError, match="cannot have the shape"):
        rgcore.DataInfo("features", 35, 10, input_shape=(1, 6, 6))
