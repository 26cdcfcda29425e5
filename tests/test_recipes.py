"""Runs are resumed, skipped or pooled only if all that decides their numbers is the same."""

import importlib
import json
import math
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from kills import fingerprint
from support import plugin, refusal, rg, rg_json, sets, train_toy, write_digits

import rgcore
from rgcore.plugin.registry import Registry

EDITABLE = """
import attrs, rgcore
from . import numbers

class Scaled(rgcore.Spectrum):
    def compute(self, pair):
        return pair.after.singular_values ** numbers.POWER

@attrs.frozen
class Spectrum:
    def build(self):
        return Scaled()

@attrs.frozen
class Schedule:
    def build(self, steps, steps_per_epoch):
        return lambda update, peak, floor: peak / numbers.POWER

rg_spectra = rgcore.hookimpl(lambda: {"scaled": Spectrum})
rg_schedules = rgcore.hookimpl(lambda: {"scaled": Schedule})
"""


@pytest.fixture
def edit_plugin(monkeypatch, tmp_path):
    """`edit(power)` rewrites a module of an installed plugin, and leaves its version."""
    (package := tmp_path / "rg_editable").mkdir()
    (package / "__init__.py").write_text(EDITABLE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    discover = Registry.discover

    def with_plugin():
        registry = discover()
        registry.add("editable", lambda: importlib.import_module("rg_editable"), "theirs", "1.0")
        return registry

    def edit(power):
        (package / "numbers.py").write_text(f"POWER = {power}\n")
        for name in ("rg_editable", "rg_editable.numbers"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    monkeypatch.setattr(Registry, "discover", with_plugin)
    edit(1)
    return edit


def test_edited_training_code_is_neither_joined_nor_pooled(spec, edit_plugin):
    def run(out, *more):
        return ("run", spec, "--out", out, *sets("schedule=scaled", "capture=none", *more))

    rg(*run("runs/old", "seed=1", "train.max_steps=4"))
    rg(*run("half", "train.max_steps=2"))
    edit_plugin(2)
    for more in ("train.max_steps=2", "train.max_steps=4"):
        assert "editable: was" in refusal(*run("half", more), "--resume")
    rg(*run("runs/new", "seed=2", "train.max_steps=4"))
    apart = rg_json("compare", "runs", "--out", "out")
    assert {row["key"] for row in apart["differences"]} == {"code of editable"}
    assert {row["n"] for row in apart["arms"]} == {1}
    pooled = rg_json("compare", "runs", "--out", "out", "--allow-changed-code")
    assert {row["n"] for row in pooled["arms"]} == {2}
    rg(*run("half", "train.max_steps=4"), "--resume", "--allow-changed-code")
    assert "changed part-way" in " ".join(rg_json("compare", "half", "--out", "out")["findings"])


def as_an_earlier_release_left_it(folder, digest):
    """Its bundled plugins had other names and other source, of which it stored digests."""
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    manifest["plugins"]["renamed-since"] = {"provider": "rgcore", "version": "0.3.0"}
    manifest["code"] |= dict.fromkeys(manifest["plugins"], digest)
    Path(folder, "manifest.json").write_text(json.dumps(manifest))
    settings = Path(folder, "analysis/1/settings.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"code": manifest["code"]}))


def test_runs_of_other_releases_resume_and_pool_with_no_flag(spec):
    quick = {"capture": "none", "analysis.nulls": [], "train.steps": 4}
    for seed, steps in ((1, 2), (2, 4), (3, 4)):
        run = rgcore.run(spec, f"runs/{seed}", quick | {"seed": seed, "train.max_steps": steps})
        assert run.manifest["code"] == {}
    as_an_earlier_release_left_it("runs/1", "a" * 12)
    as_an_earlier_release_left_it("runs/2", "b" * 12)
    resumed = rgcore.run(spec, "runs/1", quick | {"seed": 1, "train.max_steps": 4}, resume=True)
    assert (resumed.manifest["step"], resumed.manifest["analysis"]) == (4, 1)
    pooled = rg_json("compare", "runs", "--out", "out")
    assert {row["n"] for row in pooled["arms"]} == {3}
    assert not any(row["note"] for row in pooled["runs"])
    assert "part-way" not in " ".join(pooled["findings"])


@pytest.mark.parametrize("providers", [("rgcore", "theirs"), ("theirs", "rgcore")])
def test_a_users_copy_of_a_bundled_plugin_is_other_code(spec, edit_plugin, monkeypatch, providers):
    def provide_from(provider):
        def add(registry, name, load, given="", version=""):
            real_add(registry, name, load, provider if name == "editable" else given, version)

        monkeypatch.setattr(Registry, "add", add)

    real_add = Registry.add
    run = ("run", spec, "--out", "run", "--resume", *sets("schedule=scaled", "capture=none"))
    provide_from(providers[0])
    rg(*run, *sets("train.max_steps=2"))
    provide_from(providers[1])
    assert "bundled with rg" in refusal(*run, *sets("train.max_steps=3"))


def test_a_refit_does_not_pass_off_stale_spectra(spec, edit_plugin):
    changes = {"analysis.spectra": ["scaled"], "analysis.nulls": [], "train.steps": 6}
    stored = rgcore.run(spec, "stored", changes)
    rgcore.run(spec, "resumed", changes)
    rgcore.run(spec, "bare", changes | {"capture": "none"})
    first = stored.spectrum("fc1.weight", "scaled")
    edit_plugin(2)
    refit = sets("analysis.drop_largest=1")
    rg("analyze", "stored", *refit)
    for run in (stored, rgcore.run(spec, "resumed", changes, resume=True)):
        assert run.spectrum("fc1.weight", "scaled") == pytest.approx(first**2)
        # No code can make the earlier spectra any more, so they stay.
        with np.load(run.path / "analysis/1/spectra/6.npz") as earlier:
            assert earlier["fc1.weight/scaled"] == pytest.approx(first)
    for _ in range(2):
        assert "The code of editable has changed" in rg("analyze", "bare", *refit).stderr


def test_the_analysis_that_training_reads_is_part_of_the_recipe():
    class Brake(rgcore.Intervention):
        def after_step(self, step):
            if fit := step.latest_fit("fc2.weight"):
                step.set_update("fc2.weight", step.update("fc2.weight") / fit.alpha)

    def train(out, changes, **choices):
        extra = plugin(intervention={"brake": Brake()})
        return train_toy(out, {"interventions": ["brake"]} | changes, extra, **choices)

    train("runs/a", {"train.max_steps": 8})
    with pytest.raises(rgcore.InputError, match=r"analysis\.every: was 4, is now 2"):
        train("runs/a", {"analysis.every": 2}, resume=True)
    rg("analyze", "runs/a", *sets("analysis.fitter.alpha_max=1.5"))
    assert (
        "alpha_max" not in tomllib.loads(Path("runs/a/spec.toml").read_text())["analysis"]["fitter"]
    )
    unread = {"analysis.null_draws": 2}
    train("runs/a", unread, resume=True)
    train("whole", unread)
    assert fingerprint("runs/a") == fingerprint("whole")
    train("runs/b", {"analysis.every": 2, "seed": 2})
    result = rg_json("compare", "runs", "--out", "out")
    assert {row["arm"] for row in result["arms"]} == {"a", "b"}


def test_an_ended_run_is_not_passed_off_for_other_data(spec):
    data = sets(f"data.path={write_digits(Path('data'))}", "train.steps=4")
    rg("run", spec, "--out", "run", *data)
    write_digits(Path("data"), seed=1)
    assert "train_sha256" in refusal("run", spec, "--out", "run", "--resume", *data)


def test_a_resume_keeps_what_analyze_added(spec):
    again = ("run", spec, "--out", "run", "--resume", *sets("analysis.spectra=[weight-esd]"))
    short = sets("train.max_steps=3")
    rg(*again, *short)
    rg("analyze", "run", *sets("analysis.bootstrap=3"))
    run, table = rgcore.open_run("run"), Path("run/fits.csv").read_bytes()
    rg(*again, *short)
    assert Path("run/fits.csv").read_bytes() == table
    rg(*again, *short, *sets("analysis.drop_largest=1"))
    assert {"gof_p", "trimmed_alpha"} <= set(run.fits)
    rg(*again, *sets("train.max_steps=6"))
    assert run.fits.bootstrap_fits.notna().all() and "trimmed_alpha" not in run.fits


COSINE = {"schedule": "warmup-cosine", "optimizer.lr": 0.5, "optimizer.min_lr": 0.1}
EVERY_STEP = {"train.eval_every": 1, "analysis.spectra": []}


def cosine(steps):
    return [0.3 + 0.2 * math.cos(math.pi * i / (steps - 1)) for i in range(steps)]


def test_max_steps_goes_past_the_horizon_or_is_it():
    past = train_toy("past", COSINE | EVERY_STEP | {"train.steps": 5, "train.max_steps": 8})
    assert list(past.metrics.lr_adamw[1:]) == pytest.approx([*cosine(5), 0.1, 0.1, 0.1])
    alone = COSINE | EVERY_STEP | {"train.steps": None, "train.max_steps": 9}
    assert list(train_toy("alone", alone).metrics.lr_adamw[1:]) == pytest.approx(cosine(9))
    with pytest.raises(rgcore.InputError, match=r"Add train\.steps = 9"):
        train_toy("alone", alone | {"train.max_steps": 11}, resume=True)
    longer = train_toy("alone", alone | {"train.steps": 9, "train.max_steps": 11}, resume=True)
    assert list(longer.metrics.lr_adamw[1:]) == pytest.approx([*cosine(9), 0.1, 0.1])


def test_a_constant_rate_needs_no_horizon_to_be_extended():
    for out, steps in (("parts", 4), ("parts", 9), ("whole", 9)):
        train_toy(out, {"train.steps": None, "train.max_steps": steps}, resume=True)
    assert fingerprint("parts") == fingerprint("whole")


@pytest.mark.parametrize("column", ["val_loss", "step", "grad_norm", "lr_adamw"])
def test_an_interventions_column_overwrites_none(column):
    meddler = type("Meddler", (rgcore.Intervention,), {"metrics": lambda _: {column: 0}})()
    with pytest.raises(rgcore.InputError, match=f'"{column}", which is taken'):
        train_toy("run", {"interventions": ["m"]}, plugin(intervention={"m": meddler}))
