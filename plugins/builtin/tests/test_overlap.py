"""The overlap metric against its plain formulas."""

import pytest
import torch
from oracle_spectra import overlap as plain
from support import gaussian, train_toy, with_singular_values

import rgcore
from rg_builtin.analysis_configs import Overlap
from rgcore import Matrix, Pair
from rgcore.analysis import factored


def ours(pair, **options):
    return Overlap(**options).build().of_matrix(pair)


@pytest.mark.parametrize("shape", [(20, 50), (50, 20), (30, 30), (16, 8, 3, 3), (400, 260)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-9), (torch.bfloat16, 1e-4)])
@pytest.mark.parametrize("k", [1, 8])
def test_equals_the_plain_formulas(shape, dtype, tolerance, k):
    before = gaussian(*shape).to(dtype)
    after = (before + 0.2 * gaussian(*shape, seed=1)).to(dtype)
    assert ours(Pair.of(before, after), k=k) == pytest.approx(plain(before, after, k), tolerance)


def test_left_is_the_output_side():
    for shape in ((20, 50), (50, 20)):
        before, turn = gaussian(*shape), torch.linalg.qr(gaussian(shape[1], shape[1], seed=1)).Q
        found = ours(Pair.of(before, before @ turn), k=3)  # only the inputs are mixed
        assert found["overlap_left"] == pytest.approx(1) and found["overlap_right"] < 0.4


@pytest.mark.parametrize(("out", "inputs"), [(40, 50), (50, 40), (6, 30)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("k", [2, 8])  # below the rank, and above it
def test_factors_give_what_their_products_would(out, inputs, dtype, k):
    before = [gaussian(out, 4), gaussian(4, seed=1), gaussian(inputs, 4, seed=2)]
    after = [part + 0.3 * gaussian(*part.shape, seed=3 + i) for i, part in enumerate(before)]
    before, after = ([part.to(dtype) for part in factors] for factors in (before, after))
    dense = (left.double() * s.double() @ right.double().T for left, s, right in (before, after))
    found = ours(Pair(*factored.joint(after, before)), k=k)
    assert found == pytest.approx(plain(*dense, min(k, 4)), 1e-9)


def test_large_16_bit_weights_of_low_rank_are_compared_on_that_rank():
    inputs = gaussian(3, 320).round()  # whole numbers, so that bfloat16 holds the products
    before, after = ((gaussian(256, 3, seed=seed).round() @ inputs).bfloat16() for seed in (1, 2))
    assert ours(Pair.of(before, after)) == pytest.approx(plain(before, after, 3), 1e-6)


def test_what_is_undefined_is_left_out():
    weights, flat = gaussian(20, 30), with_singular_values([1.0] * 20, 30).float()
    assert ours(Pair.of(0 * weights, weights)) == {}
    assert ours(Pair.of(weights, 0 * weights)) == {"relative_update": pytest.approx(1)}
    assert list(ours(Pair(Matrix(weights), Matrix(flat)))) == ["relative_update"]


def test_its_columns_reach_the_tables():
    changes = {"analysis.spectra": ["update-esd"], "analysis.metrics": ["overlap"]}
    run = train_toy("run", changes)
    assert run.fits.overlap_left.between(0.5, 1).all() and (run.fits.relative_update > 0).all()
    assert run.summary.overlap_right_median.notna().all()


def test_it_is_there_when_the_update_is_below_precision():
    before = gaussian(40, 60).bfloat16()
    after = (before + 0.01 * gaussian(40, 60, seed=1)).bfloat16()
    run = rgcore.inspect({"w": before}, {"w": after}, spectra="update-esd", metrics="overlap")
    row, expected = run.fits.iloc[0], plain(before, after, 8)
    assert row.status == "below-precision"
    assert row[list(expected)].to_dict() == pytest.approx(expected, 1e-9)
    assert run.summary.overlap_left_last[0] == row.overlap_left
