import copy
import json
import math
import shutil
from pathlib import Path

import numpy as np
import plain_spectra as plain
import pytest
import torch
from support import plugin, refusal, rg, rg_json, sets, train_toy

import rgcore
from rgcore.testing import toy

CPU = {"train.device": "cpu"}


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("sgd", lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9, nesterov=True)),
        ("adamw", lambda groups: torch.optim.AdamW(groups, 0.05)),
    ],
)
def test_a_run_equals_the_plain_loop(name, theirs):
    changes = {"optimizer": {"use": name, "lr": 0.05, "min_lr": 0.01, "weight_decay": 0.1}}
    changes |= {"schedule": {"use": "warmup-cosine", "warmup_steps": 3}, "train.eval_every": 1}
    run = train_toy("run", changes | CPU | {"train.accumulate": 2, "train.clip_norm": 0.5})
    torch.manual_seed(1337)
    model, batches = toy.ToyModel().build(toy.INFO), toy.Clusters().batches(1337, 128, 0)
    parameters = list(model.module.parameters())
    optimizer = theirs([{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in parameters])
    rates = [0.05 * (i + 1) / 3 for i in range(3)]
    rates += [0.01 + 0.02 * (1 + math.cos(math.pi * i / 8)) for i in range(9)]
    clipped, ratios = [], []
    for rate in rates:
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] = rate
        (sum(model.loss(next(batches)) for _ in range(2)) / 2).backward()
        clipped.append(bool(torch.nn.utils.clip_grad_norm_(parameters, 0.5) > 0.5))
        old = [p.detach().clone() for p in parameters]
        optimizer.step()
        moves = zip(parameters, old, strict=True)
        ratios += [float((p.detach() - was).norm() / was.norm()) for p, was in moves if p.ndim > 1]
    torch.testing.assert_close(run.weights(), dict(model.module.state_dict()), atol=2e-4, rtol=0)
    assert list(run.metrics[f"lr_{name}"][1:]) == pytest.approx(rates)
    assert run.metrics.clip_fraction.iloc[-1] == pytest.approx(np.mean(clipped))
    assert run.metrics.max_update_ratio.iloc[-1] == pytest.approx(max(ratios), rel=1e-4)


def test_looking_does_not_change_the_weights(spec):
    others = [
        {},
        {"capture": "none", "analysis.spectra": [], "train.eval_every": 20},
        {"capture.dtype": "float16", "analysis.every": 1, "analysis.null_draws": 5},
    ]
    runs = [rgcore.run(spec, f"run{i}", changes) for i, changes in enumerate([{}, *others])]
    assert len({(run.path / "final.safetensors").read_bytes() for run in runs}) == 1
    assert (runs[0].path / "fits.csv").read_bytes() == (runs[1].path / "fits.csv").read_bytes()


def test_fits_are_of_the_captured_weights_at_each_lag():
    lags = {"back-3": 3, "from-start": "start"}
    spectra = [{"use": "log-flow", "lag": lag, "label": label} for label, lag in lags.items()]
    run = train_toy("run", {"analysis.spectra": spectra})
    assert run.captured_steps == [0, 1, 4, 5, 8, 9, 12]
    for label, earlier in (("back-3", 5), ("from-start", 0)):
        flow = plain.relative_flow(run.matrix("fc2.weight", earlier), run.matrix("fc2.weight", 8))
        found = run.spectrum("fc2.weight", label, 8)
        np.testing.assert_allclose(found, plain.log_deviation(flow)[-len(found) :], rtol=1e-6)
    unstored = train_toy("unstored", {"analysis.spectra": spectra, "capture": "none"})
    assert unstored.fits.equals(run.fits) and not (unstored.path / "captures").exists()


def test_best_weights_have_the_lowest_validation_loss():
    run = train_toy(
        "run", {"optimizer.lr": 0.3, "train.eval_every": 1, "train.max_steps": 10} | CPU
    )
    model = toy.ToyModel().build(toy.INFO)
    model.module.load_state_dict(run.weights("best"))
    assert run.metrics.val_loss.idxmin() < 10
    assert model.evaluate(toy.Clusters().probe("val"))["loss"] == pytest.approx(
        run.metrics.val_loss.min()
    )


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_state():
    class Poison(rgcore.Intervention):
        def before_step(self, step):
            if step.number == 7:
                step.parameter("fc1.weight").grad.fill_(torch.nan)

    extra = plugin(intervention={"poison": Poison()})
    run = train_toy("run", {"interventions": ["poison"], "capture.every": 1}, extra)
    assert (run.status, run.manifest["step"], run.captured_steps[-1]) == ("diverged", 6, 6)
    torch.testing.assert_close(
        run.weights(), train_toy("six", {"train.max_steps": 6}).weights(), rtol=0, atol=0
    )


