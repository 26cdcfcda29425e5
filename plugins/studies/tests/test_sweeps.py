import json
import signal
import subprocess
import sys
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
ONE_THREAD = sets("train.threads=1")


@pytest.fixture
def study(spec):
    spec.write_text(spec.read_text() + ARMS)
    return spec


def statuses(*arguments, status=0):
    return [row["status"] for row in rg_json("sweep", *arguments, "--out", "sw", status=status)]


def test_a_mistake_stops_the_sweep_before_it_writes(study):
    assert "seed twice" in refusal("sweep", study, "--set", "sweep.seeds=[1,1]")
    assert "nothing matches" in refusal("sweep", study, "--set", "analysis.matrices=[x]")
    assert not Path("runs").exists()


def test_the_data_is_ready_before_any_job_starts(study, monkeypatch):
    def no_jobs(tasks, jobs):
        assert list(Path("cache/corpora").glob("*/train.bin"))
        return iter(())

    monkeypatch.setattr("rg_studies.sweep.sweep.run_locally", no_jobs)
    corpus = "data={use='python-stdlib', tokenizer='bytes', train_tokens=5000, cache='cache'}"
    changes = sets(corpus, "model={use='gpt', blocks=1, width=8}", "analysis.matrices=[*]")
    assert statuses(study, *changes, status=1) == ["missing"] * 4


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_worker_that_exits_before_its_run_leaves_its_own_message(spec):
    # A spawned worker imports the caller's script first.
    Path("launch.py").write_text(
        "import sys\n"
        "if __name__ != '__main__':\n"
        "    print('no such flag', file=sys.stderr)\n"
        "    sys.exit(2)\n"
        "from rgcore.cli import main\n"
        "main()\n"
    )
    spec.write_text(spec.read_text() + ARMS)
    command = [sys.executable, "launch.py", "sweep", spec, "--out", "sw", "--json"]
    rows = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    assert len(rows) == 4
    for row in rows:
        assert row["error"].startswith("Its process exited with status 2.")
        assert row["error"].endswith("no such flag")
    assert Path("sw/muon/seed-2.log").read_text() == "no such flag\n"
