"""Every spectrum against its plain definition."""

import numpy as np
import plain_spectra as plain
import pytest
import torch
from support import gaussian, with_singular_values

import rgcore
from rgcore import Matrix, Pair, kernels
from rgcore.analysis import factored
from rgcore.analysis.fitting import usable

PLAIN = {
    "weight-esd": lambda a, b: plain.weight_esd(b),
    "update-esd": lambda a, b: plain.weight_esd(b.double() - a.double()),
    "relative-flow": plain.relative_flow,
    "log-flow": lambda a, b: plain.log_deviation(plain.relative_flow(a, b)),
    "core-flow": lambda a, b: plain.core_and_angles(a, b)[0],
    "grassmann-angles": lambda a, b: plain.core_and_angles(a, b)[1],
}
SHAPES = [(40, 60), (60, 40), (48, 48), (10, 128), (30, 31), (260, 300)]


def ours(name, pair):
    values = rgcore.choose("spectrum", name).build().compute(pair)
    return np.empty(0) if isinstance(values, rgcore.Unavailable) else usable(values)


def assert_all_equal_their_definitions(before, after, floor=1e-13):
    pair = Pair.of(before, after)
    for name, definition in PLAIN.items():
        expected, found = definition(before, after), ours(name, pair)
        # The definition has its own rounding: `floor`, in the values' units.
        scale = expected.max(initial=0) if name.endswith("esd") else 1
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=floor * scale, err_msg=name)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1e-2, 1.0, 30.0])
def test_near_and_far_pairs(shape, size):
    before = gaussian(*shape)
    assert_all_equal_their_definitions(before, before + size * gaussian(*shape, seed=1), 1e-12)


@pytest.mark.parametrize("columns", [32, 50])
@pytest.mark.parametrize("condition", [1e3, 1e5])
def test_ill_conditioned_pairs(columns, condition):
    before = with_singular_values(np.geomspace(1, 1 / condition, 32), columns)
    after = before + 1e-3 * gaussian(32, columns, seed=5, dtype=torch.float64)
    assert_all_equal_their_definitions(before, after, 1e-15 * condition)


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_and_scales(seed):
    rng = np.random.default_rng(seed)
    shape, scale = rng.integers(5, 50, 2), 10.0 ** rng.uniform(-8, 8)
    before = scale * gaussian(*shape, seed=seed, dtype=torch.float64)
    after = before + scale * 10 ** rng.uniform(-2.5, 0) * gaussian(*shape, seed=seed + 99)
    assert_all_equal_their_definitions(before, after, 1e-12)


def test_modes_that_are_only_rounding_are_not_data():
    before = gaussian(64, 100)
    after = before + 1e-2 * gaussian(64, 5, seed=1) @ gaussian(5, 100, seed=2)
    counts = {name: len(ours(name, Pair.of(before, after))) for name in PLAIN}
    assert [counts[name] for name in ("update-esd", "log-flow", "grassmann-angles")] == [5, 10, 5]


def test_a_huge_matrix_is_taken_in_parts():
    weights = gaussian(140_000, 32)
    np.testing.assert_allclose(
        ours("weight-esd", Pair(Matrix(weights))), plain.weight_esd(weights), rtol=1e-9
    )


def test_factored_matrices_give_the_dense_spectra():
    before = [gaussian(40, 8), gaussian(8, seed=1), gaussian(50, 8, seed=2)]
    after = [part + 0.05 * gaussian(*part.shape, seed=3 + i) for i, part in enumerate(before)]
    w0, w1 = (left.double() * s.double() @ right.double().T for left, s, right in (before, after))
    pair = Pair(*factored.supported(after, before))
    np.testing.assert_allclose(ours("weight-esd", pair), plain.weight_esd(w1)[-8:], rtol=1e-6)
    update = ours("update-esd", Pair(*factored.joint(after, before)))
    np.testing.assert_allclose(update, plain.weight_esd(w1 - w0)[-16:], rtol=1e-6)
    v0, v1 = (torch.linalg.svd(w).Vh[:8] for w in (w0, w1))
    angles = torch.linalg.svdvals(v1 @ v0.T).acos() ** 2
    np.testing.assert_allclose(ours("grassmann-angles", pair), angles, rtol=1e-6)


@pytest.mark.parametrize("shape", [(5, 7), (300, 520), (520, 300)])
def test_kernels_equal_plain_products(shape):
    x, w = gaussian(*shape).requires_grad_(), gaussian(90, shape[1], seed=1).requires_grad_()
    close = {"rtol": 1e-4, "atol": 1e-3}
    torch.testing.assert_close(kernels.gram(x.detach()), x @ x.T, **close)
    ours, theirs = kernels.linear(x, w), x @ w.T
    torch.testing.assert_close(ours, theirs, **close)
    outer = gaussian(*ours.shape, seed=2)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, w), outer) for y in (ours, theirs)), **close
    )
