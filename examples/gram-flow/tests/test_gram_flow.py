from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch

import rgcore
import rgcore.testing


def gram_flow(before, after):
    spectrum = rgcore.choose("spectrum", "gram-flow").build()
    return np.sort(spectrum.compute(rgcore.Pair.of(before, after)))


def test_keeps_the_contract():
    rgcore.testing.check("spectrum", "gram-flow")


@pytest.mark.parametrize("columns", [20, 35])
def test_equals_the_definition_in_any_basis(columns):
    rng = np.random.default_rng(0)
    before, noise = torch.from_numpy(rng.standard_normal((2, 20, columns)))
    after, mix = before + 0.01 * noise, torch.from_numpy(rng.standard_normal((20, 20)))
    values = scipy.linalg.eigh(after @ after.T, before @ before.T, eigvals_only=True)
    expected = np.sort(np.abs(np.log(values)))
    np.testing.assert_allclose(gram_flow(before, after), expected, rtol=1e-6)
    np.testing.assert_allclose(gram_flow(mix @ before, mix @ after), expected, rtol=1e-6)


def test_runs_through_its_spec(tmp_path):
    run = rgcore.run(Path(__file__).parent.parent / "spec.toml", tmp_path, {"train.steps": 20})
    assert set(run.summary.status) == {"ok"}
    assert set(run.summary.null) == {"rotated-update"}
