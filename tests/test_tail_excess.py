"""The tail excess against its plain formula, on noise of any shape, and on odd matrices."""

import numpy as np
import pytest
import torch
from scipy import stats
from support import gaussian, with_singular_values

from rgcore.kernels import tail_excess
from rgcore.kernels.matrices import seeded_rng


def log_spread(window):
    values = np.linalg.svd(window, compute_uv=False) ** 2  # descending
    top = len(values) // 4
    reach = len(values) // 16
    level = stats.gmean(values[top - reach : top + reach + 1])
    return np.log(np.log(values[:top] / level).mean())


def test_it_equals_the_plain_formula_on_the_same_windows():
    weights = with_singular_values(np.arange(1, 81) ** -0.5, 100).numpy()
    rng = seeded_rng(3, "w", "tail-excess")
    rows = [np.sort(rng.choice(80, 64, replace=False)) for _ in range(8)]
    columns = [np.sort(rng.choice(100, 64, replace=False)) for _ in range(8)]
    bits = np.unpackbits(rng.integers(256, size=64 * 64, dtype=np.uint8)).reshape(8, 64, 64)
    windows = np.array([weights[np.ix_(*place)] for place in zip(rows, columns, strict=True)])
    real = np.array([log_spread(window) for window in windows])
    null = np.array([log_spread(window) for window in windows * (2.0 * bits - 1)])

    centre = (real - null).mean()
    variance = (real - null).var(ddof=1) / 8 + 64**2 / weights.size * null.var(ddof=1)
    margin = stats.t.ppf(0.975, 7) * variance**0.5
    expected = (*np.expm1([centre, centre - margin, centre + margin]), 64)
    assert tail_excess(torch.from_numpy(weights), 3, "w") == pytest.approx(expected, rel=1e-4)
    assert tail_excess(torch.from_numpy(weights).T, 3, "w") == pytest.approx(expected, rel=1e-4)
    assert expected[1] > 0.3


@pytest.mark.parametrize("shape", [(192, 192), (192, 1536)])
def test_noise_has_none_whatever_its_shape_and_the_scales_of_its_rows(shape):
    scales = gaussian(shape[0], 1, seed=99).mul(0.3).exp()
    measures = [tail_excess(gaussian(*shape, seed=seed) * scales, seed) for seed in range(10)]
    assert abs(np.mean([each.value for each in measures])) < 0.015
    assert sum(each.low < 0 < each.high for each in measures) >= 8


def test_the_scale_and_the_stored_type_play_no_part():
    weights = with_singular_values(np.arange(1, 33) ** -0.5, 40)
    expected = tail_excess(weights).value
    for copy in (weights * 1e200, weights.float() * 1e-30, weights.bfloat16()):
        assert tail_excess(copy).value == pytest.approx(expected, rel=0.01)


def test_a_matrix_with_no_tail_to_measure_has_none():
    low_rank = gaussian(64, 4) @ gaussian(4, 64, seed=1)
    broken = gaussian(32, 32)
    broken[5, 5] = torch.nan
    for weights in (gaussian(15, 200), torch.zeros(32, 32), torch.eye(32), low_rank, broken):
        assert tail_excess(weights) is None
