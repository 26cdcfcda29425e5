import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from kills import fingerprint
from support import refusal, rg, rg_json, sets, spawn, wait_until

import rgcore
from rgcore.registry import Registry
from rgcore.spec.draft import Draft
from rgcore.sweep.arms import arms_of

ARMS = """
[sweep]
seeds = [1, 2]
[sweep.arms.muon]
[sweep.arms."../adamw"]
optimizer = "adamw"
"""
ONE_THREAD = sets("train.threads=1")
needs_slurm = pytest.mark.skipif(
    "SLURM_CONF" not in os.environ, reason="run under tools/with-slurm"
)


@pytest.fixture
def study(spec):
    spec.write_text(spec.read_text() + ARMS)
    return spec


def statuses(*arguments, status=0):
    return [row["status"] for row in rg_json("sweep", *arguments, "--out", "sw", status=status)]


def test_arms_times_grids(study):
    grid = {"sweep.grid": {"optimizer.lr": [0.01, 0.02], "train.clip_norm": [0, 1]}}
    arms = arms_of(Draft.read(study), grid, Registry.discover()).arms
    assert len(arms) == 8 and arms[1].name == "muon,lr=0.01,clip_norm=1"
    assert (arms[6].spec.optimizer.use, arms[6].spec.optimizer.config.lr) == ("adamw", 0.02)
    assert "seed twice" in refusal("sweep", study, "--set", "sweep.seeds=[1,1]")
    assert "nothing matches" in refusal("sweep", study, "--set", "analysis.matrices=[x]")
    assert not Path("runs").exists()


def test_a_sweep_matches_seeds_skips_resumes_and_grows(study):
    assert statuses(study, "--jobs", 2, *ONE_THREAD) == ["complete"] * 4
    muon, adamw = (rgcore.open_run(f"sw/{arm}/seed-1") for arm in ("muon", "%2E.%2Fadamw"))
    assert muon.matrix("fc1.weight", 0).equal(adamw.matrix("fc1.weight", 0))
    rg("run", study, "--arm", "muon", "--out", "alone", "--set", "seed=2", *ONE_THREAD)
    assert fingerprint("alone") == fingerprint("sw/muon/seed-2")
    assert "another recipe" in refusal("sweep", study, "--out", "sw", "--set", "train.clip_norm=2")

    Path("sw/muon/seed-2/manifest.json").write_text(
        json.dumps(rgcore.open_run("sw/muon/seed-2").manifest | {"status": "running"})
    )
    Path("sw/muon/seed-2/final.safetensors").unlink()
    Path("sw/muon/seed-3").mkdir()
    Path("sw/muon/seed-3/mine.txt").touch()  # so this run must fail
    stamp = (muon.path / "manifest.json").stat().st_mtime_ns
    found = statuses(study, "--set", "sweep.seeds=[1,2,3]", *ONE_THREAD, status=1)
    assert found == ["complete"] * 4 + ["failed", "complete"]
    assert fingerprint("alone") == fingerprint("sw/muon/seed-2")
    assert stamp == (muon.path / "manifest.json").stat().st_mtime_ns
    assert "muon seed 3" in rg("compare", "sw").stdout


def test_a_signal_stops_the_workers_at_a_checkpoint(study):
    long = sets("train.steps=100000", "capture=none")
    process = spawn("sweep", study, "--out", "sw", "--json", *long)
    try:
        wait_until(Path("sw/muon/seed-1/checkpoint.pt").exists)
        process.send_signal(signal.SIGINT)
        rows = json.loads(process.communicate(timeout=60)[0])
    finally:
        process.kill()
    assert [row["status"] for row in rows] == ["interrupted", "missing", "missing", "missing"]


def test_slurm_is_explained_where_there_is_none(study, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "sbatch" in refusal("sweep", study, "--executor", "slurm")


@needs_slurm
def test_slurm_gives_the_same_bits_through_a_cancel_and_a_preemption(study):
    changes = sets("train.steps=1500", "analysis.every=500", "capture.every=analysis")
    changes += sets("sweep.seeds=[1]", "train.checkpoint_every=100", "train.eval_every=100")
    on_slurm = (study, *changes, "--executor", "slurm", "--set", "sweep.slurm.timeout_min=10")
    process = spawn("sweep", *on_slurm, "--out", "sw", "--json")

    def signal_when_under_way(arm, folder, *how):
        wait_until(Path("sw", folder, "seed-1/checkpoint.pt").exists)
        job = json.loads(Path("sw/sweep.json").read_text())["jobs"][f"{arm}/1"]
        subprocess.run(["scancel", *how, job], check=True)
        return job

    try:
        with ThreadPoolExecutor() as pool:  # one job could end while we waited for the other
            cancelled = pool.submit(signal_when_under_way, "muon", "muon")
            job = signal_when_under_way("../adamw", "%2E.%2Fadamw", "--signal=USR2")
            cancelled.result()
        pending = ["squeue", "--noheader", "--states=PENDING", f"--jobs={job}"]
        wait_until(lambda: subprocess.check_output(pending))
        # Slurm holds a requeued job for two minutes. Released in the very second of the requeue,
        # it fails with "Job credential revoked".
        time.sleep(1.5)
        subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
        rows = json.loads(process.communicate(timeout=200)[0])
    finally:
        process.kill()
    assert [row["status"] for row in rows] == ["interrupted", "complete"]
    assert len(rgcore.open_run("sw/%2E.%2Fadamw/seed-1").manifest["earlier_launches"]) == 1
    assert statuses(*on_slurm) == ["complete"] * 2
    rg("sweep", study, *changes, *ONE_THREAD, "--out", "local")
    for run in Path("local").glob("*/seed-1"):
        assert fingerprint(run) == fingerprint("sw" / run.relative_to("local"))
