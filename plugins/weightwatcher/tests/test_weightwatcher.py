import numpy as np
import pytest
import torch

import rgcore
import rgcore.testing


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def with_singular_values(sigma, columns):
    left, right = (torch.linalg.qr(gaussian(n, len(sigma))).Q for n in (len(sigma), columns))
    return left * torch.tensor(sigma) @ right.T


def row_of(weights):
    return rgcore.inspect({"w": weights}, null_draws=1).fits.iloc[0]


@pytest.mark.parametrize("name", ["weightwatcher", "traps"])
def test_keeps_the_contract(name):
    rgcore.testing.check("metric", name)


def test_metrics_equal_their_formulas():
    sigma = np.arange(1, 81) ** -0.4
    row, values = row_of(with_singular_values(sigma, 120)), sigma**2
    shares, logs = values / values.sum(), np.cumsum(np.log(values / values.mean()))
    expected = {
        "alpha_weighted": row.alpha * np.log10(values[0]),
        "log_norm": np.log10(values.sum()),
        "log_spectral_norm": np.log10(values[0]),
        "log_alpha_norm": np.log10((values**row.alpha).sum()),
        "stable_rank": values.sum() / values[0],
        "entropy": -(shares * np.log(shares)).sum() / np.log(80),
        "effective_rank": np.exp(-(sigma / sigma.sum()) @ np.log(sigma / sigma.sum())),
        "rank_loss": 0,
        "erg_gap": next(k for k in range(1, 80) if logs[k - 1] < 0) - row.n_tail,
    }
    assert {key: row[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("rank", [1, 7, 20])
def test_the_effective_rank_counts_equal_singular_values(rank):
    weights = with_singular_values(3.0 * (np.arange(20) < rank), 30)
    assert row_of(weights).effective_rank == pytest.approx(rank)


def test_traps_are_large_entries_that_survive_a_shuffle():
    weights = gaussian(100, 200)
    clean = row_of(weights)
    assert clean.num_traps == 0 and 0.95 < clean.mp_softrank < 1.15 and clean.rand_distance < 0.02
    weights[3, 4], weights[50, 60] = 40, -50
    assert row_of(weights).num_traps == 2
    assert row_of(gaussian(100, 5) @ gaussian(5, 200)).rand_distance > 0.5


def test_traps_and_the_null_shuffle_only_once(monkeypatch):
    pair = rgcore.Pair(rgcore.Matrix(gaussian(20, 30)))
    rgcore.choose("null", "shuffled-weights").build().draw(pair, 0)
    monkeypatch.setattr(rgcore.Pair, "rng", lambda *_: pytest.fail("it shuffled again"))
    assert rgcore.choose("metric", "traps").build().of_matrix(pair)["num_traps"] == 0


def pruned(shape, kept, by_magnitude, seed):
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal(shape)
    scores = np.abs(weights) if by_magnitude else rng.random(shape)
    return torch.from_numpy(weights * (scores > np.quantile(scores, 1 - kept)))


def traps(weights):
    pair = rgcore.Pair(rgcore.Matrix(weights))
    return rgcore.choose("metric", "traps").build().of_matrix(pair)["num_traps"]


@pytest.mark.parametrize("by_magnitude", [False, True])
@pytest.mark.parametrize("kept", [0.5, 0.1, 0.03])
def test_pruned_noise_has_no_traps_but_for_its_large_entries(kept, by_magnitude):
    shapes = [(112, 300), (128, 128)] * 15
    layers = [pruned(shape, kept, by_magnitude, seed) for seed, shape in enumerate(shapes)]
    assert sum(traps(weights) > 0 for weights in layers) <= 1
    for weights in layers[:2]:
        top = torch.linalg.matrix_norm(weights, 2)
        weights[3, 4], weights[50, 60] = 1.6 * top, -2 * top
        assert traps(weights) == 2
