"""Suites for spectra, nulls, fitters and metrics."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..analysis.fitting import usable
from ..analysis.rows import BOOTSTRAP, collision
from ..base.errors import describe
from ..contracts.analysis import Fit, LawFitter, Unavailable
from ..kernels.matrices import Matrix, Pair
from ..plugin.options import Component
from ..plugin.registry import installed_default
from ..spec.structure import choose
from ..training.device import rng_state
from .expect import ContractError, expect, gaussian, same_bits

SHAPES = {"wide": (24, 40), "tall": (40, 24), "square": (32, 32), "ten-row": (10, 64)}
DEFICIENT = "rank-deficient"
CASES = (*SHAPES, DEFICIENT)
# For each subject, the matrix of a pair that a null's draw replaces.
_DRAWN = {"weights": "after", "update": "after", "flow": "after", "gradient": "gradient"}
# For each subject but flows, the matrix whose singular values are its spectrum.
_TESTED = {"weights": "after", "update": "update", "gradient": "gradient"}


def _pair(case: str) -> Pair:
    """A matrix before and after a small update, and a gradient. Each call gives the same."""
    rows, columns = SHAPES.get(case, (32, 32))
    before = gaussian(rows, columns)
    after = before + 1e-2 * gaussian(rows, columns, seed=1)
    if case == DEFICIENT:
        mixing = gaussian(4, columns, seed=3)
        before = before[:, :4] @ mixing
        after = after[:, :4] @ mixing
    gradient = Matrix(gaussian(rows, columns, seed=2))
    return Pair(Matrix(after), Matrix(before), gradient, name="w", step=1)


def _contents(pair: Pair) -> list[torch.Tensor]:
    """Every tensor that the pair shares among spectra."""
    tensors = []
    for matrix in (pair.after, pair.before, pair.gradient, pair.update):
        tensors += [matrix.stored, matrix.values, matrix.singular_values]
    return tensors


@contextlib.contextmanager
def _untouched(case: str) -> Iterator[Pair]:
    """A pair for a component to work on. The component must not raise, nor change the pair."""
    pair = _pair(case)
    _contents(pair)  # fills the caches, so that a change to any of them shows
    try:
        yield pair
    except ContractError:
        raise
    except Exception as error:
        raise ContractError(f"It raised on a {case} matrix: {describe(error)}") from error
    expect(same_bits(_contents(pair), _contents(_pair(case))), f"It changed its {case} input.")


def check_spectrum(chosen: Component) -> None:
    """A spectrum gives finite values that are not negative, the same twice, or says why not."""
    spectrum = chosen.build()
    answered = False
    for case in CASES:
        with _untouched(case) as pair:
            # It gets only what it has declared, as in a run.
            before = pair.before if spectrum.lag else None
            gradient = pair.gradient if spectrum.needs_gradient else None
            given = Pair(pair.after, before, gradient)
            values = spectrum.compute(given)
            again = spectrum.compute(given)
            columns = spectrum.describe(given)
        if isinstance(values, Unavailable):
            expect(
                values.reason and values.status != "ok", "Unavailable needs a cause and a reason."
            )
            continue
        answered = True
        array = np.asarray(values, dtype=float)
        expect(array.ndim == 1, f"A {case} matrix gave shape {array.shape}, not a list of values.")
        expect(np.isfinite(array).all(), f"A {case} matrix gave NaN or infinity, not Unavailable.")
        expect((array >= 0).all(), f"A {case} matrix gave negative values.")
        expect(np.array_equal(array, np.asarray(again)), f"Two calls on a {case} matrix differ.")
        _check_columns(columns)
    expect(answered, "It gave values for no matrix at all.")


def _global_randomness() -> Any:
    state = rng_state(torch.device("cpu"))
    return state | {"cpu": state["cpu"].tolist()}


def check_null(chosen: Component) -> None:
    """A null's draws depend on their index alone, and change the spectrum that they test."""
    null = chosen.build()
    subjects = getattr(null, "subjects", ())
    are_known = subjects and set(subjects) <= set(_DRAWN)
    expect(are_known, f"`subjects` must list some of {list(_DRAWN)}.")
    for case in CASES:
        random_state = _global_randomness()
        with _untouched(case) as pair:
            draws = [null.draw(pair, index) for index in (0, 0, 1)]
        expect(
            random_state == _global_randomness(),
            "It drew from a global generator, which training uses too. Use pair.rng(name, index).",
        )
        for subject in subjects:
            _check_draws(case, subject, pair, draws)


def _check_draws(case: str, subject: str, pair: Pair, draws: list[Pair]) -> None:
    """`draws` are those of index 0, of index 0 again, and of index 1."""
    real = getattr(pair, _DRAWN[subject])
    first, repeat, second = (getattr(draw, _DRAWN[subject]) for draw in draws)
    expect(first.values.shape == real.values.shape, f"A draw of a {case} matrix has another shape.")
    expect(math.isfinite(first.norm), f"A draw of a {case} matrix is not finite.")
    expect(same_bits(first.values, repeat.values), "Two draws with one index differ.")
    expect(not same_bits(first.values, second.values), "Draws with different indexes are the same.")

    if subject in _TESTED:
        real_sigma = getattr(pair, _TESTED[subject]).singular_values
        drawn_sigma = getattr(draws[0], _TESTED[subject]).singular_values
        kept = torch.allclose(real_sigma, drawn_sigma, rtol=1e-4)
        expect(not kept, f"It keeps the singular values of the {subject}, so tests nothing.")


