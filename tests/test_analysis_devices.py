"""The analysis on other devices than the CPU, with stand-ins for them."""

import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from other_device import DEVICE, OtherDevice
from support import gaussian, plugin

from rg_builtin.analysis_configs import Overlap
from rgcore import Unavailable
from rgcore.analysis import pool
from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.rows import Sample
from rgcore.kernels import devices
from rgcore.plugin.registry import Registry
from rgcore.spec.keywords import analysis_spec

SPECTRA = ["weight-esd", "update-esd", "gradient-esd", "relative-flow", "log-flow"]
SPECTRA += ["core-flow", "grassmann-angles"]
NULLS = ["rotated-update", "gaussian-update", "shuffled-update", "shuffled-weights"]
NULLS += ["shuffled-gradient", "random-signs"]
GPUS = [torch.device("cuda", index) for index in range(2)]


def moved(before, size=0.1):
    return before, (before + size * gaussian(*before.shape, seed=1)).to(before.dtype)


def factors(seed):
    return [gaussian(30, 6, seed=seed), torch.full((6,), 2.0), gaussian(20, 6, seed=seed)]


CASES = {
    "wide": lambda: moved(gaussian(12, 40)),
    "square": lambda: moved(gaussian(16, 16)),
    "far apart": lambda: moved(gaussian(20, 16), 1e4),
    "low rank": lambda: moved(gaussian(16, 3) @ gaussian(3, 20)),
    "zero": lambda: moved(torch.zeros(8, 12)),
    "factored": lambda: (factors(0), factors(1)),
    "large, in 16 bits": lambda: moved(gaussian(520, 256).bfloat16(), 1),
}


@pytest.fixture(scope="module")
def pipeline():
    registry = Registry.discover()
    registry.add("extra", lambda: plugin(metric={"own-overlap": Overlap}))
    table = {"spectra": SPECTRA, "nulls": NULLS, "null_draws": 1}
    table["metrics"] = ["weightwatcher", "traps", "own-overlap"]
    return Pipeline(analysis_spec(table, 0, registry).analysis, 0)


def measure(pipeline, case, device):
    before, after = (
        x.to(device) if torch.is_tensor(x) else [part.to(device) for part in x]
        for x in CASES[case]()
    )
    earlier = {name: before if lag else None for name, lag in pipeline.lags.items()}
    gradient = gaussian(*(after.shape if torch.is_tensor(after) else (30, 20)))
    return pipeline.measure(1, "w", after, earlier, {"grad": gradient.to(device)})


def test_the_stand_in_is_as_strict_as_a_gpu():
    with OtherDevice():
        there = torch.ones(3).to(DEVICE)
        assert (there + torch.ones(3, device=there.device)).cpu().tolist() == [2, 2, 2]
        for mistake in (lambda: there + torch.ones(3), there.numpy, lambda: np.asarray(there)):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


@pytest.mark.parametrize("case", CASES)
def test_another_device_gives_the_cpus_spectra_and_draws(pipeline, case):
    with OtherDevice():
        theirs = measure(pipeline, case, DEVICE)
    ours = measure(pipeline, case, "cpu")
    assert any(sample.draws for sample in ours)
    for there, here in zip(theirs, ours, strict=True):
        if isinstance(here.values, Unavailable):
            assert there.values == here.values and here.values.status != "error"
            continue
        assert not isinstance(there.values, Unavailable), there.values
        assert there.columns == pytest.approx(here.columns, rel=1e-4, nan_ok=True)
        assert there.draws.keys() == here.draws.keys()
        found, expected = ([x.values, *(d for (d,) in x.draws.values())] for x in (there, here))
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6 * b.max())


def run_jobs(measures, gpus=GPUS, sizes=None, load=lambda gpu: None):
    """The samples that a pool stores for one step."""
    stored, fitter = [], SimpleNamespace(fit=lambda sample: None)
    with (
        mock.patch.object(devices, "load_linear_algebra", load),
        pool.AnalysisPool(fitter, lambda _, results: stored.extend(results), gpus) as workers,
    ):
        workers.submit(1, map(pool.Job, sizes or [1] * len(measures), measures))
        workers.drain()
    return [sample for sample, _ in stored]


