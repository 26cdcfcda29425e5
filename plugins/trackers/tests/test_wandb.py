"""With the real library, offline, reading back the files that `wandb sync` would upload."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import rgcore
import rgcore.testing
from rgcore.testing import toy

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wandb")]  # W&B starts a process
TABLE = {
    "data": "toy",
    "model": "toy",
    "optimizer": "sgd",
    "trackers": ["wandb"],
    "train": {"steps": 9, "eval_every": 2, "device": "cpu"},
    "analysis": {"every": 3, "matrices": ["fc2.weight"], "nulls": []},
}
ALPHA = "weight-esd.alpha/fc2.weight"


@pytest.fixture(autouse=True)
def wandb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    settings |= dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"), "1")
    settings |= dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for key, value in settings.items():
        monkeypatch.setenv(f"WANDB_{key}", value)
    library = pytest.importorskip("wandb")
    yield library
    library.teardown()


def offline_log():
    package = type(rgcore.choose("tracker", "wandb").config).__module__
    return importlib.import_module(f"{package}.offline_log")


def logs():
    return sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda x: x.stat().st_mtime_ns)


def rows():
    return [row for file in logs() for row in offline_log().history(file)]


def curve(name, axis):
    return [(row[axis], row[name]) for row in rows() if name in row]


def records(kind):
    module = offline_log()
    found = (module.Record.FromString(x) for file in logs() for x in module._records(file))
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def train(changes=None, out="run", **choices):
    return rgcore.run(TABLE, out, changes, plugins={"toy": toy}, **choices)


def assert_shows(run):
    assert curve("val_loss", "step") == list(run.metrics.set_index("step").val_loss.items())
    assert curve(ALPHA, "fit_step") == list(run.fits.set_index("step").alpha.items())


def recorder(trackers="wandb", out="run", **more):
    torch.manual_seed(0)
    options = {"every": 2, "spectra": "weight-esd", "nulls": [], "capture": "none"}
    return rgcore.Recorder(torch.nn.Linear(20, 24), out, trackers=trackers, **options | more)


def test_keeps_the_contract():
    def read(folder):
        return [
            (name.replace("%2A", "*"), row.get("step", row.get("fit_step")), value)
            for row in rows()
            for name, value in row.items()
            if "/" in name or name == "loss"
        ]

    rgcore.testing.check("tracker", "wandb", read=read)


def test_a_resumed_run_is_one_run_and_an_overwritten_one_another(wandb):
    train({"train.max_steps": 6}, "muon/seed-1")
    assert_shows(train(out="muon/seed-1", resume=True))
    assert len(logs()) == 2 and len({file.name for file in logs()}) == 1 and wandb.run is None
    axes = {metric.name: metric.step_metric for metric in records("metric")}
    assert (axes["val_loss"], axes[ALPHA]) == ("step", "fit_step")
    assert "weight-esd.erg_gap/fc2.weight" in axes
    about = records("run")[0]
    assert (about.project, about.run_group, about.display_name) == ("rg", "muon", "muon/seed-1")
    assert {x.key: json.loads(x.value_json) for x in about.config.update}["train"]["steps"] == 9
    train({"train.max_steps": 1}, "muon/seed-1", overwrite=True)
    assert len(logs()) == 3 and len({file.name for file in logs()}) == 2


def test_what_a_kill_kept_from_the_disk_is_sent_again():
    train({"train.max_steps": 6})
    (file,) = logs()
    file.write_bytes(file.read_bytes()[: file.read_bytes().rindex(b"val_loss")])
    assert [step for step, _ in curve("val_loss", "step")] == [0, 2, 4]
    assert_shows(train(resume=True))


def test_what_was_synced_and_cleaned_away_is_not_sent_again():
    train({"train.max_steps": 6})
    shutil.rmtree(logs()[0].parent)
    train(resume=True)
    assert [step for step, _ in curve("val_loss", "step")] == [8, 9]


def test_a_row_may_span_blocks_and_hold_names_of_wandbs_own(tmp_path):
    values = {f"metric {number}": number / 7 for number in range(2500)}
    tracker = rgcore.choose("tracker", "wandb").build()
    tracker.open(tmp_path, {}, tmp_path.joinpath)
    tracker.rewind({"metrics": -1, "fits": -1})
    tracker.add("metrics", 5, values | {"_step": 0.5, "fit_step": 1.5})
    tracker.close("diverged")
    (row,) = rows()
    assert values.items() <= row.items() and "fit_step" not in row
    assert (row["_step"], row["metrics/_step"], row["metrics/fit_step"]) == (0, 0.5, 1.5)
    assert [each.exit_code for each in records("exit")] == [1]


def test_a_jobs_run_keeps_its_steps_and_stays_open(wandb):
    with recorder() as recording:
        job = wandb.init()  # even after the recorder was made
        for step in range(1, 9):
            recording.step(loss=1 / step)
            if step % 3 == 0:
                job.log({"loss": step}, step=step)
    assert wandb.run is job
    job.log({"test": 0.5}, step=8)
    job.finish()
    assert len(logs()) == 1
    assert (curve("loss", "_step"), curve("test", "_step")) == ([(3, 3), (6, 6)], [(8, 0.5)])
    assert curve("rg/loss", "rg/step") == [(step, 1 / step) for step in range(1, 9)]
    alphas = rgcore.open_run("run").fits.set_index("step").alpha
    assert curve("rg/weight-esd.alpha/weight", "rg/fit_step") == list(alphas.items())
    assert curve("rg/fit_step", "_step")[0][1] < 8  # they did not all wait for the end


def test_a_recorder_that_is_wound_back_and_resumed_in_one_run_of_the_job(wandb):
    job = wandb.init()
    for steps in ([1, 2, 3, 4, 5, 4, 5, 6], [7, 8]):
        with recorder(resume=True) as recording:
            for step in steps:
                recording.step(step=step, loss=1 / step)
                job.log({"loss": step})
    job.finish()
    assert curve("rg/loss", "rg/step") == [(step, 1 / step) for step in range(1, 9)]
    assert [step for step, _ in curve("rg/fit_step", "rg/fit_step")] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("is_start_given", [True, False])
def test_a_restart_from_an_older_checkpoint_sends_each_step_once(is_start_given):
    for first, last in ((1, 7), (3, 10)):
        with recorder(resume=True, start=first - 1 if is_start_given else None) as recording:
            for step in range(first, last + 1):
                recording.step(step=step, loss=1 / step)
    assert curve("loss", "step") == [(step, 1 / step) for step in range(1, 11)]
    assert [step for step, _ in curve("fit_step", "fit_step")] == [0, 2, 4, 6, 7, 8, 10]
    assert len({file.name for file in logs()}) == 1


def test_a_recording_that_begins_anew_is_another_run():
    for loss in (1, 2):
        with recorder(resume=True) as recording:
            for step in range(1, 5):
                recording.step(step=step, loss=loss)
    losses = [[x["loss"] for x in offline_log().history(file) if "loss" in x] for file in logs()]
    assert losses == [[1] * 4, [2] * 4]
    assert len({file.name for file in logs()}) == 2


def test_two_recorders_have_a_run_each():
    with recorder(out="a") as first, recorder(out="b") as second:
        for _ in range(4):
            first.step(loss=1)
            second.step(loss=2)
    losses = [[x["loss"] for x in offline_log().history(file) if "loss" in x] for file in logs()]
    assert sorted(losses) == [[1] * 4, [2] * 4]


def test_a_run_that_cannot_start_costs_one_warning(capsys):
    run = train({"trackers": [{"use": "wandb", "project": "a/b"}]})
    assert run.status == "complete" and capsys.readouterr().err.count("Warning: the tracker") == 1
