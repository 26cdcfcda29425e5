"""Jobs of Trainer and Lightning, killed and restarted from their own checkpoints."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from recorded_frameworks import lightning_job, trainer_job
from recorded_jobs import assert_same, steps_of
from support import ROOT

import rgcore

pytestmark = pytest.mark.slow


def killed_and_restarted(job):
    """It dies after step 7, and goes on from step 4, which the sample of step 5 needs."""
    script = ROOT / "tests/recorded_frameworks.py"
    killed = subprocess.run([sys.executable, script, job.__name__, "run", "7"], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
    run = rgcore.open_run("run")
    assert steps_of(run, "update-esd") == [5] and run.status == "crashed"
    job("run", overwrite=True)  # which a restart does not take to mean its own folder
    whole = job("whole")
    assert_same("run", "whole")
    assert set(run.fits.query("step > 0").status) <= {"ok", "few-values"}
    return run, whole


def test_a_trainer_job():
    run, trainer = killed_and_restarted(trainer_job)
    assert steps_of(run, "update-esd") == steps_of(run, "gradient-esd") == [5, 10, 11]
    history, metrics = trainer.state.log_history, run.metrics.set_index("step")
    assert metrics.train_loss.to_dict() == {x["step"]: x["loss"] for x in history if "loss" in x}
    evaluated = {x["step"]: x["eval_loss"] for x in history if "eval_loss" in x}
    assert metrics.val_loss.dropna().to_dict() == evaluated and len(run.metrics) == 11
    name = "transformer.h.0.mlp.c_fc.weight"  # the Trainer has gone back to an earlier, best step
    assert not trainer.model.get_parameter(name).equal(run.weights()[name])
    assert run.matrix(name, 11).equal(run.weights()[name].T)


def test_a_lightning_job():
    run, module = killed_and_restarted(lightning_job)
    assert steps_of(run, "update-esd") == steps_of(run, "gradient-esd") == [5, 10, 12]
    by_epoch, metrics = np.reshape(module.losses, (3, 7)), run.metrics.set_index("step")
    means = [epoch[first : first + 2].mean() for epoch in by_epoch for first in (0, 2, 4, 6)]
    np.testing.assert_allclose(metrics.loss, means, rtol=1e-6)
    assert list(metrics.index) == list(range(1, 13)) and list(metrics["index"]) == [1, 3, 5, 6] * 3
    assert list(metrics.val_loss.dropna().index) == [4, 8, 12]
    assert metrics.epochs.dropna().to_dict() == {4: 1, 8: 2, 12: 3}


@pytest.mark.parametrize("job", [trainer_job, lightning_job])
def test_a_job_that_raised_can_start_again_in_its_process(job):
    with pytest.raises(ZeroDivisionError):
        job("run", lambda step: 1 / (step - 2), spectra="weight-esd")
    job("run", spectra="weight-esd")
    run = rgcore.open_run("run")
    assert run.status == "complete" and run.metrics.step.is_unique and run.metrics.step[0] == 1
