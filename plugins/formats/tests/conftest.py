import functools

import numpy as np
import pytest
import torch

import rgcore


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reader():
    return functools.cache(lambda name: rgcore.choose("reader", name).build())


@pytest.fixture
def state():
    return {"a.weight": torch.randn(24, 40), "b.weight": torch.randn(30, 30)}


@pytest.fixture(scope="session")
def holds():
    """Asserts that a checkpoint's readable tensors are these, bit for bit."""

    def check(checkpoint, expected):
        readable = {name: x for name, x in checkpoint.tensors.items() if not x.problem}
        found = {name: tensor.read(()) for name, tensor in readable.items()}
        torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)

    return check


@pytest.fixture(scope="session")
def rows_equal():
    """Asserts that an inspection's rows are the float64 SVDs of {step: {name: matrix}}."""

    def check(source, expected):
        run = rgcore.inspect(source, spectra=["weight-esd"], nulls=[])
        rows = sorted(zip(run.fits.step, run.fits.matrix, strict=True))
        assert rows == sorted((step, name) for step in expected for name in expected[step])
        for step, name in rows:
            values = torch.linalg.svdvals(expected[step][name].detach().double()).square().flip(0)
            found = run.spectrum(name, step=step)
            np.testing.assert_allclose(found, values, rtol=1e-5, atol=1e-7 * values[-1].item())
        return run

    return check