def made_on(device):
    return [Sample(1, str(device), "weight-esd")]


def test_several_gpus_share_the_jobs():
    all_at_work = threading.Barrier(len(GPUS) * pool.JOBS_ON_A_GPU, timeout=30)

    def job(device):
        all_at_work.wait()
        return made_on(device)

    devices = Counter(sample.matrix for sample in run_jobs([job] * 2 * all_at_work.parties))
    assert devices == {"cuda:0": all_at_work.parties, "cuda:1": all_at_work.parties}


def test_only_the_jobs_that_fail_on_a_gpu_go_to_the_cpu_and_say_so(capsys):
    def too_large(device):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return made_on(device)

    def needs_numpy(device):
        failed = Sample(1, "w", "own", values=Unavailable("error", "can't convert to numpy"))
        return [failed] if device.type == "cuda" else made_on(device)

    samples = run_jobs([too_large, needs_numpy, made_on] * 3, GPUS[:1])
    assert [sample.matrix for sample in samples] == ["cpu", "cpu", "cuda:0"] * 3
    assert [sample.columns.get("redone_on") for sample in samples] == ["cpu", "cpu", None] * 3
    assert capsys.readouterr().err.count("failed on the GPU") == 1


def test_a_job_is_redone_alone_and_on_every_core(torch_threads):
    torch_threads(3)
    seen = []

    def too_large(device):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        seen.append((threading.current_thread(), torch.get_num_threads()))
        return made_on(device)

    run_jobs([too_large] * 5)
    assert seen == [(threading.current_thread(), 3)] * 5


def test_the_gpu_is_not_blamed_for_what_fails_everywhere(capsys):
    def broken(device):
        return [Sample(1, "w", "own", values=Unavailable("error", "division by zero"))]

    (sample,) = run_jobs([broken])
    assert "redone_on" not in sample.columns
    assert capsys.readouterr().err == ""


def test_linear_algebra_is_loaded_before_any_worker_needs_it():
    loaded_by = []

    def job(device):
        assert loaded_by[0] is threading.main_thread()
        return made_on(device)

    run_jobs([job] * 4, load=lambda gpu: loaded_by.append(threading.current_thread()))
    assert loaded_by


@pytest.mark.parametrize(
    ("name", "home", "ranks", "expected"),
    [
        ("auto", None, 1, [0, 1, 2, 3]),  # files, in a process of their own
        ("auto", None, 4, []),
        ("cuda", None, 4, [2]),
        ("auto", "cpu", 1, []),
        ("cuda", "cpu", 1, [2]),
        ("auto", "cuda", 4, [2]),
        ("auto", "cuda:3", 4, [3]),
        ("cuda:1", "cuda:3", 1, [1]),
        ("cpu", "cuda:3", 1, []),
    ],
)
def test_a_job_keeps_to_its_own_device(monkeypatch, name, home, ranks, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    gpus = devices.analysis_gpus(name, home and torch.device(home))
    assert [gpu.index for gpu in gpus] == expected


def test_any_other_failure_of_a_gpu_is_raised():
    def job(device):
        if device.type == "cuda":
            raise RuntimeError("an illegal memory access was encountered")
        return made_on(device)

    with pytest.raises(RuntimeError, match="illegal"):
        run_jobs([job])


def test_large_jobs_start_first_and_results_keep_their_order(torch_threads):
    torch_threads(1)
    started, sizes = [], [5, pool.MAX_ENTRIES_AT_ONCE, 9]
    jobs = [lambda _, size=size: started.append(size) or made_on(size) for size in sizes]
    assert [int(sample.matrix) for sample in run_jobs(jobs, [], sizes)] == sizes
    assert started == sorted(sizes, reverse=True)
