"""What the host adds around any fitter. The fitters' own tests are in their plugin."""

import math

import numpy as np
import oracle_fits
import pandas as pd
import plain_spectra as plain
import pytest
import torch
from support import plugin, refusal, train_toy

import rgcore
from rgcore.plugin.registry import Registry

PUBLISHED = {"use": "clauset", "alpha_min": 1.01, "alpha_max": 10}


def pareto(alpha, count, seed=0):
    return 1 + np.random.default_rng(seed).pareto(alpha - 1, count)


@pytest.mark.slow
def test_the_same_xmin_as_powerlaw_on_real_spectra(spec):
    changes = {"model.hidden": [96, 96], "analysis.nulls": [], "analysis.fitter": PUBLISHED}
    run = rgcore.run(spec, "run", changes)
    rows = run.fits.query("alpha.notna() and step > 12")
    assert len(rows) >= 10
    for row in rows.itertuples():
        theirs = plain.fit(run.spectrum(row.matrix, row.spectrum, row.step))
        assert (row.xmin, row.alpha, row.ks) == pytest.approx(
            (theirs["xmin"], theirs["alpha"], theirs["ks"])
        )


def test_dropping_the_largest_reports_both_fits():
    values = np.append(pareto(3, 300), [1e6, 1e7])
    fit = rgcore.fit(values, drop_largest=2)
    assert fit["trimmed_alpha"] == rgcore.fit(values[:-2])["alpha"] != fit["alpha"]
    assert fit["n_trimmed"] == 2
    nothing_left = rgcore.fit(values, drop_largest=400)
    assert (nothing_left["n_trimmed"], nothing_left["trimmed_status"]) == (302, "few-values")


def test_auto_drops_the_fewest_values_that_lower_alpha_by_one():
    counts = set()
    for seed in range(40):
        values = np.sort(np.random.default_rng(seed).lognormal(0, (0.3, 0.6, 2)[seed % 3], 60))
        fit, count = rgcore.fit(values, drop_largest="auto"), oracle_fits.outliers(values)
        assert fit["n_trimmed"] == count
        assert fit["trimmed_alpha"] == pytest.approx(oracle_fits.fit(values[: 60 - count])["alpha"])
        counts.add(count)
    assert {0, 2} < counts
    assert rgcore.fit([1, 2, 3], drop_largest="auto")["trimmed_status"] == "few-values"


@pytest.fixture
def install(monkeypatch):
    """Makes a fitter known as "mine"."""

    def add(fitter):
        registry = Registry.discover()
        registry.add("extra", lambda: plugin(fitter={"mine": fitter}))
        monkeypatch.setattr(Registry, "discover", lambda: registry)

    return add


