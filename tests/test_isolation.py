"""The Python API leaves its caller's state as it found it, and does not depend on it."""

import contextlib
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import gaussian, train_toy

import rgcore
from rgcore.cli import rg
from rgcore.kernels.isolation import default_settings


@contextlib.contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


CALLERS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "float64": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "meta": lambda: torch.device("meta"),
    "matmul": lambda: changed(torch.set_float32_matmul_precision, "medium", "highest"),
    "errstate": lambda: np.errstate(all="raise"),
}


def generators():
    _, numpy_key, numpy_position, *_ = np.random.get_state()  # noqa: NPY002
    return random.getstate(), numpy_key.tolist(), numpy_position, torch.get_rng_state().tolist()


def state():
    return (
        generators(),
        (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        ),
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        (torch.get_float32_matmul_precision(), np.geterr()),
    )


@pytest.mark.slow
def test_the_callers_state_has_no_say_and_is_left_as_found():
    weights = [{"w": gaussian(40, 60, seed=seed)} for seed in (0, 1)]
    model = torch.nn.Linear(60, 40)

    def results(out):
        run = train_toy(f"{out}/run", {"analysis.spectra": ["weight-esd", "log-flow"]})
        with rgcore.Recorder(model, f"{out}/recording", every=1) as recorder:
            recorder.step()
        files = (run.path / "final.safetensors", run.path / "fits.csv", f"{out}/recording/fits.csv")
        return [Path(file).read_bytes() for file in files], rgcore.inspect(*weights).fits.to_csv()

    expected = results("plain")
    for name, caller in CALLERS.items():
        with caller():
            before = state()
            assert results(name) == expected, name
            assert state() == before, name


def clear_precision():
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.set_flags(_fp32_precision="none")
    for switch in (torch.backends, torch.backends.cudnn, *PRODUCTS):
        switch.fp32_precision = "none"


@pytest.fixture
def precision():
    yield
    clear_precision()


PRODUCTS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
PRECISION_CHANGES = [
    lambda: None,
    lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    lambda: setattr(torch.backends, "fp32_precision", "ieee"),
    lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
    lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    lambda: torch.backends.mkldnn.set_flags(_fp32_precision="bf16"),
    lambda: torch.set_float32_matmul_precision("medium"),
]


def precisions():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch objects to a mixture of its two interfaces
        older = None
    switches = (torch.backends, torch.backends.cudnn, torch.backends.mkldnn, *PRODUCTS)
    return older, [switch.fp32_precision for switch in switches]


def test_the_switches_of_tf32_act_afterwards_as_if_rg_had_not_run(precision):
    for first, second, later in itertools.product(PRECISION_CHANGES, repeat=3):
        outcomes = []
        for has_run in (False, True):
            clear_precision()
            first()
            second()
            if has_run:
                with default_settings():
                    assert [each.fp32_precision for each in PRODUCTS] == ["ieee", "ieee"]
                    assert not torch.backends.cuda.matmul.allow_tf32
            later()
            outcomes.append(precisions())
        assert outcomes[0] == outcomes[1]


def test_every_entry_point_has_full_precision_and_its_own_random_numbers(precision, monkeypatch):
    eigvalsh = torch.linalg.eigvalsh
    seen = []

    def careless(*arguments, **options):
        """As a plugin might be, which draws from the global generators."""
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        torch.rand(1)
        random.random()
        np.random.random()  # noqa: NPY002
        return eigvalsh(*arguments, **options)

    monkeypatch.setattr(torch.linalg, "eigvalsh", careless)
    model = torch.nn.Linear(60, 40)
    torch.backends.fp32_precision = "tf32"
    for entry_point in (
        lambda: rgcore.inspect(model),
        lambda: rgcore.Recorder(model, "recording").close(),
        lambda: CliRunner().invoke(rg, ["analyze", "recording"], catch_exceptions=False),
        lambda: train_toy("run"),
    ):
        seen.clear()
        before = generators()
        entry_point()
        assert set(seen) == {"ieee"}
        assert generators() == before


def test_numpy_numbers_and_paths_are_accepted(spec, digits):
    changes = {"optimizer.lr": np.float64(0.01), "train.steps": np.int64(4), "data.path": digits}
    changes |= {"model.hidden": np.array([8, 8]), "optimizer.nesterov": np.False_}
    stored = rgcore.run(spec, Path("run"), changes).manifest["spec"]
    assert (stored["optimizer"]["lr"], stored["model"]["hidden"]) == (0.01, [8, 8])
    rgcore.inspect(gaussian(9, 12), seed=np.int32(3), null_draws=np.int64(2))


def test_a_recorder_settles_each_metric_at_the_call():
    with rgcore.Recorder(torch.nn.Linear(12, 10), "run") as recorder:
        recorder.step(val_loss=np.float32(0.5), val_accuracy="good", phase="warm-up")
        recorder.step(val_loss="n/a", val_accuracy=None)
        for bad in ({"x": [1]}, {"x": torch.ones(2)}, {"x": np.complex64(1j)}, {"step": 0.5}):
            with pytest.raises(rgcore.InputError):
                recorder.step(**bad)
    assert Path("run/metrics.csv").read_text().splitlines() == [
        "step,val_loss,val_accuracy,phase",
        "1,0.5,good,warm-up",
        "2,,,",
    ]
    # One loss is no finding, and the text among the losses must not stop the report.
    assert recorder.error is None and Path("run/report.html").exists()
    assert "loss" not in set(rgcore.open_run("run").table("findings").kind)
