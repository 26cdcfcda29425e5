from pathlib import Path

import numpy as np
import powerlaw
import pytest

import rgcore
import rgcore.testing

REFERENCE = Path(powerlaw.__file__).parent / "reference_data"
CLAUSET = {
    "blackouts": (230_000, 2.2726, 59),
    "cities": (52_457, 2.3700, 580),
    "fires": (6_324, 2.1636, 521),
    "flares": (323, 1.7884, 1_711),
    "quakes": (794.33, 1.6398, 11_697),
    "surnames": (111_919, 2.4932, 239),
}


def pareto(alpha, count, seed=0):
    return 1 + np.random.default_rng(seed).pareto(alpha - 1, count)


def by_definition(values, low=1, high=np.inf):
    values, fits = np.sort(values), []
    for xmin in np.unique(values)[:-2]:
        tail = values[values >= xmin]
        alpha = 1 + len(tail) / np.log(tail / xmin).sum()
        ks = np.abs(1 - (tail / xmin) ** (1 - alpha) - np.arange(len(tail)) / len(tail)).max()
        if low <= alpha <= high:
            fits.append((ks, xmin, alpha))
    return min(fits, default=None)


@pytest.mark.parametrize("seed", range(30))
def test_pruning_is_exact(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(8, 900)
    values = [rng.lognormal(size=count), pareto(2.5, count, seed), rng.zipf(1.7, count)][seed % 3]
    ks, xmin, alpha = by_definition(values.astype(float))
    fit = rgcore.fit(values, discrete=False)
    assert (fit["xmin"], fit["alpha"], fit["ks"]) == pytest.approx((xmin, alpha, ks), rel=1e-9)


@pytest.mark.parametrize("name", CLAUSET)
def test_clauset_table(name, rg_fit):
    fit, (xmin, alpha, tail) = rg_fit(REFERENCE / f"{name}.txt"), CLAUSET[name]
    assert fit["xmin"] == pytest.approx(xmin, rel=1e-5)
    assert fit["alpha"] == pytest.approx(alpha, abs=6e-5)
    assert (fit["n_tail"], fit["law"]) == (tail, "continuous")


@pytest.mark.parametrize(
    ("name", "plausible"),
    [("blackouts", True), ("cities", True), ("flares", True), ("quakes", False)],
)
def test_goodness_of_fit_reaches_the_published_conclusion(name, plausible, rg_fit):
    fit = rg_fit(REFERENCE / f"{name}.txt", "--bootstrap", 50)
    assert (fit["gof_p"] > 0.1) == plausible


@pytest.mark.parametrize("fitter", ["clauset", pytest.param("powerlaw", marks=pytest.mark.slow)])
def test_no_hidden_cap_and_no_preferred_unit(fitter):
    fit, tiny = (rgcore.fit(scale * pareto(5, 1000), fitter=fitter) for scale in (1, 1e-9))
    assert fit["alpha"] == pytest.approx(5, abs=0.35)
    assert (tiny["alpha"], tiny["n_tail"]) == (pytest.approx(fit["alpha"]), fit["n_tail"])


@pytest.mark.parametrize(("fitter", "count"), [("clauset", 5000), ("powerlaw", 150)])
def test_a_steep_law_is_not_swapped_for_a_worse_tail(fitter, count):
    values = pareto(15, count)
    fit, (_, xmin, alpha) = rgcore.fit(values, fitter=fitter), by_definition(values)
    assert (fit["status"], fit["xmin"]) == ("ok", xmin) and alpha > 11
    assert fit["alpha"] == pytest.approx(alpha, rel=1e-4)


@pytest.mark.parametrize("fitter", ["clauset", "powerlaw"])
@pytest.mark.parametrize("bound", ["alpha_min", "alpha_max"])
def test_a_range_that_binds_says_so(fitter, bound):
    values = np.random.default_rng(0).lognormal(size=120)
    free = by_definition(values)[2]
    step = 0.3 if bound == "alpha_min" else -0.3
    loose = rgcore.fit(values, fitter={"use": fitter, bound: free - step})
    assert (loose["status"], loose["alpha"]) == ("ok", pytest.approx(free, rel=1e-4))
    fit = rgcore.fit(values, fitter={"use": fitter, bound: free + step})
    inside = by_definition(values, **{"low" if step > 0 else "high": free + step})
    assert (fit["ks"], fit["xmin"], fit["alpha"]) == pytest.approx(inside, rel=1e-3)
    assert fit["status"] == "at-bound"
    assert f"alpha {loose['alpha']:.5g}" in fit["reason"] and bound in fit["reason"]
    empty = rgcore.fit(1 + 1e-3 * np.arange(50), fitter={"use": fitter, "alpha_max": 10})
    assert (empty["status"], empty["alpha"], empty["n_tail"]) == ("at-bound", None, None)


def test_values_a_rounding_apart_give_a_finite_alpha():
    crowd = 1e300 * (1 + np.arange(4) * np.finfo(float).eps)
    fit = rgcore.fit(np.append(pareto(3, 100), crowd))
    assert fit["status"] == "ok" and np.isfinite([fit["alpha"], fit["ks"]]).all()


def test_a_hundred_thousand_values():
    assert rgcore.fit(pareto(2.5, 100_000))["alpha"] == pytest.approx(2.5, abs=0.02)


@pytest.mark.parametrize("fitter", ["clauset", "powerlaw"])
@pytest.mark.parametrize(
    ("values", "status"),
    [
        ([1, 2, 3], "few-values"),
        ([2.0] * 50, "degenerate"),
        ([*range(1, 50), np.inf], "non-finite"),
        ([1.5, 2.5] * 25, "degenerate"),
    ],
)
def test_a_failed_fit_has_a_status_and_no_number(values, status, fitter):
    fit = rgcore.fit(values, fitter=fitter)
    assert (fit["status"], fit["alpha"], fit["xmin"]) == (status, None, None)


def test_uncertainty():
    fit = rgcore.fit(pareto(2.5, 2000), bootstrap=200)
    assert 2.35 < fit["alpha_low"] < 2.5 < fit["alpha_high"] < 2.8
    assert fit["xmin_low"] <= fit["xmin"] <= fit["xmin_high"]
    assert fit["lr_exponential"] > 0 and fit["lr_exponential_p"] < 0.01
    values = 1 + np.random.default_rng(0).exponential(size=5000)
    light = rgcore.fit(values, bootstrap=50, fitter={"use": "clauset", "alpha_max": 3})
    assert light["gof_p"] < 0.1 and light["lr_exponential"] < 0
    assert (light["status"], light["bootstrap_fits"]) == ("at-bound", 50)


@pytest.mark.parametrize("name", ["clauset", pytest.param("powerlaw", marks=pytest.mark.slow)])
def test_keeps_the_contract(name):
    rgcore.testing.check("fitter", name)


def test_the_command_drops_a_count_or_the_outliers(rg_fit, refusal):
    np.save("values.npy", values := pareto(3, 200))
    for word, meant in (("3", 3), ("auto", "auto"), ("Auto", "auto")):
        assert rg_fit("values.npy", "--drop-largest", word) == rgcore.fit(
            values, drop_largest=meant
        )
    for wrong in ("many", "1.5", "-1"):
        assert "drop_largest must be" in refusal("values.npy", "--drop-largest", wrong)
