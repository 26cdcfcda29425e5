"""What release 0.3.0 made, runs and plugins, on this host. The slow tests need git's history."""

import shutil
import subprocess
from pathlib import Path

import old_release
import pandas as pd
import pytest
import runs_of_old_release
import torch
from safetensors.torch import load_file
from support import ROOT, rg, rg_json, sets, write_spec
from wheels import Environment

import rgcore
from rg_studies.compare.output import check_out
from rgcore.store.folder import RunFolder

pytestmark = pytest.mark.xdist_group("old-release")
KEY = ["step", "matrix", "spectrum"]


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    if not old_release.is_in_history():
        pytest.skip("needs a clone with its history")
    return old_release.python_with(old_release.install(tmp_path_factory.mktemp("release")))


@pytest.fixture(scope="module")
def made(old_python, tmp_path_factory, digits):
    folder = tmp_path_factory.mktemp("made")
    write_spec(folder / "tiny.toml", digits)
    subprocess.run([*old_python, ROOT / "tests/runs_of_old_release.py"], cwd=folder, check=True)
    return folder


def assert_same_table(found, file, key, without=()):
    """Every row and column that the old release wrote, to 1e-6, but for wording and paths."""
    wanted = pd.read_csv(file).dropna(axis=1, how="all")
    wanted = wanted.drop(columns=["reason", "folder", *without], errors="ignore")
    assert len(wanted) > 0
    tables = [x[wanted.columns].sort_values(list(key), ignore_index=True) for x in (found, wanted)]
    pd.testing.assert_frame_equal(*tables, check_dtype=False, rtol=1e-6, atol=1e-9)


def assert_same_fits(folder, stored):
    found = pd.read_csv(f"{folder}/fits.csv")
    if stored.name.endswith("0.2.0"):
        found = found.query("step > 0").copy()  # it did not sample step 0
        # Where the range of alpha shut out the best fit, it gave the same numbers as "ok".
        found.loc[(found.status == "at-bound") & found.alpha.notna(), "status"] = "ok"
    # The nulls may be others by now, and test_nulls.py holds them to their definitions.
    changed = ["null", "null_alpha"]
    if stored.name.startswith("sct"):  # it shuffled the stand-ins of factored matrices
        changed += ["num_traps", "mp_softrank", "rand_distance"]
    # It gave an update no norms.
    norms = found.columns.intersection(["log_norm", "log_spectral_norm", "stable_rank"])
    found.loc[found.spectrum == "update-esd", norms] = None
    assert_same_table(found, stored / "fits.csv", KEY, without=changed)


def assert_opens_whole(stored):
    run = rgcore.open_run(shutil.copytree(stored, "run"))
    assert run.status == "complete"
    assert_same_table(run.fits, stored / "fits.csv", KEY)
    assert_same_table(run.summary, stored / "summary.csv", KEY[1:])
    for file in stored.glob("log/*.jsonl"):
        assert len(run.table(file.stem)) == len(pd.read_csv(stored / f"{file.stem}.csv"))
    rg("report", "run")
    assert_same_table(pd.read_csv("run/fits.csv"), stored / "fits.csv", KEY)
    return run


def assert_refits(stored):
    """From the captures: with another `max_rounding`, no stored spectrum may stand in."""
    rg("analyze", "run", *sets("analysis.max_rounding=0.0100001"))
    assert_same_fits("run", stored)


def resume(*changes):
    rg("run", "run/spec.toml", "--out", "run", "--resume", *sets(*changes))
    return rgcore.open_run("run")


def test_a_stored_run_of_factors_opens_refits_and_resumes():
    run = assert_opens_whole(stored := ROOT / "tests/stored/sct-0.2.0")
    final = run.weights()
    left, scales, right = (final[f"fc2.{part}"] for part in "VsU")
    torch.testing.assert_close(run.matrix("fc2.weight", 4), left * scales @ right.T)
    assert_refits(stored)
    assert resume("train.max_steps=6").captured_steps == list(range(7))
    assert set(run.fits.step) == {0, 2, 4, 6}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["complete", "sct", "no-horizon", "recording", "inspection"])
def test_an_ended_run_opens_whole_and_refits(made, name):
    assert_opens_whole(made / name)
    if name == "inspection":  # which has no captures
        files = [Path(shutil.copy(file, ".")) for file in sorted(made.glob("step-*.pt"))]
        rgcore.inspect(*files, out="again")
        assert_same_fits("again", made / name)
    else:
        assert_refits(made / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["killed", "stopped"])
def test_a_resumed_run_ends_where_the_old_release_did(made, name):
    run = rgcore.open_run(shutil.copytree(made / name, "run"))
    assert (run.status == "complete") == (name == "stopped") and len(run.fits) > 0
    assert resume("train.max_steps=").status == "complete"
    wanted = load_file(made / "complete/final.safetensors")
    torch.testing.assert_close(run.weights(), wanted, rtol=1e-4, atol=1e-5)
    assert run.captured_steps == list(range(21))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "horizon"), [("sct", 20), ("no-horizon", 7)])