def check_fitter(chosen: Component) -> None:
    """A fitter recovers the exponent of a power law, and says so where it cannot."""
    fitter = chosen.build()
    for alpha in (1.5, 2.5, 5.0):
        _check_exact_power_law(fitter, alpha)

    # A fitter may have a range, but must then say that it binds, not pass off a worse tail as ok.
    steep = fitter(usable(1 + np.random.default_rng(0).pareto(19, 1000)))
    honest = steep.status != "ok" or abs((steep.alpha or 0) / 20 - 1) < 0.25
    expect(honest, f"Exponent 20 was fitted as {steep.alpha}, and called ok.")

    flat = fitter(1 + 1e-6 * np.arange(100.0))
    expect(
        _numbers_suit_status(flat),
        f"An ok fit has all four numbers, an at-bound one all or none, and others none: {flat}",
    )
    if isinstance(fitter, LawFitter):
        _check_laws(fitter)


def _check_exact_power_law(fitter: Any, alpha: float) -> None:
    """The values are the law's own quantiles, so there is no sampling error to allow for."""
    count = 1000
    shares = (np.arange(count) + 0.5) / count
    values = usable(shares ** (-1 / (alpha - 1)))
    given = values.copy()
    fit = fitter(given)
    scaled = fitter(values * 2.0**-30)

    expect(np.array_equal(given, values), "It changed its input.")
    expect(isinstance(fit, Fit) and fit.status == "ok", f"Exponent {alpha} gave {fit}.")
    expect(abs(fit.alpha / alpha - 1) < 0.02, f"Exponent {alpha} was fitted as {fit.alpha}.")
    tail = int((values >= fit.xmin).sum())
    expect(fit.n_values == count and fit.n_tail == tail, f"{fit} miscounts its values or tail.")
    expect(0 <= fit.ks < 0.05, f"An exact power law has a KS distance of {fit.ks}.")
    agree = scaled.status == "ok" and abs(scaled.alpha / fit.alpha - 1) < 1e-3
    expect(agree, f"The same values in other units gave {scaled}, after {fit}.")


def _numbers_suit_status(fit: Fit) -> bool:
    given = [number is not None for number in (fit.alpha, fit.xmin, fit.ks, fit.n_tail)]
    if fit.status == "ok":
        return all(given)
    if fit.status == "at-bound":
        return all(given) or not any(given)
    return not any(given)


def _check_laws(fitter: LawFitter) -> None:
    """The discrete and the truncated law, and the bootstrap."""
    rng = np.random.default_rng(0)
    counts = usable(rng.zipf(2.5, 3000))
    reals = usable(1 + rng.pareto(1.5, 3000))
    expect(fitter.needs_discrete(counts, math.inf), "It takes small counts for continuous values.")

    values_by_law = {(True, math.inf): counts, (False, 4.0): reals[reals <= 4]}
    for law, values in values_by_law.items():
        fit = fitter.for_law(*law)(values)
        close = fit.alpha is not None and abs(fit.alpha - 2.5) < 0.2
        expect(close, f"With (discrete, xmax) = {law}, exponent 2.5 was fitted as {fit.alpha}.")

    first = fitter.uncertainty(reals, fitter(reals), fitter, 3, np.random.default_rng(1))
    again = fitter.uncertainty(reals, fitter(reals), fitter, 3, np.random.default_rng(1))
    expect(first.keys() <= set(BOOTSTRAP), f"uncertainty() may give only {BOOTSTRAP}.")
    expect(first == again, "Two bootstraps differ. Take all randomness from `rng`.")


def check_metric(chosen: Component) -> None:
    """A metric gives finite numbers under names that are free, and the same ones twice."""
    metric = chosen.build()
    fitter = choose("fitter", installed_default("analysis.fitter")).build()
    names: set[str] = set()
    for case in CASES:
        with _untouched(case) as pair:
            columns = metric.of_matrix(pair)
            values = usable(pair.after.singular_values**2)
            expect(columns == metric.of_matrix(_pair(case)), "Two calls on one matrix differ.")
            fit = fitter(values)
            if fit.status == "ok":
                fitted = metric.of_fit(values, fit, columns)
                _check_columns(fitted, dict.fromkeys(columns, "of_matrix"))
                columns = columns | fitted
        _check_columns(columns)
        expect(all(map(math.isfinite, columns.values())), f"A {case} matrix gave {columns}.")
        names |= set(columns)
    expect(names, "It gave no column at all.")


def _check_columns(columns: dict[str, Any], owners: dict[str, str] | None = None) -> None:
    problem = collision(columns, owners or {})
    expect(problem is None, f"The {problem}.")
    for name, value in columns.items():
        expect(np.size(value) == 1, f'The column "{name}" is not a single number.')
