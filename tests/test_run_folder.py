"""Reading a run again: other analyses, damage, other readers, and old versions."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, gaussian, refusal, rg, rg_json, sets

import rgcore


@pytest.fixture
def run(spec):
    return rgcore.run(spec, "run")


def chunk(step):
    return Path(f"run/captures/fc2.weight/c.{step}.0.0")


def flip(file, at=100):
    data = bytearray(file.read_bytes())
    data[at] ^= 4
    file.write_bytes(data)


def swap(step):
    one, other = chunk(step).read_bytes(), chunk(7).read_bytes()
    chunk(step).write_bytes(other)
    chunk(7).write_bytes(one)


DAMAGE = {
    "flipped": lambda step: flip(chunk(step)),
    "truncated": lambda step: chunk(step).write_bytes(chunk(step).read_bytes()[:-9]),
    "missing": lambda step: chunk(step).unlink(),
    "swapped": swap,
}


def test_analyze_equals_a_run_with_those_settings(spec, run):
    changes = sets("analysis.spectra=[log-flow,update-esd]", "analysis.every=5")
    summary = rg_json("analyze", "run", *changes)
    assert summary == rg_json("run", spec, "--out", "direct", *changes)["summary"]
    assert Path("run/fits.csv").read_text() == Path("direct/fits.csv").read_text()
    assert "only analysis" in refusal("analyze", "run", "--set", "optimizer.lr=1")


def test_refitting_needs_no_weights(spec):
    fitter = sets("analysis.fitter.alpha_max=3", "analysis.drop_largest=1")
    rg("run", spec, "--out", "direct", "--set", "capture=none", *fitter)
    rg("run", spec, "--out", "run", "--set", "capture=none")
    rg("analyze", "run", *fitter)
    assert Path("run/fits.csv").read_text() == Path("direct/fits.csv").read_text()
    assert "did not capture" in refusal("analyze", "run", "--set", "analysis.spectra=[log-flow]")
    assert Path("run/fits.csv").read_text() == Path("direct/fits.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_reported_and_never_analysed(run, kind):
    before = {file: file.read_bytes() for file in Path("run").glob("[!.]*.*")}
    DAMAGE[kind](6)
    again = ("analyze", "run", "--set", "analysis.spectra=[log-flow]")
    assert "fc2.weight at step 6" in refusal(*again, status=1)
    assert before == {file: file.read_bytes() for file in Path("run").glob("[!.]*.*")}
    rg(*again, "--skip-damaged")
    damaged = run.fits.query("status == 'damaged'")
    assert list(zip(damaged.step, damaged.matrix, strict=True)) == [(6, "fc2.weight")]


def test_a_torn_last_index_line_is_ignored_and_a_bad_one_is_not(run):
    index = Path("run/captures/index.jsonl")
    index.write_bytes(index.read_bytes()[:-20])
    assert run.captured_steps == list(range(20))
    flip(index, 20)
    assert "line 1, fails its checksum" in refusal("analyze", "run", status=1)


def test_a_damaged_checkpoint_is_refused(spec):
    rg("run", spec, "--out", "run", "--set", "train.max_steps=8")
    flip(checkpoint := Path("run/checkpoint.pt"), checkpoint.stat().st_size // 3)
    assert "checkpoint.pt is damaged" in refusal("run", spec, "--out", "run", "--resume", status=1)


def test_a_newer_format_is_refused(run):
    Path("run/manifest.json").write_text(json.dumps(run.manifest | {"format_version": 2}))
    assert "format version 2, and this rg reads up to 1" in refusal("report", "run")


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/v*")), ids=lambda path: path.name)
def test_a_run_of_every_released_format_opens_whole(stored, digits):
    shutil.copytree(stored, "run")
    run, fits = rgcore.open_run("run"), pd.read_csv(stored / "fits.csv")
    assert run.status == "complete" and run.captured_steps == [0, 1, 2, 3, 4]
    assert run.matrix("fc2.weight", 4).equal(run.weights()["fc2.weight"])
    assert list(run.metrics.val_loss) == pytest.approx(
        list(pd.read_csv(stored / "metrics.csv").val_loss)
    )
    for command in ("report", "analyze"):
        rg(command, "run")
        found = pd.read_csv("run/fits.csv")
        np.testing.assert_allclose(found.query("step > 0").alpha, fits.alpha, rtol=1e-6)
        assert (0 in set(found.step)) == (command == "analyze")  # from its capture
    assert rg_json("compare", "run")["seeds"] == [1337]
    further = sets("train.max_steps=6", f"data.path={digits}")
    rg("run", "run/spec.toml", "--out", "run", "--resume", *further)
    assert run.captured_steps == [0, 1, 2, 3, 4, 5, 6]


@pytest.mark.figures
def test_the_report_stands_alone_and_opens_with_findings(spec):
    rg("run", spec, "--out", "run", "--set", "analysis.spectra=[core-flow,grassmann-angles]")
    page = Path("run/report.html").read_text()
    assert page.index(rgcore.open_run("run").table("findings").text[0][:20]) < page.index("<table")
    sources = re.findall(r' src="([^"]*)"', page)
    assert all(source.startswith("data:image/svg") for source in sources)
    assert len(set(sources)) == len(list(Path("run/plots").iterdir()))
    for title in ("loss", "core-flow: alpha", "tail size", "KS", "largest angle"):
        assert title in page


@pytest.mark.figures
def test_users_text_stays_text():
    names = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", r"$\frac{$", "../../up"]
    rgcore.inspect({name: gaussian(16, 24, seed=i) for i, name in enumerate(names)}, out="deep/run")
    assert "<script>" not in Path("deep/run/report.html").read_text()
    assert not any("<script>" in file.read_text() for file in Path("deep/run/plots").iterdir())
    assert "'=cmd" in Path("deep/run/fits.csv").read_text()
    assert [path.name for path in (*Path().iterdir(), *Path("deep").iterdir())] == ["deep", "run"]