def test_an_ended_run_goes_further_on_its_own_schedule(made, name, horizon):
    shutil.copytree(made / name, "run")
    assert resume().manifest["step"] < horizon
    run = resume(f"train.max_steps={horizon}")
    assert run.status == "complete" and run.manifest["step"] == horizon
    assert run.manifest["horizon"] == horizon


@pytest.mark.slow
def test_a_sweep_is_skipped_and_compares_as_it_did(made):
    for name in ("sweep", "comparison"):
        shutil.copytree(made / name, name)
    rg("compare", "sweep", "--out", "comparison")
    keys = {"runs": ["arm", "seed"], "spectra": ["arm", "spectrum", "matrix"]}
    keys |= dict.fromkeys(["arms", "contrasts"], ("arm", "checkpoint", "metric"))
    for table, key in keys.items():
        found = pd.read_csv(f"comparison/{table}.csv")
        # It gave an interval and a p-value even where every seed had the same difference.
        tested = ["low", "high", "p", "p_holm", "reading"] if table == "contrasts" else []
        assert_same_table(found, made / f"comparison/{table}.csv", key, without=tested)
    written = {file: file.stat().st_mtime_ns for file in Path("sweep").glob("*/*/checkpoint.pt")}
    rows = rg_json("sweep", made / "study.toml", "--out", "sweep")
    assert [row["status"] for row in rows] == ["complete"] * 4 and len(written) == 4
    assert written == {file: file.stat().st_mtime_ns for file in written}


@pytest.mark.slow
def test_an_unfinished_sweep_goes_on_and_pools_with_no_flag(made):
    shutil.copytree(made / "unfinished-sweep", "sweep")
    assert rgcore.open_run("sweep/muon/seed-2").status == "crashed"
    rows = rg_json("sweep", made / "study.toml", "--out", "sweep")
    assert [row["status"] for row in rows] == ["complete"] * 4
    assert "Resuming from step 8" in Path("sweep/muon/seed-2.log").read_text()
    for arm in ("muon", "adamw"):
        wanted = load_file(made / f"sweep/{arm}/seed-2/final.safetensors")
        found = rgcore.open_run(f"sweep/{arm}/seed-2").weights()
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    # As a sweep, and as loose runs, which only their recipe and their code put into arms.
    for folders in (["sweep"], ["sweep/muon", "sweep/adamw"]):
        runs = pd.DataFrame(rg_json("compare", *folders, "--out", "out")["runs"])
        assert set(runs.status) == {"complete"}
        assert list(runs.groupby("arm").seed.nunique()) == [2, 2]
        assert "code of" not in Path("out/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [3, 4])  # the second is at a sampled step
def test_a_killed_recording_goes_on_with_no_flag(made, checkpoint):
    run = rgcore.open_run(shutil.copytree(made / "killed-recording", "run"))
    assert run.status == "crashed"
    model = runs_of_old_release.small_model()
    model.load_state_dict(torch.load(made / f"job-{checkpoint}.pt"))
    with rgcore.Recorder(model, "run", every=2, resume=True) as recorder:
        for step in range(checkpoint + 1, 9):
            recorder.step(step=step, loss=runs_of_old_release.train_one_step(model, step))
    assert (run.status, list(run.metrics.step)) == ("complete", list(range(1, 9)))
    assert set(run.fits.step) == {0, 2, 4, 6, 8}
    assert not Path("run/set-aside").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["complete", "recording", "inspection", "comparison"])
def test_a_copy_without_its_empty_files_has_the_same_files_of_rgs(made, name):
    shutil.copytree(made / name, "copy")
    markers = list(Path("copy/.written").iterdir())
    for marker in markers:
        marker.unlink()
    ledger = check_out(Path("copy")) if name == "comparison" else RunFolder("copy").ledger
    marked = {marker.name.replace("@", "/") for marker in markers}
    assert ledger.names() == {each for each in marked if Path("copy", each).exists()}


@pytest.mark.slow
def test_its_new_plugins_of_every_kind_pass_their_tests(old_python, tmp_path_factory):
    program = """
from rgcore.cli import rg
from rgcore.plugin.hooks import HOOK_OF_KIND
for kind in HOOK_OF_KIND:
    rg(["new-plugin", kind, f"old-{kind}"], standalone_mode=False)
"""
    subprocess.run([*old_python, "-c", program], check=True)
    folders = sorted(Path.cwd().glob("old-*"))
    environment = Environment(tmp_path_factory.mktemp("host"))
    environment.install(*folders)
    assert len(folders) == 16
    said = environment.run("python", "-m", "pytest", "--quiet", *folders, cwd=Path.cwd())
    assert " passed" in said and "failed" not in said
