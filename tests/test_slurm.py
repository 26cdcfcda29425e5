"""Whole sweeps on Slurm. Most need the real one that tools/with-slurm starts."""

import itertools
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from kills import fingerprint
from support import refusal, rg, rg_json, sets, spawn, wait_until

import rgcore

ARMS = """
[sweep]
seeds = [1, 2]
[sweep.arms.muon]
[sweep.arms."../adamw"]
optimizer = "adamw"
"""
needs_slurm = pytest.mark.skipif(
    "SLURM_CONF" not in os.environ, reason="run under tools/with-slurm"
)


@pytest.fixture
def study(spec):
    spec.write_text(spec.read_text() + ARMS)
    return spec


def statuses(*arguments, out="sw"):
    return [row["status"] for row in rg_json("sweep", *arguments, "--out", out)]


def jobs_of(folder):
    return json.loads(Path(folder, "sweep.json").read_text())["jobs"]


def shown(job):
    """The fields that Slurm keeps for a job."""
    text = subprocess.check_output(["scontrol", "--oneliner", "show", "job", job], text=True)
    return dict(field.split("=", 1) for field in text.split() if "=" in field)


def test_slurm_is_explained_where_there_is_none(study, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "sbatch" in refusal("sweep", study, "--executor", "slurm")


def test_an_executor_is_chosen_as_any_component_is(study):
    message = refusal("sweep", study, "--executor", "slrum")
    assert 'Did you mean "slurm"' in message and '"local"' in message
    message = refusal("sweep", study, "--executor", '{use="slurm", queue="long"}')
    assert "executor.queue is not an option" in message
    assert "a TOML table" in refusal("sweep", study, "--executor", "{use=slurm")
    assert not Path("runs").exists()


@needs_slurm
@pytest.mark.slow
def test_slurm_gives_the_same_bits_through_a_cancel_and_a_requeue(study):
    out = Path("exp%C3%A9rience %j %a it's")
    changes = sets("train.steps=1500", "analysis.every=500", "capture.every=analysis")
    changes += sets("sweep.seeds=[1]", "train.checkpoint_every=100", "train.eval_every=100")
    on_slurm = (study, *changes, "--executor", "slurm", "--set", 'sweep.slurm.time="04:00:00"')
    process = spawn("sweep", *on_slurm, "--out", out, "--json")

    def signal_when_under_way(arm, folder, *how):
        wait_until((out / folder / "seed-1/checkpoint.pt").exists)
        job = jobs_of(out)[f"{arm}/1"]
        subprocess.run(["scancel", *how, job], check=True)
        return job

    try:
        with ThreadPoolExecutor() as pool:  # one job could end while we waited for the other
            cancelled = pool.submit(signal_when_under_way, "muon", "muon")
            job = signal_when_under_way("../adamw", "%2E.%2Fadamw", "--signal=USR2")
            cancelled.result()
        pending = ["squeue", "--noheader", "--states=PENDING", f"--jobs={job}"]
        wait_until(lambda: subprocess.check_output(pending))
        assert shown(job)["TimeLimit"] == "04:00:00"
        # Slurm holds a requeued job for two minutes. Released in the very second of the requeue,
        # it fails with "Job credential revoked".
        time.sleep(1.5)
        subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
        rows = json.loads(process.communicate(timeout=200)[0])
    finally:
        process.kill()
    assert [row["status"] for row in rows] == ["interrupted", "complete"]
    assert len(rgcore.open_run(out / "%2E.%2Fadamw/seed-1").manifest["earlier_launches"]) == 1
    assert "Requeued" in (out / f"slurm/{job}_0_log.out").read_text()
    assert statuses(*on_slurm, out=out) == ["complete"] * 2
    assert sorted(os.listdir()) == [out.name, study.name]
    rg("sweep", study, *changes, "--set", "train.threads=1", "--out", "local")
    runs = [run.relative_to("local") for run in Path("local").glob("*/seed-1")]
    assert len(runs) == 2
    assert [fingerprint("local" / run) for run in runs] == [fingerprint(out / run) for run in runs]


@needs_slurm
@pytest.mark.slow
def test_one_limit_holds_across_arrays_and_resources_reach_slurm(spec, monkeypatch):
    monkeypatch.setattr("_rg_bundled.rg_slurm.executor.MAX_ARRAY", 2)
    monkeypatch.setenv("SBATCH_TIMELIMIT", "5")
    out = 'it\'s "my" $HOME #1; é'
    changes = sets("sweep.seeds=[1,2,3]", 'sweep.slurm.time="1-2"')
    changes += sets("sweep.slurm.job_name=mine", "sweep.slurm.mem_gb=2")
    assert statuses(spec, *changes, "--executor", "slurm", "--jobs", 1, out=out) == ["complete"] * 3
    jobs = sorted(map(shown, jobs_of(out).values()), key=lambda job: job["StartTime"])
    assert len(jobs) == 3
    assert all(a["EndTime"] <= b["StartTime"] for a, b in itertools.pairwise(jobs))
    resources = {(job["JobName"], job["TimeLimit"], job["MinMemoryNode"]) for job in jobs}
    assert resources == {("mine", "1-02:00:00", "2G")}
