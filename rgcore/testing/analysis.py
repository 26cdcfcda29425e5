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


def _pair(case: str) -> Pair:
    rows, columns = SHAPES.get(case, (32, 32))
    before, after = gaussian(rows, columns), gaussian(rows, columns)
    after += 1e-2 * gaussian(rows, columns, seed=1)
    if case == DEFICIENT:
        before, after = (w[:, :4] @ gaussian(4, columns, seed=3) for w in (before, after))
    gradient = Matrix(gaussian(rows, columns, seed=2))
    return Pair(Matrix(after), Matrix(before), gradient, name="w", step=1)


def _contents(pair: Pair) -> list[torch.Tensor]:
    matrices = (pair.after, pair.before, pair.gradient, pair.update)
    return [x for m in matrices for x in (m.stored, m.values, m.singular_values)]


@contextlib.contextmanager
def _untouched(case: str) -> Iterator[Pair]:
    pair = _pair(case)
    _contents(pair)
    try:
        yield pair
    except ContractError:
        raise
    except Exception as error:
        raise ContractError(f"It raised on a {case} matrix: {describe(error)}") from error
    expect(same_bits(_contents(pair), _contents(_pair(case))), f"It changed its {case} input.")


def check_spectrum(chosen: Component) -> None:
    spectrum, answered = chosen.build(), False
    for case in (*SHAPES, DEFICIENT):
        with _untouched(case) as pair:
            # Only what it has declared, as in a run.
            before = pair.before if spectrum.lag else None
            given = Pair(pair.after, before, pair.gradient if spectrum.needs_gradient else None)
            values, again = spectrum.compute(given), spectrum.compute(given)
            columns = spectrum.describe(given)
        if isinstance(values, Unavailable):
            expect(
                values.reason and values.status != "ok", "Unavailable needs a cause and a reason."
            )
            continue
        answered, array = True, np.asarray(values, dtype=float)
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
    null = chosen.build()
    parts = {"weights": "after", "update": "after", "flow": "after", "gradient": "gradient"}
    subjects = getattr(null, "subjects", ())
    expect(subjects and set(subjects) <= set(parts), f"`subjects` must list some of {list(parts)}.")
    for case in (*SHAPES, DEFICIENT):
        random_state = _global_randomness()
        with _untouched(case) as pair:
            first, repeat, second = (null.draw(pair, index) for index in (0, 0, 1))
        expect(
            random_state == _global_randomness(),
            "It drew from a global generator, which training uses too. Use pair.rng(name, index).",
        )
        for subject in subjects:
            real, a, b, c = (getattr(x, parts[subject]) for x in (pair, first, repeat, second))
            expect(
                a.values.shape == real.values.shape, f"A draw of a {case} matrix has another shape."
            )
            expect(math.isfinite(a.norm), f"A draw of a {case} matrix is not finite.")
            expect(same_bits(a.values, b.values), "Two draws with one index differ.")
            expect(not same_bits(a.values, c.values), "Draws with different indexes are the same.")
            if subject != "flow":
                was, drawn = (
                    x.update if subject == "update" else getattr(x, parts[subject])
                    for x in (pair, first)
                )
                kept = torch.allclose(was.singular_values, drawn.singular_values, rtol=1e-4)
                expect(
                    not kept, f"It keeps the singular values of the {subject}, so tests nothing."
                )


def check_fitter(chosen: Component) -> None:
    fitter, count = chosen.build(), 1000
    for alpha in (1.5, 2.5, 5.0):
        values = usable(((np.arange(count) + 0.5) / count) ** (-1 / (alpha - 1)))
        fit, scaled = fitter(copy := values.copy()), fitter(values * 2.0**-30)
        expect(np.array_equal(copy, values), "It changed its input.")
        expect(isinstance(fit, Fit) and fit.status == "ok", f"Exponent {alpha} gave {fit}.")
        expect(abs(fit.alpha / alpha - 1) < 0.02, f"Exponent {alpha} was fitted as {fit.alpha}.")
        tail = int((values >= fit.xmin).sum())
        expect((fit.n_values, fit.n_tail) == (count, tail), f"{fit} miscounts its values or tail.")
        expect(0 <= fit.ks < 0.05, f"An exact power law has a KS distance of {fit.ks}.")
        agree = scaled.status == "ok" and abs(scaled.alpha / fit.alpha - 1) < 1e-3
        expect(agree, f"The same values in other units gave {scaled}, after {fit}.")
    # A fitter may have a range, but must then say that it binds, not pass off a worse tail as ok.
    steep = fitter(usable(1 + np.random.default_rng(0).pareto(19, count)))
    honest = steep.status != "ok" or abs((steep.alpha or 0) / 20 - 1) < 0.25
    expect(honest, f"Exponent 20 was fitted as {steep.alpha}, and called ok.")
    flat = fitter(1 + 1e-6 * np.arange(100.0))
    given = [number is not None for number in (flat.alpha, flat.xmin, flat.ks, flat.n_tail)]
    allowed = {"ok": [all(given)], "at-bound": [all(given), not any(given)]}
    expect(
        any(allowed.get(flat.status, [not any(given)])),
        f"An ok fit has all four numbers, an at-bound one all or none, and others none: {flat}",
    )
    if isinstance(fitter, LawFitter):
        _check_laws(fitter)


def _check_laws(fitter: LawFitter) -> None:
    rng = np.random.default_rng(0)
    counts, reals = usable(rng.zipf(2.5, 3000)), usable(1 + rng.pareto(1.5, 3000))
    expect(fitter.needs_discrete(counts, math.inf), "It takes small counts for continuous values.")
    for law, values in (((True, math.inf), counts), ((False, 4.0), reals[reals <= 4])):
        fit = fitter.for_law(*law)(values)
        close = fit.alpha is not None and abs(fit.alpha - 2.5) < 0.2
        expect(close, f"With (discrete, xmax) = {law}, exponent 2.5 was fitted as {fit.alpha}.")
    first, again = (
        fitter.uncertainty(reals, fitter(reals), fitter, 3, np.random.default_rng(1)) for _ in "12"
    )
    expect(first.keys() <= set(BOOTSTRAP), f"uncertainty() may give only {BOOTSTRAP}.")
    expect(first == again, "Two bootstraps differ. Take all randomness from `rng`.")


def check_metric(chosen: Component) -> None:
    metric, names = chosen.build(), set[str]()
    fitter = choose("fitter", installed_default("analysis.fitter")).build()
    for case in (*SHAPES, DEFICIENT):
        with _untouched(case) as pair:
            columns, values = metric.of_matrix(pair), usable(pair.after.singular_values**2)
            expect(columns == metric.of_matrix(_pair(case)), "Two calls on one matrix differ.")
            if (fit := fitter(values)).status == "ok":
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
