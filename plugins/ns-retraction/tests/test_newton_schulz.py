import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import rgcore
from rgcore.cli import rg as command
from rgcore.factors import orthogonality_error
from rgcore.testing import toy


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def with_singular_values(sigma, columns):
    rows = len(sigma)
    left = torch.linalg.qr(gaussian(rows, rows, dtype=torch.float64)).Q
    right = torch.linalg.qr(gaussian(columns, rows, seed=1, dtype=torch.float64)).Q
    return left * torch.as_tensor(sigma, dtype=torch.float64) @ right.T


def train_toy(out, changes=None, **choices):
    table = {"data": "toy", "model": "toy", "optimizer": "adamw", "train": {"steps": 12}}
    table["analysis"] = {"every": 4, "matrices": ["fc2.weight"]}
    return rgcore.run(table, out, changes, plugins={"toy": toy}, **choices)


def rg(*arguments, status=0):
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == status, result.output
    return result


def rg_json(*arguments):
    return json.loads(rg(*arguments, "--json").stdout)


def refusal(*arguments):
    return rg(*arguments, status=2).stderr


def published_loop(factor, iterations, frobenius):
    gram = factor.T @ factor
    v = gram.sum(1)
    for _ in range(5):
        v = gram @ (v / v.norm())
    u = factor / (factor.norm() if frobenius else 1.05 * (v @ gram @ v / (v @ v)).sqrt())
    for _ in range(iterations):
        gram = u.T @ u
        u = 15 / 8 * u + u @ (-5 / 4 * gram + 3 / 8 * gram @ gram)
    return u


def newton_schulz(**options):
    return rgcore.choose("retraction", {"use": "newton-schulz"} | options).build()


@pytest.mark.parametrize("shape", [(768, 64), (32, 32), (100, 3), (9, 1)])
@pytest.mark.parametrize("spread", [1, 1.001, 1.03, 1.2, 3, 30, 1000])
@pytest.mark.parametrize("scale", [1, 1e-6, 1e4])
def test_equals_the_polar_factor(shape, spread, scale):
    factor = with_singular_values(scale * np.geomspace(1, 1 / spread, shape[1]), shape[0]).T.float()
    left, _, right = torch.linalg.svd(factor.double(), full_matrices=False)
    (result,) = newton_schulz()(factor[None])
    assert orthogonality_error(result) < 1e-6
    assert (result - left @ right).abs().max() < 2e-6


@pytest.mark.parametrize("prescale", ["spectral", "frobenius"])
@pytest.mark.parametrize("iterations", [1, 3, 5])
def test_a_fixed_count_equals_the_published_loop(iterations, prescale):
    factors = gaussian(3, 200, 16) * torch.linspace(1, 4, 16)
    expected = [published_loop(x, iterations, prescale == "frobenius") for x in factors]
    torch.testing.assert_close(
        list(newton_schulz(iterations=iterations, prescale=prescale)(factors)), expected
    )


@pytest.mark.parametrize("flaw", [0.0, torch.nan, torch.inf])
def test_a_fixed_count_lets_no_flaw_pass(flaw):
    factors = gaussian(2, 50, 8)
    factors[1, :, 2] = flaw
    with pytest.raises(rgcore.RetractionError, match="factor 1"):
        newton_schulz(iterations=3)(factors)


def test_the_audit_computes_the_published_table():
    tables = rg_json("audit-retraction", "--shape", "768x64")
    errors = {(row["method"], row["spread"]): row["error"] for row in tables["spread"]}
    three = "published: 3 iterations"
    assert 2e-9 < errors[three, 1] < 1e-7
    assert [f"{errors[three, s]:.2e}" for s in (2, 3)] == ["1.11e-05", "1.93e-03"]
    assert f"{errors[three, 10]:.3e}" == "8.385e-02"  # published, rounded again, as 8.39e-2
    assert f"{errors[f'{three}, Frobenius prescale', 1]:.3e}" == "6.389e-02"
    assert max(error for (method, _), error in errors.items() if "published" not in method) < 1e-6
    assert [row["error"] for row in tables["drift"]] == pytest.approx(
        [5.1e-6, 5.2e-4, 5.3e-3], rel=0.05
    )


def test_the_audit_of_a_run():
    train_toy("run", {"interventions": [{"use": "sct", "rank": 8}]})
    assert "fc2.V" in rg("audit-retraction", "run").stdout
    train_toy("dense")
    assert "no orthonormal factors" in refusal("audit-retraction", "dense")
    assert "ROWSxRANK" in refusal("audit-retraction", "--shape", "8x64")
