"""A sweep whose runs have two ranks each, on the real Slurm that tools/with-slurm starts."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
from support import rg, sets, spawn, wait_until

import rgcore


@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="run under tools/with-slurm")
@pytest.mark.slow
def test_a_run_on_two_tasks_is_requeued_and_equals_one_process(spec):
    changes = sets("train.steps=1000", "analysis.every=500", "capture.every=analysis")
    changes += sets("train.checkpoint_every=50", "train.eval_every=100", "optimizer=sgd")
    changes += sets("optimizer.lr=0.002")
    on_slurm = ("--executor", "slurm", *sets("sweep.slurm.tasks_per_node=2", "sweep.seeds=[1337]"))
    process, folder = spawn("sweep", spec, *changes, *on_slurm, "--out", "sw"), "sw/base/seed-1337"
    try:
        wait_until(Path(folder, "checkpoint.pt").exists)
        (job,) = json.loads(Path("sw/sweep.json").read_text())["jobs"].values()
        subprocess.run(["scancel", "--signal=USR2", job], check=True)
        pending = ["squeue", "--noheader", "--states=PENDING", f"--jobs={job}"]
        wait_until(lambda: subprocess.check_output(pending))
        time.sleep(1.5)  # released in the second of its requeue, a job loses its credential
        subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
        output = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, output
    run = rgcore.open_run(folder)
    assert [x["ranks"] for x in (*run.manifest["earlier_launches"], run.manifest)] == [2, 2]
    rg("run", spec, *changes, "--out", "one")
    torch.testing.assert_close(run.weights(), rgcore.open_run("one").weights(), rtol=0, atol=1e-4)
