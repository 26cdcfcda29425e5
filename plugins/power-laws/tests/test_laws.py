"""Fits with an xmax or of whole numbers, and likelihood ratios, against their plain formulas."""

from importlib import import_module
from pathlib import Path

import numpy as np
import powerlaw
import pytest
from scipy import integrate, optimize, special, stats

import rgcore

# The plugin's package has one name when it is bundled with rg, and another on its own.
PACKAGE = type(rgcore.choose("fitter", "clauset").config).__module__
Law = import_module(f"{PACKAGE}.laws").Law
likelihood_ratios = import_module(f"{PACKAGE}.likelihood_ratios").likelihood_ratios
REFERENCE = Path(powerlaw.__file__).parent / "reference_data"


def below(x, alpha, xmin, xmax, discrete):
    """The sum of k^-alpha over xmin <= k < x, or the integral."""
    if not discrete:
        return (x ** (1 - alpha) - xmin ** (1 - alpha)) / (1 - alpha)
    if xmax is None:
        return special.zeta(alpha, xmin) - np.where(np.isinf(x), 0, special.zeta(alpha, x))
    return np.append(0, np.cumsum(np.arange(xmin, xmax + 1) ** -alpha))[np.intp(x - xmin)]


def by_definition(values, xmax, discrete):
    values, fits = np.sort(values).astype(float), []
    end = np.inf if xmax is None else xmax + discrete
    for xmin in np.unique(values)[:-2]:
        tail = values[values >= xmin]

        def loss(alpha, tail=tail, xmin=xmin):
            return alpha * np.log(tail).mean() + np.log(below(end, alpha, xmin, xmax, discrete))

        bounds = (-100 if xmax else 1.001, 100)
        alpha = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-10}).x
        points = np.arange(xmin, tail[-1] + 2) if discrete else tail
        seen = np.searchsorted(tail, points) if discrete else np.arange(len(tail))
        law = below(points, alpha, xmin, xmax, discrete) / below(end, alpha, xmin, xmax, discrete)
        fits.append((np.abs(law - seen / len(tail)).max(), xmin, alpha))
    return min(fits)


