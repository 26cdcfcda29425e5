import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT, refusal, rg, rg_json, sets

import rgcore
from rgcore.plugin.registry import Registry
from rgcore.spec.draft import Draft
from rgcore.spec.sections import Spec


def test_every_mistake_is_reported_at_once_before_any_work(spec):
    mistakes = sets(
        "optimizer.learing_rate=1e-4", "train.batch_size=2.9", 'optimizer.nesterov="false"'
    )
    lines = refusal("run", spec, "--out", "out", *mistakes).splitlines()
    assert len(lines) == 3
    assert any("optimizer.learing_rate" in line and 'Did you mean "lr"' in line for line in lines)
    assert any("train.batch_size must be a whole number, not 2.9" in line for line in lines)
    assert any("optimizer.nesterov must be true or false" in line for line in lines)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("analysis.matrices=fc1", "must be a list"),
        ("analysis.matrices=[fc9.weight]", 'nothing matches "fc9.weight"'),
        ("analysis.spectra=[core_flow]", 'Did you mean "core-flow"'),
        ("model.hidden=[8,2.9]", "must be a list of 2 (each a whole number), not [8, 2.9]"),
        ("model.hidden=[8]", "must be a list of 2"),
        ("analysis.matrices=[1]", "must be a list (each text)"),
        ("sweep.arms.a=1", "must be a table of tables"),
        ("optimizer.lr=nan", "must be a number"),
        ("optimizer.lr=1e-4", "optimizer: min_lr (0.002) is above lr"),
        ("train.batch_size=true", "whole number"),
        ("train.steps=0", "at least 1"),
        ("train.device=gpu", "auto, cpu, mps"),
        ("seed=-1", "at least 0"),
        ("capture.every=2", "does not store"),
        ("analysis.spectra=[{use='log-flow', lag=50}]", "a lag of 50"),
        ("analysis.fitter={alpha_min=11, alpha_max=10}", "must be below alpha_max"),
        ("data.path=nowhere", "not a folder"),
        ("model=gpt", "holds features"),
        ("capture.every='1'", 'a whole number or "analysis"'),
        ("train.precision=half", '"float32" or "bfloat16"'),
        ("schedule.warmup_steps=21", "the peak would never be reached"),
        ("sweep.next.rnak.train.steps=3", "no later stage"),
        ("a." * 40_000 + "b=1", "more than 100 deep"),
        ("seed=" + "[" * 5000, "more than 100 deep"),
        ("oops", "KEY=VALUE"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named(spec, change, cause):
    assert cause in refusal("check", spec, "--set", change)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"seed = ", "not valid TOML"),
        ("seed = 1".encode("utf-16"), "UTF-8"),
        (b"", "data is missing"),
        (b"a." * 40_000 + b"b = 1", "more than 100 deep"),
        (b"[" + b'"a,=". ' * 40_000 + b"b]", "more than 100 deep"),
    ],
    ids=lambda text: str(text[:20]),
)
def test_an_unreadable_spec_is_named(content, cause):
    Path("bad.toml").write_bytes(content)
    assert cause in refusal("run", "bad.toml")


def test_mistakes_in_a_table_do_not_hide_each_other():
    table = {
        "data": "mnist",
        "optimizer": {"use": "adamw", "lrr": 1, "min_lr": 0.5},
        "train": {"steps": 5, "epochs": 1, "batch_size": 0, "accumulate": 0},
        "capture": {"use": "none", "evry": 2},
        "analysis": {"spectra": ["log-flow", {"use": "log-flow", "lag": 0}]},
    }
    with pytest.raises(rgcore.InputError) as caught:
        Draft(table, "a.toml").check(Spec, Registry.discover())
    missing, *others = str(caught.value).splitlines()
    assert missing.startswith("a.toml: model is missing. Choose from: ")
    assert others == [
        'a.toml: optimizer.lrr is not an option of "adamw". Did you mean "lr"?',
        "a.toml: train: give only one of epochs and steps.",
        "a.toml: train.batch_size must be at least 1, not 0.",
        "a.toml: train.accumulate must be at least 1, not 0.",
        'a.toml: capture.evry is not an option. Did you mean "every"?',
        "a.toml: analysis.spectra.1.lag must be at least 1, not 0.",
        'a.toml: analysis.spectra lists "log-flow" twice. Drop one, or give it a `label`.',
    ]


def test_a_second_spec_generates_no_hook(spec, monkeypatch):
    Draft.read(spec).check(Spec, Registry.discover())
    monkeypatch.delattr("rgcore.spec.checking.make_dict_structure_fn")
    assert Draft.read(spec).override({"seed": 2}).check(Spec, Registry.discover()).seed == 2


def test_a_spec_saved_on_windows_is_the_same_spec(spec):
    Path("win.toml").write_bytes(b"\xef\xbb\xbf" + spec.read_bytes().replace(b"\n", b"\r\n"))
    assert rg_json("check", "win.toml") == rg_json("check", spec)


def test_naming_another_component_drops_the_old_options(spec):
    routing = rg_json("check", spec, "--set", "optimizer=adamw")["routing"]
    assert {(row["lr"], row["min_lr"]) for row in routing} == {(1e-3, 0.0)}


def test_the_stored_spec_has_every_default_and_runs_as_it_is(spec):
    first = rgcore.run(spec, "first")
    assert tomllib.loads((first.path / "spec.toml").read_text())["optimizer"]["momentum"] == 0.95
    assert rgcore.run(first.path / "spec.toml", "second").fits.equals(first.fits)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(file.name, marks=[pytest.mark.slow] if "screen" in file.name else [])
        for file in sorted(ROOT.glob("specs/*.toml"))
    ],
)
def test_every_shipped_spec_passes_from_any_folder(name):
    assert "ships with rg" in rg("check", f"specs/{name}").stderr


def test_the_pilot_plans_501_captures():
    plan = rg_json("check", "specs/mnist_muon.toml")
    assert (plan["steps"], plan["horizon"], plan["captures"]) == (500, 12_900, 501)
    assert plan["storage"] == "1.25 GiB"


@pytest.mark.parametrize(
    "arguments", ["--help", "list-plugins", "run specs/mnist_muon.toml --set x=1"]
)
def test_light_commands_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "rgcore", *arguments.split()]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "matplotlib", "pandas", "scipy"}
