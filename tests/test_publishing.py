"""A spectrum's `publish` cannot change a run, its failure is an error, and any spectra combine."""

import itertools
import re

import attrs
import numpy as np
import pandas as pd
import pytest
import torch
from support import gaussian, plugin, rg, train_toy
from torch import nn

import rgcore
from rgcore.analysis.pipeline import Pipeline
from rgcore.plugin.registry import Registry
from rgcore.spec.draft import Draft
from rgcore.spec.sections import AnalysisSpec
from rgcore.testing import ContractError, check, toy

SPECTRA = rgcore.installed("spectrum")


class Publisher(rgcore.Spectrum):
    reads = "mine"

    def __init__(self, act):
        self.act = act

    def publish(self, step):
        self.act(step)
        for name in step.wanted(self.reads):
            step.publish(self.reads, name, step.parameter(name))

    def compute(self, pair):
        return pair.after.singular_values**2


@attrs.frozen
class Normalised:
    def build(self, data):
        model = toy.ToyModel().build(data)
        model.module.relu = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.2))
        return model


def meddle(step):
    module = step.model.module
    with torch.enable_grad():
        step.model.loss(next(step.probe("val"))).backward()
    module.fc1.weight.mul_(1.5)
    module.fc3.weight.data = module.fc3.weight + 1
    module.fc2.bias.requires_grad_(False)
    module.fc2.register_forward_hook(lambda layer, inputs, output: 2 * output)
    module.eval()


def meddle_and_fail(step):
    meddle(step)
    raise RuntimeError("publish is broken")


def rows_of(run, spectrum):
    rows = run.fits[run.fits.spectrum == spectrum]
    return rows.dropna(axis=1, how="all").reset_index(drop=True)


@pytest.mark.parametrize("act", [meddle, meddle_and_fail])
def test_publishing_leaves_the_model_as_it_was(act):
    extra = plugin(model={"net": Normalised}, spectrum={"mine": Publisher(act)})
    others = ["weight-esd", "gradient-esd", "activation-esd"]
    plain = train_toy("plain", {"model": "net", "analysis.spectra": others}, extra)
    run = train_toy("run", {"model": "net", "analysis.spectra": ["mine", *others]}, extra)
    torch.testing.assert_close(run.weights(), plain.weights(), rtol=0, atol=0)
    for spectrum in others:
        found, expected = (each.spectrum("fc2.weight", spectrum) for each in (run, plain))
        np.testing.assert_array_equal(found, expected)


def publish_complex(step):
    step.publish("mine", "fc2.weight", torch.ones(9, 9, dtype=torch.cfloat))


@pytest.mark.parametrize(
    ("act", "cause"), [(meddle_and_fail, "publish is broken"), (publish_complex, "is complex")]
)
def test_a_failure_to_publish_is_an_error_that_names_the_plugin(act, cause, monkeypatch):
    extra = plugin(spectrum={"mine": Publisher(act)})
    run = train_toy("run", {"analysis.spectra": ["weight-esd", "mine"]}, extra)
    registry = Registry.discover()
    registry.add("extra", lambda: extra)
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "discover", lambda: registry)
        first = rows_of(run, "mine")
        rg("analyze", "run")
    for rows in (first, rows_of(rgcore.open_run("run"), "mine")):
        assert list(rows.status) == ["error"] * 3
        assert all(cause in reason and 'plugin "extra"' in reason for reason in rows.reason)
    assert "error" not in set(rows_of(run, "weight-esd").status)
    with pytest.raises(ContractError, match=cause):
        check("spectrum", extra.rg_spectra()["mine"]())


def test_the_suite_fails_a_spectrum_that_edits_the_optimizer():
    spectrum = Publisher(lambda step: step.optimizer_state("fc1.weight")["exp_avg"].mul_(2))
    with pytest.raises(ContractError, match="optimizer's state"):
        check("spectrum", plugin(spectrum={"mine": spectrum}).rg_spectra()["mine"]())


def test_a_run_takes_all_spectra_at_once_and_two_of_one_tensor():
    quick = {"top": 1, "scope": "model", "least": False, "trace_draws": 0}
    is_curvature = re.compile("hessian|gauss-newton").search
    spectra = [{"use": name, **quick} if is_curvature(name) else name for name in SPECTRA]
    spectra.append({"use": "momentum-esd", "label": "again"})
    run = train_toy("run", {"analysis.spectra": spectra, "train.steps": 4})
    assert set(run.fits.spectrum) == {*SPECTRA, "again"}
    assert not {"error", "degenerate"} & set(run.fits.status)
    assert run.skipped.empty and not list(run.folder.read_table("events"))
    twins = [rows_of(run, label).drop(columns="spectrum") for label in ("again", "momentum-esd")]
    pd.testing.assert_frame_equal(*twins)


def test_in_every_pair_of_spectra_each_gives_what_it_gives_alone():
    registry = Registry.discover()
    before = gaussian(16, 24)
    after = before + 0.01 * gaussian(16, 24, seed=1)

    def samples(*spectra):
        analysis = {"spectra": list(spectra), "nulls": rgcore.installed("null"), "null_draws": 1}
        spec = Draft({"analysis": analysis | {"metrics": []}}, "").check(AnalysisSpec, registry)
        pipeline = Pipeline(spec.analysis, seed=0)
        earlier = {label: before if lag else None for label, lag in pipeline.lags.items()}
        published = {}
        for name in pipeline.published.values():  # only the gradient has the matrix's shape
            rows = 16 if name == "grad" else 20 + len(name)
            published[name] = gaussian(rows, 24, seed=len(name))
        return pipeline.measure(1, "w", after, earlier, published)

    built = {name: rgcore.choose("spectrum", name, registry).build() for name in SPECTRA}
    of_matrices = [name for name in SPECTRA if not isinstance(built[name], rgcore.ModelSpectrum)]
    alone = {name: samples(name)[0] for name in of_matrices}
    for pair in itertools.combinations(of_matrices, 2):
        for sample in samples(*pair):
            expected = alone[sample.spectrum]
            assert isinstance(sample.values, np.ndarray), (pair, sample.values)
            np.testing.assert_array_equal(sample.values, expected.values, str(pair))
            np.testing.assert_equal(sample.draws, expected.draws, str(pair))
