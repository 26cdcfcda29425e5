"""Small deterministic jobs for the tests of the recorder, and a way to compare their folders."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import rgcore

CHEAP = {"null_draws": 1, "metrics": ["weightwatcher"]}


class Killed(Exception):
    """Ends a job before its time."""


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(20, 25), nn.Tanh(), nn.Linear(25, 17), nn.Linear(17, 15))


def batch(step):
    return torch.randn(64, 20, generator=torch.Generator().manual_seed(step))


def take_step(model, step, rate=0.5):
    """Plain SGD has no state, so the weights are all that a restart needs."""
    model.zero_grad()
    (loss := model(batch(step)).square().mean()).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= rate * parameter.grad
    return loss.detach()


def trained(steps, seed=0):
    model = network(seed)
    for step in range(1, steps + 1):
        take_step(model, step)
    return model


def train(recorder, model, first, last):
    for step in range(first, last + 1):
        recorder.step(step=step, loss=take_step(model, step))


def light_recorder(model, out="run", **options):
    """One that resumes, and analyses next to nothing."""
    light = {"every": 4, "matrices": "2.weight", "spectra": ["weight-esd"], "nulls": []}
    return rgcore.Recorder(model, out, resume=True, metrics=[], **light | options)


def aside(out="run"):
    """The recordings that are set aside there, oldest first."""
    places = sorted(Path(out).glob("set-aside/[0-9]*"), key=lambda place: int(place.name))
    return [rgcore.open_run(place) for place in places]


def steps_of(run, spectrum):
    return sorted(set(run.fits.step[run.fits.spectrum == spectrum]))


def events(run):
    return list(run.table("events").event) if "events" in run.folder.tables() else []


def assert_same(one, other):
    """To the last bit."""
    one, other = rgcore.open_run(one), rgcore.open_run(other)
    assert one.status == other.status == "complete", (
        one.manifest["error"],
        other.manifest["error"],
    )
    for table in ("fits", "metrics", "skipped"):
        frames = (getattr(run, table) for run in (one, other))
        pd.testing.assert_frame_equal(*frames, check_exact=True)
    assert one.captured_steps == other.captured_steps
    for step in one.captured_steps:
        for name in set(one.fits.matrix):
            np.testing.assert_array_equal(one.matrix(name, step), other.matrix(name, step))
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=0)