def test_divergence_exits_with_1(spec):
    arguments = ("run", spec, *sets("optimizer=sgd", "optimizer.lr=1e30", "train.clip_norm=0"))
    assert rg_json(*arguments, status=1)["status"] == "diverged"
    assert "diverged" in refusal(*arguments, "--resume", status=1)


def test_an_intervention_reaches_updates_momentum_fits_and_epoch_ends():
    seen = {}

    class Meddler(rgcore.Intervention):
        def after_step(self, step):
            state = step.optimizer_state("fc2.weight")
            seen[step.number] = (
                step.ends_epoch,
                step.latest_fit("fc2.weight"),
                copy.deepcopy(state),
            )
            step.set_update("fc1.weight", 0 * step.update("fc1.weight"))
            state["exp_avg"].zero_()

    run = train_toy(
        "run", {"interventions": ["meddler"]}, plugin(intervention={"meddler": Meddler()})
    )
    assert [number for number, (ends, *_) in seen.items() if ends] == [4, 8, 12]
    assert [seen[step][1].alpha for step in (1, 4, 5)] == list(run.fits.alpha[[0, 0, 1]])
    assert run.matrix("fc1.weight", 0).equal(run.matrix("fc1.weight", 12))
    assert seen[12][2]["exp_avg"].any()


def test_a_plugin_that_raises_costs_one_row():
    class Fussy(rgcore.Spectrum):
        def compute(self, pair):
            return pair.after.singular_values ** (1 // (pair.name != "fc1.weight"))

    changes = {"analysis.spectra": ["fussy", "weight-esd"], "analysis.matrices": ["fc[12]*"]}
    run = train_toy("run", changes, plugin(spectrum={"fussy": Fussy()}))
    failed = run.fits.query("status == 'error'")
    assert run.status == "complete" and len(failed) == 4 and set(failed.matrix) == {"fc1.weight"}
    assert 'spectrum "fussy" of plugin "extra" failed: ZeroDivisionError' in failed.reason.iloc[0]


def test_only_a_run_is_ever_overwritten(spec):
    rg("run", spec, "--out", "run")
    Path("run/notes.txt").write_text("mine")
    assert "--overwrite" in refusal("run", spec, "--out", "run")
    rg("run", spec, "--out", "run", "--overwrite", "--set", "train.steps=5")
    assert rgcore.open_run("run").captured_steps == [0, 1, 2, 3, 4, 5]
    assert Path("run/notes.txt").read_text() == "mine"
    Path("thesis").mkdir()
    Path("thesis/manifest.json").write_text("{}")
    assert "not an rg run" in refusal("run", spec, "--out", "thesis", "--overwrite")
    assert json.loads(Path("thesis/manifest.json").read_text()) == {}


def test_storage_is_estimated_and_limited(spec, monkeypatch):
    estimate = rg_json("check", spec)["capture_bytes"]
    chunks = rgcore.run(spec, "run").path.glob("captures/*/c.*")
    assert estimate == sum(file.stat().st_size - 4 + 4096 for file in chunks)
    usage = shutil.disk_usage(".")
    long = ("run", "specs/mnist_muon.toml", "--set", "train.max_steps=")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**40))
    assert "32.3 GiB, which is over 8 GiB" in refusal(*long)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**30))
    assert "1 GiB free" in refusal(*long, "--allow-large-capture")
    assert not Path("runs").exists()


@pytest.mark.parametrize("has_it", [False, True])
def test_bfloat16_on_a_cpu_without_it_is_called_slow(spec, monkeypatch, has_it):
    monkeypatch.setattr("rgcore.training.launch.cpu_has_bfloat16", lambda: has_it)
    changes = sets("train.precision=bfloat16", "train.max_steps=1", "train.device=cpu")
    assert ("no bfloat16 instructions" in rg("run", spec, *changes).stderr) != has_it


def test_the_progress_line_says_which_step_its_loss_is_from(monkeypatch, capsys):
    monkeypatch.setattr("rgcore.base.console.SECONDS_BETWEEN_LOG_LINES", -1)
    train_toy("run", CPU | {"train.eval_every": 4})
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "step 6, val" in line]
    assert line.endswith(" at step 4")
