"""The Python API leaves its caller's state as it found it, and does not depend on it."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import gaussian, train_toy

import rgcore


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


def state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        torch.get_rng_state().tolist(),
        (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        ),
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        (torch.get_float32_matmul_precision(), np.geterr()),
    )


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
    assert "At step 1, validation loss is 0.5." in Path("run/report.html").read_text()
