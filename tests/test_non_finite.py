"""A run that went NaN says so at once, and first, from every entry point."""

import math
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from support import gaussian, rg, sets

import rgcore

QUICK = {"nulls": [], "capture": "none"}


def first_note(folder):
    return re.search('<p class="note">(.*?)</p>', Path(folder, "report.html").read_text())[1]


def test_weights_that_go_nan_under_a_loss_that_hides_it(capsys):
    model = torch.nn.Linear(16, 24).requires_grad_(False)
    with rgcore.Recorder(model, "run", **QUICK) as recorder:
        for step in range(1, 38):
            model.weight.add_(gaussian(24, 16, seed=step))
            if step == 25:
                model.weight[0, 0] = math.nan
            recorder.step(loss=1.0 if step < 25 else 0.0)
            assert ("weight holds NaN" in capsys.readouterr().err) == (step == 30)
    assert "has diverged" in capsys.readouterr().err
    run = rgcore.open_run("run")
    assert (run.status, set(run.summary.status)) == ("diverged", {"non-finite"})
    sentence = "The latest results are not finite. At step 30, weight holds NaN or infinity."
    assert first_note("run") == sentence
    assert "loss is 0" not in Path("run/report.html").read_text()
    assert rg("report", "run").output.startswith(sentence)


def test_a_loss_that_stays_nan_while_the_steps_are_skipped(capsys):
    with rgcore.Recorder(torch.nn.Linear(16, 24), "run", **QUICK) as recorder:
        for step in range(1, 6):
            recorder.step(loss=torch.tensor(1.0 if step < 3 else math.nan))
            assert ("at step 3, loss is NaN" in capsys.readouterr().err) == (step == 3)
    assert rgcore.open_run("run").status == "diverged"
    assert "At step 3, loss is NaN." in first_note("run")


def test_one_overflow_is_noted_and_kept_apart_from_what_was_not_logged():
    with rgcore.Recorder(torch.nn.Linear(16, 24), "run", **QUICK) as recorder:
        recorder.step(loss=math.nan, grad_norm=1.0)
        recorder.step(grad_norm=2.0)
        recorder.step(loss=0.5, grad_norm=math.inf)
    run = rgcore.open_run("run")
    assert run.status == "complete"
    assert first_note("run") == "At step 1, loss is NaN. Later values are finite."
    written = Path("run/metrics.csv").read_text().splitlines()
    assert written == ["step,loss,grad_norm", "1,nan,1.0", "2,,2.0", "3,0.5,inf"]
    overflowed, not_logged, last = run.metrics.loss
    assert math.isnan(overflowed) and not_logged is pd.NA and last == 0.5


def test_an_inspection_says_it_before_its_tables():
    for step, factor in ((1, 1.0), (2, math.nan), (3, math.nan)):
        weights = {"a.weight": gaussian(16, 24, seed=step), "b.weight": factor * gaussian(16, 24)}
        save_file(weights, f"step-{step}.safetensors")
    lines = rg("inspect", ".", "--null", "none", "--out", "run").output.splitlines()
    sentence = "The latest results are not finite. At step 2, b.weight holds NaN or infinity."
    assert lines[:2] == ["Warning: at step 2, b.weight holds NaN or infinity.", sentence]
    assert first_note("run") == sentence
    assert sum(line.startswith("b.weight") and "non-finite" in line for line in lines) == 3


def test_rg_run_says_it_before_its_tables(spec):
    changes = sets("optimizer.lr=1e30", "train.clip_norm=0")
    output = rg("run", spec, "--out", "run", *changes, status=1).output
    alert, summary = output.split("\n", 1)
    assert alert.startswith("Alert: At step 1, the norm of fc")
    assert summary.startswith("The run diverged")
    assert first_note("run").startswith("The run diverged")


@pytest.mark.parametrize(
    ("name", "status"),
    [("Loss/train", "diverged"), ("training_loss", "diverged"), ("loss_scale", "complete")],
)
def test_a_loss_is_known_by_its_usual_names(name, status):
    with rgcore.Recorder(torch.nn.Linear(16, 24), "run", **QUICK) as recorder:
        recorder.step(**{name: math.nan})
    assert rgcore.open_run("run").status == status
