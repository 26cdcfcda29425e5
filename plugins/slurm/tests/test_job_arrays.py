"""The keys of [sweep.slurm], and the contract, which needs a real Slurm."""

import datetime
import os
import shutil
from pathlib import Path

import pytest

import rgcore
import rgcore.testing


@pytest.fixture
def parameters(monkeypatch):
    """What submitit is given for a [sweep.slurm] table."""
    monkeypatch.setattr(shutil, "which", lambda name: name)
    slurm = rgcore.choose("executor", "slurm")

    def of(jobs=None, **table):
        sweep = rgcore.SweepInfo(logs=Path("logs"), jobs=jobs, threads=3, resources=table)
        return slurm.build(sweep).parameters

    return of


def test_every_form_of_a_time_limit_becomes_minutes(parameters):
    forms = {90: 90, "90": 90, "10:01": 11, "04:00:00": 240}
    forms |= {"2-3": 3060, "2-3:04": 3064, "2-3:04:05": 3065, "0-1": 60, "unlimited": 0}
    for form, minutes in forms.items():
        assert parameters(time=form)["time"] == minutes
        assert parameters(additional_parameters={"time": form})["time"] == minutes
    warnings = [parameters(time=minutes)["signal_delay_s"] for minutes in (1, 60, 0)]
    assert warnings == [15, 90, 90]


def test_a_given_value_beats_the_default(parameters):
    assert parameters().items() >= {"job_name": "rg", "time": 240, "cpus_per_task": 3}.items()
    found = parameters(job_name="mine", slurm_timeout_min=7, slurm_cpus_per_task=2, mem_gb=1.5)
    expected = {"job_name": "mine", "time": 7, "cpus_per_task": 2, "mem": "1536M"}
    assert found.items() >= expected.items()
    assert "cpus_per_task" not in parameters(cpus_per_gpu=4, gpus_per_task=1)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"time": "1:00:00", "timeout_min": 30}, "time and sweep.slurm.timeout_min set the same"),
        ({"mem": "4G", "mem_gb": 8}, "same thing"),
        ({"partition": "a", "slurm_partition": "b"}, "same thing"),
        ({"name": "a", "additional_parameters": {"job-name": "b"}}, "same thing"),
        ({"array_parallelism": 4, "jobs": 2}, "and --jobs set the same"),
        ({"additional_parameters": {"array": "0-3"}}, "rg's to set"),
        ({"time": datetime.time(4)}, 'needs quotes: "04:00:00"'),
        ({"time": "4h"}, "H:M:S"),
        ({"timeout_min": 1.5}, "whole minutes"),
        ({"time": 2, "signal_delay_s": 120}, "shorter than the time limit"),
        ({"additional_parameters": {"ntasks": 2}}, "how many ranks"),
        ({"srun_args": "--exact"}, "list of strings"),
        ({"srun_args": ["--exact"], "use_srun": False}, "use_srun = false"),
        ({"comment": "a\nb"}, "one line"),
        ({"partiton": "gpu"}, 'Did you mean "partition"'),
    ],
)
def test_a_value_that_cannot_be_used_is_refused(parameters, table, cause):
    with pytest.raises(rgcore.InputError, match=cause):
        parameters(**table)


@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="run under tools/with-slurm")
@pytest.mark.slow
def test_keeps_the_contract():
    rgcore.testing.check("executor", "slurm")


def test_several_gpus_or_nodes_give_a_run_ranks(parameters):
    assert "ntasks_per_node" not in parameters(gpus_per_node=1)
    found = parameters(nodes=2, gpus_per_node="a100:4")
    assert (found["nodes"], found["ntasks_per_node"]) == (2, 4)
    assert parameters(gpus_per_node=4, tasks_per_node=1)["ntasks_per_node"] == 1
    with pytest.raises(rgcore.InputError, match="needs use_srun"):
        parameters(nodes=2, use_srun=False)
