"""No command writes or deletes through a link that it finds in a folder."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from support import refusal, rg, sets, write_spec

import rgcore
from rgcore.cli import rg as command

QUICK = sets("analysis.nulls=[]", "analysis.spectra=[weight-esd]", "train.threads=1")
TWO_STEPS = sets("train.max_steps=2")
THREE_STEPS = sets("train.max_steps=3")


@pytest.fixture(scope="module")
def made(tmp_path_factory, digits):
    """A folder with a spec, and a sweep of one run that can go further."""
    folder = tmp_path_factory.mktemp("made")
    spec = write_spec(folder / "tiny.toml", digits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rg_reports.page.draw", lambda panel: b"<svg/>")
        patch.setattr("rg_studies.sweep.sweep.run_locally", in_this_process)
        rg("sweep", spec, "--out", folder / "sweep", *QUICK, *TWO_STEPS, *sets("sweep.seeds=[1]"))
        rg("compare", folder / "sweep")
    return folder


@pytest.fixture
def run(made):
    return shutil.copytree(made / "sweep/base/seed-1", Path("run"))


def in_this_process(tasks, *_, **__):
    for task in tasks:
        task.execute(1)
    yield set(), set()


def move_outside(path):
    """Leaves a link in its place."""
    Path("outside").mkdir(exist_ok=True)
    target = Path("outside", path.name).absolute()
    path.rename(target)
    path.symlink_to(target)


def state(folder):
    """It changes even if a file is written again with the same bytes."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


def attempt(*arguments):
    """The command either works, or names a link."""
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0 or "is a link" in result.stderr, result.output
    return result.exit_code == 0


def resume(run):
    return ("run", run / "spec.toml", "--out", run, "--resume", *THREE_STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("plots", "plots/loss.svg", "log", "log/metrics.jsonl", "checkpoint.pt", ".written.json"),
        *("analysis", "analysis/1/spectra", "captures/fc1.weight", "captures/index.jsonl"),
    ],
)
def test_no_command_on_a_run_reaches_through_a_link(run, name):
    move_outside(run / name)
    before = state("outside")
    assert attempt("report", run)
    attempt(*resume(run))
    attempt("analyze", run, *sets("analysis.drop_largest=1"))
    attempt("run", run / "spec.toml", "--out", run, "--overwrite")
    assert state("outside") == before


def test_a_report_deletes_nothing_in_a_linked_folder_whatever_the_list_says(run):
    move_outside(run / "plots")
    Path("outside/plots/notes.txt").write_text("mine")
    names = json.loads((run / ".written.json").read_text())
    (run / ".written.json").write_text(json.dumps([*names, "plots/notes.txt"]))
    (run / "report.html").unlink()
    assert rg("report", run).stderr.count("it is a link") == 1
    assert Path("outside/plots/notes.txt").read_text() == "mine"
    assert (run / "report.html").is_file()


def test_hidden_files_that_are_links_make_and_change_nothing(run):
    Path("thesis.txt").write_text("mine")
    (run / f".report.html.{os.getpid()}.tmp").symlink_to("../thesis.txt")
    rg("report", run)
    (run / ".results.lock").unlink()
    (run / ".results.lock").symlink_to("../new.txt")
    assert ".results.lock is a link" in refusal("report", run)
    assert Path("thesis.txt").read_text() == "mine" and not Path("new.txt").exists()


def test_a_checkpoint_names_no_table_outside_its_run(run):
    Path("mine.jsonl").write_text("mine\n")
    checkpoint = torch.load(run / "checkpoint.pt", weights_only=True)
    checkpoint["log"]["../../mine"] = 0
    torch.save(checkpoint, run / "checkpoint.pt")
    assert "cannot be a table" in refusal(*resume(run), status=1)
    assert Path("mine.jsonl").read_text() == "mine\n"


def test_a_backup_by_hard_links_stays_as_it_was(run):
    shutil.copytree(run, "backup", copy_function=os.link)
    before = state("backup")
    rg(*resume(run))
    assert rgcore.open_run(run).captured_steps == [0, 1, 2, 3]
    assert state("backup") == before


@pytest.mark.parametrize("name", ["base", "base/seed-1", "base/seed-1.log", "comparison"])
def test_no_command_on_a_sweep_reaches_through_a_link(made, name, monkeypatch):
    monkeypatch.setattr("rg_studies.sweep.sweep.run_locally", in_this_process)
    shutil.copytree(made / "sweep", "sweep")
    move_outside(Path("sweep", name))
    before = state("outside")
    longer = (*QUICK, *THREE_STEPS, *sets("sweep.seeds=[1]"))
    assert attempt("sweep", made / "tiny.toml", "--out", "sweep", *longer) == (name == "comparison")
    assert attempt("compare", "sweep") == (name != "comparison")
    assert state("outside") == before


def test_a_figure_follows_the_users_links_and_not_the_runs(run):
    Path("paper").mkdir()
    Path("paper/figure.svg").write_text("mine")
    (run / "figure.svg").symlink_to("../paper/figure.svg")
    (run / "figures").symlink_to("../paper")
    for out in ("run/figure.svg", "run/figures/figure.svg"):
        assert "is a link" in refusal("figure", run, "--out", out)
    assert Path("paper/figure.svg").read_text() == "mine"
    Path("paper/figure.svg").unlink()
    Path("mine").symlink_to("paper")
    rg("figure", run, "--out", "mine/figure.svg")
    assert "<svg" in Path("paper/figure.svg").read_text()
