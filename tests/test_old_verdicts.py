"""A run of release 0.2.0 keeps its verdicts until it is analysed again."""

import json
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT, rg, rg_json, sets

import rgcore

VERDICTS = ("verdict", "spectrum_verdict")


@pytest.fixture(params=["v1", "sct-0.2.0"])
def stored(request, digits):
    shutil.copytree(folder := ROOT / "tests/stored" / request.param, "run")
    shutil.copytree(digits, "digits")
    return folder


def resume(*changes):
    rg("run", "run/spec.toml", "--out", "run", "--resume", *sets(*changes))


def as_it_was(file):
    table = pd.read_csv(file).drop(columns="reason").dropna(axis=1, how="all")
    if file.parent.name == "v1":  # by 0.1.0; release 0.2.0 finds its nulls too scattered
        table[list(VERDICTS)] = "inconclusive"
    return table


def assert_kept(stored, written=False):
    run = rgcore.open_run("run")
    for name in ("summary", "verdicts"):
        wanted = as_it_was(stored / f"{name}.csv")
        found = pd.read_csv(f"run/{name}.csv") if written else getattr(run, name)
        pd.testing.assert_frame_equal(found[wanted.columns], wanted, check_dtype=False, rtol=1e-12)
    assert run.verdicts[["p", "q", "spectrum_p", "spectrum_q"]].isna().all(axis=None)


def assert_renewed(stored):
    run = rgcore.open_run("run")
    if stored.name == "sct-0.2.0":  # no null holds for its orthonormal factors
        assert run.summary.null.isna().all() and set(run.summary.verdict) == {"inconclusive"}
        return
    assert run.summary[["p", "q", "spectrum_p", "spectrum_q"]].notna().all(axis=None)
    rows = run.folder.analysis(run.manifest["analysis"]).rows()
    assert {test.draws for row in rows for test in row.nulls.values()} == {3}


def test_reading_reporting_comparing_and_an_ended_resume_keep_them(stored):
    assert_kept(stored)
    rg("report", "run")
    assert "hill_null" in pd.read_csv("run/summary.csv")
    assert_kept(stored, written=True)
    pooled = {row["spectrum"]: row for row in rg_json("compare", "run")["spectra"]}
    words = {
        "differs-from-null": "differ",
        "same-as-null": "same as",
        "inconclusive": "inconclusive",
    }
    for row in as_it_was(stored / "summary.csv").to_dict("records"):
        assert all(f"1 {words[row[key]]}" in pooled[row["spectrum"]][key] for key in VERDICTS)
    resume()
    assert_kept(stored)


@pytest.mark.parametrize("stored", ["v1"], indirect=True)
def test_so_does_an_ended_resume_from_a_spec_that_relied_on_the_defaults(stored):
    table = tomllib.loads(Path("run/spec.toml").read_text())
    table["analysis"] = {key: table["analysis"][key] for key in ("every", "matrices", "spectra")}
    rgcore.run(table, "run", resume=True)
    assert_kept(stored)


def test_another_analysis_renews_them(stored):
    rg("analyze", "run")
    assert_renewed(stored)


def test_and_so_does_training_further(stored):
    resume("train.max_steps=6")
    assert_renewed(stored)
    assert set(rgcore.open_run("run").fits.step) == {0, 2, 4, 6}


@pytest.mark.parametrize("stored", ["v1"], indirect=True)
def test_a_comparison_tells_the_two_tests_apart(stored):
    def twin(name, **changes):
        shutil.copytree("run", name)
        rg("analyze", name)
        manifest = json.loads((file := Path(name, "manifest.json")).read_text())
        file.write_text(json.dumps(manifest | {"spec": manifest["spec"] | changes}))
        return rg_json("compare", "run", name)

    notes = [row["note"] for row in twin("seed", seed=1)["runs"] if row["note"]]
    assert len(notes) == 1 and "version of the null test" in notes[0]
    differences = twin("arm", schedule={"use": "constant"})["differences"]
    assert "version of the null test" in {row["key"] for row in differences}
