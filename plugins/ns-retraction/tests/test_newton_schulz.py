import numpy as np
import plain_retraction as plain
import pytest
import torch
from support import gaussian, refusal, rg, rg_json, train_toy, with_singular_values

import rgcore
from rgcore.factors import orthogonality_error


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
    expected = [plain.newton_schulz(x, iterations, prescale == "frobenius") for x in factors]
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
