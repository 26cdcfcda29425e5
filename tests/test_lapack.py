"""The direct LAPACK calls against plain torch."""

import numpy as np
import pytest
import torch
from support import gaussian, with_singular_values

from rgcore import Matrix
from rgcore.kernels import lapack

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "strided": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "float32": lambda x: x.float(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (7, 30), (70, 70), (150, 201)])
def test_each_routine_equals_its_formula_and_keeps_its_input(shape, layout):
    m, n = shape
    wide, rows = (gaussian(k, n, seed=k).double() for k in (m, m + 3))
    given = [LAYOUTS[layout](x.clone()) for x in (wide, rows, wide[:, :m], rows[:, :m])]
    close = {"rtol": 1e-9, "atol": 1e-9}

    gram = lapack.lower_gram(given[0], plus=torch.ones(m, m, dtype=torch.float64))
    torch.testing.assert_close(gram.tril(), (wide @ wide.T + 1).tril(), **close)
    expected = torch.linalg.eigvalsh(wide @ wide.T)
    reduced = lapack.Tridiagonal(lapack.lower_gram(given[0]))
    torch.testing.assert_close(reduced.eigenvalues(), expected, **close)
    assert [reduced.eigenvalue(i) for i in (0, m - 1)] == pytest.approx(expected[[0, -1]], rel=1e-8)
    for share, definite in ((0.99, True), (1.01, False)):
        shifted = lapack.lower_gram(given[0], plus=-share * expected[0] * torch.eye(m).double())
        assert lapack.is_positive_definite(shifted) == definite

    lq = lapack.Lq(given[0])
    q = lq.turn(torch.eye(n))
    torch.testing.assert_close(q @ q.T, torch.eye(n).double(), **close)
    torch.testing.assert_close(lq.lower.tril() @ q.T[:m], wide, **close)
    torch.testing.assert_close(lq.turn(given[1]), rows @ q, **close)
    torch.testing.assert_close(lapack.divide(given[3], lq.lower) @ lq.lower, rows[:, :m], **close)
    quotient = lapack.Lu(given[2]).divide(given[3])
    torch.testing.assert_close(quotient @ wide[:, :m], rows[:, :m], **close)
    assert given[0].double().equal(wide) and given[1].double().equal(rows)


def test_bad_arguments_never_reach_lapack():
    square, wide = torch.eye(4), gaussian(3, 5)
    for call in (
        lambda: lapack.Lu(wide),
        lambda: lapack.Lu(square).divide(wide),
        lambda: lapack.Lq(wide.T),
        lambda: lapack.Lq(wide).turn(square),
        lambda: lapack.divide(wide, square),
        lambda: lapack.Tridiagonal(wide),
        lambda: lapack.Tridiagonal(square[:0, :0]),
    ):
        with pytest.raises(ValueError, match="expected a matrix"):
            call()
    assert lapack.Lu(torch.ones(3, 3)).singular
    with pytest.raises(np.linalg.LinAlgError):
        lapack.Tridiagonal(square * torch.nan)


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
@pytest.mark.parametrize("condition", [1, 30, 1e4, 1e9])
def test_condition_numbers(condition, scale):
    matrix = Matrix(with_singular_values(scale * np.geomspace(1, 1 / condition, 40), 60))
    assert matrix.extremes == pytest.approx((scale, scale / condition), rel=1e-6, abs=0)
    assert matrix.condition == pytest.approx(condition, rel=1e-6)
    assert matrix.modes_above(1e-6) == (matrix.singular_values > 1e-6 * scale).sum()


def test_extremes_among_equal_singular_values():
    for seed in range(200):
        levels = np.random.default_rng(seed).choice([1.0, 2.0, 0.5][: 1 + seed % 3], 2 + seed % 50)
        matrix = Matrix(with_singular_values(levels, 60, seed))
        assert matrix.extremes == pytest.approx((levels.max(), levels.min()), rel=1e-12)
