import errno
import json
import os
import signal
from pathlib import Path

import kills
import pytest
from kills import fingerprint
from support import refusal, rg, sets, spawn, wait_until, write_digits

import rgcore


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "optimizer": "sgd",
            "capture": "none",
            "analysis.spectra": [{"use": "log-flow", "lag": 5}],
        },
        {
            "optimizer": "adamw",
            "capture": "none",
            "analysis.spectra": ["gradient-esd", {"use": "update-esd", "lag": "start"}],
        },
    ],
)
@pytest.mark.parametrize("first", [10, 11])
def test_twenty_steps_equal_ten_and_ten(spec, changes, first):
    rgcore.run(spec, "whole", changes)
    rgcore.run(spec, "parts", changes | {"train.max_steps": first})
    rgcore.run(spec, "parts", changes, resume=True)
    assert fingerprint("parts") == fingerprint("whole")


def test_resume_starts_afresh_and_leaves_a_complete_run_alone(spec):
    rg("run", spec, "--out", "run", "--resume")
    stamps = {file: file.stat().st_mtime_ns for file in Path("run").rglob("[!.]*")}
    assert "nothing to resume" in rg("run", spec, "--out", "run", "--resume").stderr
    assert stamps == {file: file.stat().st_mtime_ns for file in Path("run").rglob("[!.]*")}


@pytest.mark.parametrize("status", ["complete", "interrupted", "running"])
def test_a_run_that_has_lost_its_checkpoint_is_not_erased(spec, status):
    run = rgcore.run(spec, "run", {"train.max_steps": 4})
    Path("run/manifest.json").write_text(json.dumps(run.manifest | {"status": status}))
    Path("run/checkpoint.pt").unlink()
    assert "cannot go on from step 4" in refusal("run", spec, "--out", "run", "--resume")
    assert run.captured_steps == [0, 1, 2, 3, 4]


def test_resume_refuses_another_recipe_model_or_data(spec):
    again = ("run", spec, "--out", "run", "--resume")
    rg(*again, "--set", "train.max_steps=8")
    before = fingerprint("run")
    assert "optimizer.lr: was 0.02, is now 0.01" in refusal(*again, "--set", "optimizer.lr=0.01")
    assert "model.hidden: was [24, 24]" in refusal(*again, "--set", "model.hidden=[8,8]")
    other = write_digits(Path("other"), seed=1)
    assert "train_sha256" in refusal(*again, "--set", f"data.path={other}")
    assert "has reached step 8" in refusal(*again, "--set", "train.max_steps=4")
    assert fingerprint("run") == before
    rg(*again, "--set", f"data.path={write_digits(Path('moved'))}")


def test_resume_may_change_the_analysis(spec):
    changes = {"analysis.spectra": ["update-esd"], "analysis.every": 2}
    rgcore.run(spec, "whole", changes)
    rgcore.run(spec, "parts", {"train.max_steps": 9})
    rgcore.run(spec, "parts", changes, resume=True)
    assert fingerprint("parts") == fingerprint("whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_checkpoints_and_readers_work_meanwhile(spec, number):
    arguments = ("run", spec, "--out", "run", *sets("train.steps=100000", "capture.every=analysis"))
    process = spawn(*arguments)
    try:
        wait_until(Path("run/checkpoint.pt").exists)
        assert "Another process" in refusal(*arguments, "--resume")
        rg("report", "run")
        assert "status is running" in Path("run/report.html").read_text()
        rg("analyze", "run", "--set", "analysis.spectra=[update-esd]")
        process.send_signal(number)
        assert "--resume" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    run = rgcore.open_run("run")
    assert (process.returncode, run.status) == (1, "interrupted")
    end = f"train.max_steps={run.manifest['step'] + 3}"
    assert (
        f"Resuming from step {run.manifest['step']}"
        in rg(*arguments, "--resume", "--set", end).stderr
    )
    assert run.status == "complete" and set(run.fits.spectrum) == {"weight-esd", "core-flow"}


def test_a_crashed_run_whose_fits_are_ahead_of_its_captures_is_analysed_up_to_them(spec):
    run = rgcore.run(spec, "run", {"analysis.every": 5})
    rgcore.Journal(Path("run/captures/index.jsonl")).forget_after(14)
    again = ("analyze", "run", "--set", "analysis.spectra=[update-esd]")
    assert "did not capture" in refusal(*again)
    Path("run/manifest.json").write_text(json.dumps(run.manifest | {"status": "running"}))
    assert "rows are left out" in rg(*again).stderr
    assert set(rgcore.open_run("run").fits.step) == {5, 10}


@pytest.mark.slow
def test_kill_9_at_random_moments(spec, tmp_path):
    assert len(kills.survive([spec, "--set", "train.steps=150"], 3, 0, tmp_path)) == 3


@pytest.mark.slow
def test_of_eight_launches_one_runs(spec):
    processes = [spawn("run", spec, "--out", "run") for _ in range(8)]
    messages = [process.communicate(timeout=200)[1] for process in processes]
    assert sorted(process.returncode for process in processes) == [0] + [2] * 7, messages
    assert rgcore.open_run("run").captured_steps == list(range(21))


@pytest.mark.slow
@pytest.mark.parametrize("allowed", [2, 9, 25, 40, 61])
def test_a_full_disk_is_named_and_the_run_resumes(spec, monkeypatch, allowed):
    rg("run", spec, "--out", "whole")
    real, calls = os.fsync, iter(range(allowed))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "The disk is full" in refusal("run", spec, "--out", "run", status=1)
    rg("run", spec, "--out", "run", "--resume")
    assert fingerprint("run") == fingerprint("whole")
