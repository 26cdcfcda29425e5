"""What a third party's report can read of a run and add to it, through public names alone."""

import math
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, gaussian, toy

import rgcore


@pytest.fixture
def run():
    return rgcore.open_run(shutil.copytree(ROOT / "tests/stored/v1", "run"))


def test_a_run_says_what_it_is(run):
    manifest = run.manifest
    for each in (run, run.snapshot()):
        assert (each.kind, each.status) == ("training", "complete")
        assert each.record.step == manifest["step"]
        assert each.spec["optimizer"] == manifest["spec"]["optimizer"]
        assert [matrix.name for matrix in each.matrices] == [
            matrix["name"] for matrix in manifest["matrices"]
        ]
        assert each.non_finite is None


def test_rows_and_frames_agree(run):
    for name in run.tables:
        assert len(run.rows(name)) == len(run.table(name))
    assert [row["val_loss"] for row in run.rows("metrics")] == list(run.metrics.val_loss)
    assert [row.step for _, rows in run.fits_by_step() for row in rows] == list(run.fits.step)
    assert run.rows("absent") == []
    with pytest.raises(rgcore.InputError, match='Did you mean "summary"'):
        run.table("sumary")


def test_spectra_come_with_their_null_draws():
    weights = gaussian(24, 40)
    run = rgcore.inspect({"w": weights}, spectra="weight-esd", null_draws=3, metrics=[])
    ((_, rows),) = run.fits_by_step()
    (spectrum,) = run.spectra(rows)

    expected = np.linalg.svd(weights.double().numpy(), compute_uv=False)[::-1] ** 2
    np.testing.assert_allclose(spectrum.values / spectrum.values[-1], expected / expected[-1], 1e-4)
    draws = spectrum.draws["random-signs"]
    assert len(draws) == 3
    for draw in draws:  # random signs keep the Frobenius norm
        assert draw.sum() == pytest.approx(spectrum.values.sum(), rel=1e-4)


def test_a_derived_table_comes_back_with_its_types(run):
    rows = [{"where": "7", "size": np.int64(7), "ratio": math.inf}, {"where": "=1+1"}]
    run.write_table("findings", rows, columns=["kind"])

    again = rgcore.open_run(run.path)
    assert again.rows("findings") == [
        {"kind": None, "where": "7", "size": 7, "ratio": math.inf},
        {"kind": None, "where": "=1+1", "size": None, "ratio": None},
    ]
    text = (run.path / "findings.csv").read_text()
    assert text == "kind,where,size,ratio\n,7,7,inf\n,'=1+1,,\n"

    run.write_table("findings", [], columns=["kind", "text"])
    assert list(again.table("findings").columns) == ["kind", "text"]
    assert again.table("findings").empty


@pytest.mark.parametrize("name", ["fits", "Metrics", "events", "../up", ".hidden"])
def test_a_derived_table_cannot_take_a_place_of_rgs(run, name):
    before = sorted(run.path.rglob("*"))
    with pytest.raises(rgcore.InputError):
        run.write_table(name, [{"a": 1}])
    assert sorted(run.path.rglob("*")) == before


def test_a_derived_file_leaves_the_users_own_alone(run):
    run.write_file("notes.txt", "by a plugin")
    (run.path / "mine.csv").write_text("by the user")
    run.write_table("mine", [{"a": 1}])
    assert (run.path / "notes.txt").read_text() == "by a plugin"
    assert (run.path / "mine.csv").read_text() == "by the user"


@pytest.mark.slow
def test_reading_a_run_loads_neither_torch_nor_pandas(run):
    script = """
import sys, rgcore, rgcore.seams.runs
run = rgcore.open_run("run")
assert run.rows("summary") and run.matrices and run.columns and run.non_finite is None
assert list(run.spectra(next(run.fits_by_step())[1]))
assert not {"torch", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def train_with_hooks(**hooks):
    """A short run. Each keyword is a plugin, and its value what that does when the run ends."""
    plugins = {"toy": toy}
    for name, hook in hooks.items():
        plugins[name] = SimpleNamespace(rg_run_finished=rgcore.hookimpl(hook))
    table = {"data": "toy", "model": "toy", "optimizer": "adamw", "train": {"steps": 2}}
    table["analysis"] = {"matrices": ["fc2.weight"], "nulls": []}
    return rgcore.run(table, "run", plugins=plugins)


def test_a_plugin_cannot_replace_the_file_of_another(capsys):
    run = train_with_hooks(
        first=lambda run: run.write_file("card.md", "first"),
        second=lambda run: run.write_file("card.md", "second"),
        third=lambda run: run.write_file("report.html", "third"),
        usurper=lambda run: run.write_file("set-aside", "usurper"),
    )
    assert run.status == "complete"
    assert (run.path / "card.md").read_text() == "first"
    assert "<html" in (run.path / "report.html").read_text()
    assert not (run.path / "set-aside").exists()
    assert 'card.md is a file of the plugin "first"' in capsys.readouterr().err


def test_a_hook_that_exits_does_not_end_the_run(capsys):
    run = train_with_hooks(early=lambda run: sys.exit(0))
    assert run.status == "complete"
    assert (run.path / "report.html").is_file()
    assert 'of the plugin "early" failed' in capsys.readouterr().err