def top_half(values):
    tail = values[len(values) // 2 :]
    alpha = 1 + 1 / np.log(tail / tail[0]).mean()
    return rgcore.Fit("ok", len(values), float(alpha), float(tail[0]), 0.1, len(tail))


@pytest.mark.parametrize(
    ("alphas", "count"),
    [
        ({1: 1.5}, 0),
        ({9: 1.5}, 9),
        ({10: 1.5}, 0),
        ({3: 1.8, 5: 1.5}, 0),
        ({3: 2.1, 5: 1.5}, 5),
    ],
)
def test_auto_tries_two_to_nine_values_and_stops_at_alpha_two(install, alphas, count):
    install(lambda x: rgcore.Fit("ok", len(x), alphas.get(50 - len(x), 2.75), x[0], 0.1, len(x)))
    assert rgcore.fit(pareto(3, 50), fitter="mine", drop_largest="auto")["n_trimmed"] == count


def test_a_plain_fitter_gets_the_whole_bootstrap_of_its_own_fits(install):
    install(top_half)
    values, rng = np.sort(pareto(3, 200)), np.random.default_rng(5)
    fit = rgcore.fit(values, fitter="mine", bootstrap=9, seed=5)
    alphas = [top_half(np.sort(rng.choice(values, 200))).alpha for _ in range(9)]
    assert (fit["alpha_low"], fit["alpha_high"]) == pytest.approx(
        np.percentile(alphas, [2.5, 97.5])
    )
    assert fit["gof_p"] == 1 and fit["lr_exponential"] > 0
    fits = train_toy("run", {"analysis.fitter": "mine", "analysis.bootstrap": 3}).fits
    assert set(fits.bootstrap_fits) == {3} and fits.lr_lognormal.notna().all()


class Echo(rgcore.LawFitter):
    """Gives the law that it was asked for as its reason."""

    def __init__(self, law=(False, math.inf), column="gof_p"):
        self.law, self.column = law, column

    def __call__(self, values):
        return rgcore.Fit("ok", len(values), 2.0, values[0], 0.1, len(values), str(self.law))

    def for_law(self, discrete, xmax):
        return Echo((discrete, xmax))

    def needs_discrete(self, values, xmax):
        return True

    def uncertainty(self, values, fit, refit, resamples, rng):
        return {self.column: 1 / resamples}


def test_any_fitter_can_offer_the_laws_and_the_bootstrap(install):
    install(Echo())
    fit = rgcore.fit(np.arange(1, 30), fitter="mine", xmax=20, bootstrap=4)
    assert (fit["reason"], fit["law"], fit["n_values"]) == ("(True, 20.0)", "discrete", 20)
    assert fit["gof_p"] == 0.25 and "alpha_low" not in fit


def test_a_bootstrap_cannot_overwrite_the_fit(install):
    install(Echo(column="alpha"))
    with pytest.raises(rgcore.RgError, match='"alpha", no column of the bootstrap'):
        rgcore.fit(pareto(3, 50), fitter="mine", bootstrap=4)


COUNTS = np.random.default_rng(0).integers(1, 120, 60)
HOLED = [*COUNTS[:30].tolist(), None, *COUNTS[30:].tolist()]
CONTAINERS = {
    "masked": lambda: np.ma.masked_equal([*COUNTS, 9999], 9999),
    "masked column": lambda: np.ma.masked_invalid([*COUNTS, np.nan])[:, None],
    "list with None": lambda: HOLED,
    "Int64": lambda: pd.Series(HOLED, dtype="Int64"),
    "Float64 array": lambda: pd.array(HOLED, dtype="Float64"),
    "frame": lambda: pd.DataFrame({"x": HOLED}, dtype="Float64"),
    "objects": lambda: pd.Series([*COUNTS, pd.NA], dtype=object),
    "bfloat16": lambda: torch.tensor(COUNTS, dtype=torch.bfloat16, requires_grad=True),
    "uint8": lambda: torch.tensor(COUNTS, dtype=torch.uint8),
    "sparse": lambda: torch.tensor(COUNTS).to_sparse(),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_gives_the_fit_of_its_present_values(container):
    assert rgcore.fit(CONTAINERS[container]()) == rgcore.fit(COUNTS)


@pytest.mark.parametrize(
    "values",
    [torch.ones(9, dtype=torch.cfloat), torch.ones(9) > 0, [[1, 2], [3]], [1, "2", None], {1, 2}],
    ids=["complex", "bool", "ragged", "text", "set"],
)
def test_what_is_not_a_list_of_real_numbers_is_refused(values):
    with pytest.raises(rgcore.InputError, match="A fit takes"):
        rgcore.fit(values)


def test_a_matrix_is_sent_to_inspect():
    np.save("matrix.npy", np.eye(8))
    assert "inspect" in refusal("fit", "matrix.npy")


def test_numpy_numbers_as_arguments():
    plain_numbers = {"seed": 3, "bootstrap": 4, "drop_largest": 1, "xmax": 9}
    numpy_numbers = {key: np.int64(value) for key, value in plain_numbers.items()}
    values = pareto(2.5, 100)
    assert rgcore.fit(values, **numpy_numbers) == rgcore.fit(values, **plain_numbers)