SAMPLES = {
    "counts": (lambda rng: rng.zipf(2.0, 600), None, True),
    "counts with a body": (lambda rng: rng.poisson(4, 400) + rng.zipf(2.2, 400), None, True),
    "counts below 60": (lambda rng: rng.zipf(1.5, 600), 60, True),
    "rising counts": (lambda rng: np.ceil(50 * rng.random(300) ** 0.5), 50, True),
    "below 8": (lambda rng: 1 + rng.pareto(1, 200), 8, False),
    "rising, with ties": (lambda rng: (0.5 + 4 * rng.random(200) ** 0.7).round(2), 4.5, False),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", SAMPLES)
def test_equals_the_definition(kind, seed):
    draw, xmax, discrete = SAMPLES[kind]
    values = draw(np.random.default_rng(seed))
    fit = rgcore.fit(values, xmax=xmax)
    expected = by_definition(values[values <= (xmax or np.inf)], xmax, discrete)
    assert (fit["ks"], fit["xmin"], fit["alpha"]) == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert fit["law"] == ("discrete" if discrete else "continuous")


@pytest.mark.parametrize("alpha", [-3000, -40, -0.5, 0, 1, 1.01, 2.5, 300, 1e5])
@pytest.mark.parametrize(
    ("first", "last"), [(1, 5), (1, 24), (3, 27), (2, 900), (10**6, 1_004_000)]
)
def test_sums_neither_overflow_nor_lose_digits(alpha, first, last):
    plain = special.logsumexp(-alpha * np.log(np.arange(first, last + 1) / first))
    assert Law(True, last).log_total(alpha, first) == pytest.approx(plain, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize(
    ("law", "alpha"),
    [(Law(True), 2.5), (Law(True, 6), -2), (Law(True, 9), 1), (Law(xmax=7), 2), (Law(xmax=7), -1)],
)
def test_samples_follow_their_law(law, alpha):
    values, points = law.sample(alpha, 2.0, 40_000, np.random.default_rng(0)), np.arange(2.0, 7)
    assert values.min() >= 2 and values.max() <= law.xmax
    seen = (values[:, None] < points).mean(0)
    np.testing.assert_allclose(seen, law.share_below(points, alpha, 2.0), atol=0.008)


@pytest.mark.parametrize(("name", "xmin", "alpha"), [("words", 7, 1.95), ("terrorism", 12, 2.37)])
def test_clausets_discrete_rows(name, xmin, alpha, rg_fit):
    fit = rg_fit(REFERENCE / f"{name}.txt")
    assert (fit["law"], fit["xmin"]) == ("discrete", xmin)
    assert fit["alpha"] == pytest.approx(alpha, abs=0.005)


def test_counts_give_their_exponent():
    fits = [rgcore.fit(np.random.default_rng(seed).zipf(2.5, 2000)) for seed in range(10)]
    assert [fit["alpha"] for fit in fits] == pytest.approx([2.5] * 10, abs=0.2)


def test_either_law_can_be_forced(rg_fit, refusal):
    np.save("counts.npy", np.random.default_rng(0).zipf(2.5, 60))
    assert rg_fit("counts.npy", "--continuous")["law"] == "continuous"
    assert "--continuous" in refusal("counts.npy", "--fitter", "powerlaw")
    large = rg_fit(REFERENCE / "blackouts.txt", "--discrete")
    assert (large["law"], large["alpha"]) == ("discrete", pytest.approx(2.2726, abs=1e-4))
    assert "whole numbers, not 0.1" in refusal(REFERENCE / "fires.txt", "--discrete")


def test_a_spectrum_of_whole_numbers_is_continuous():
    sigma = np.random.default_rng(0).zipf(2.0, 100).astype(float)
    (alpha,) = rgcore.inspect({"w": np.diag(sigma)}, nulls=[]).fits.alpha
    assert alpha == pytest.approx(rgcore.fit(sigma**2, discrete=False)["alpha"])
    assert alpha != pytest.approx(rgcore.fit(sigma**2)["alpha"], abs=0.01)


def test_xmax_leaves_out_and_counts_what_is_above(rg_fit, refusal):
    np.save("x.npy", values := 1 + np.random.default_rng(0).pareto(1, 20_000))
    fit = rg_fit("x.npy", "--xmax", 10)
    assert fit["alpha"] == pytest.approx(2, abs=0.05)
    assert (fit["n_above_xmax"], fit["n_values"]) == ((values > 10).sum(), (values <= 10).sum())
    assert "cannot take an xmax" in refusal("x.npy", "--xmax", 10, "--fitter", "powerlaw")
    for wrong in ("0", "nan"):
        assert "xmax must be" in refusal("x.npy", "--xmax", wrong)


@pytest.mark.parametrize("options", [{"xmax": 6}, {"discrete": True}])
def test_the_bootstrap_keeps_to_the_law(options):
    rng = np.random.default_rng(1)
    values = rng.zipf(2.0, 800) if "discrete" in options else 1 + rng.pareto(1, 800)
    fit = rgcore.fit(values, bootstrap=20, **options)
    assert 1.4 < fit["alpha_low"] < 2.05 and 1.95 < fit["alpha_high"] < 2.6
    assert 0.1 < fit["gof_p"] < 1
    assert "lr_refused" in fit and "lr_lognormal" not in fit


def plain_ratios(x):
    """Each density on x >= 1 as it is written, maximised by a general optimiser."""

    def lognormal(mu, log_sigma):
        normal = stats.norm(mu, np.exp(log_sigma))
        return normal.logpdf(np.log(x)) - np.log(x) - normal.logsf(0)

    def cutoff(a, log_b):
        b = np.exp(log_b)
        total = integrate.quad(lambda t: np.exp((1 - a) * t - b * np.expm1(t)), 0, 30)[0]
        return -a * np.log(x) - b * (x - 1) - np.log(total)

    def best(density, *start):
        found = optimize.minimize(lambda p: -density(*p).sum(), start, method="Nelder-Mead")
        return density(*found.x)

    rate = 1 / np.log(x).mean()
    power_law = np.log(rate) - (1 + rate) * np.log(x)
    return {
        "lognormal": power_law - best(lognormal, 0.5, 0.1),
        "exponential": power_law - stats.expon(1, x.mean() - 1).logpdf(x),
        "truncated_power_law": power_law - best(cutoff, 1.5, -2),
    }


TAILS = {
    "lognormal": lambda rng: np.exp(np.abs(rng.normal(0.3, 1.2, 300))),
    "exponential": lambda rng: 1 + rng.exponential(0.2, 300),
    "humped": lambda rng: 1 + rng.gamma(4, 1, 200),
    "cut off": lambda rng: np.sort(1 + rng.pareto(0.6, 400))[:-20],
    "outlier": lambda rng: np.append(1 + rng.exponential(0.2, 3000), 400),
}


@pytest.mark.parametrize("kind", TAILS)
def test_likelihood_ratios_equal_their_formulas(kind):
    tail = np.sort(np.append(1, TAILS[kind](np.random.default_rng(0))))
    found = likelihood_ratios(1e-9 * tail, 1e-9)
    for name, ratios in plain_ratios(tail).items():
        if kind == "outlier" and name != "exponential":  # the best is the power law, as a limit
            assert (found[f"lr_{name}"], found[f"lr_{name}_p"]) == (0, 1) and ratios.sum() > -1e-3
            continue
        p = 2 * stats.norm.sf(abs(ratios.sum()) / ratios.std() / len(tail) ** 0.5)
        p = stats.chi2(1).sf(-2 * ratios.sum()) if name == "truncated_power_law" else p
        assert found[f"lr_{name}"] == pytest.approx(ratios.sum(), abs=1e-3)
        assert found[f"lr_{name}_p"] == pytest.approx(p, rel=0.02)


def test_a_lognormal_does_not_beat_a_heavier_tail():
    heavier = 0
    for seed in range(8):
        values = np.linalg.svd(np.random.default_rng(seed).standard_t(3, (100, 200)))[1] ** 2
        fit = rgcore.fit(values, bootstrap=1)
        logs = np.log(values[: fit["n_tail"]] / fit["xmin"])
        heavier += logs.std() > logs.mean()
        assert (fit["lr_lognormal"] == 0) == (logs.std() > logs.mean())
    assert 0 < heavier < 8
