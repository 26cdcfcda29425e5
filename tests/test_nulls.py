import calibration
import numpy as np
import pytest
import torch
from support import gaussian, train_toy

import rgcore
from rgcore import Pair
from rgcore.analysis.rows import FitRow, NullTest
from rgcore.analysis.verdicts import judge
from rgcore.plugin.registry import Registry


def draw(name, pair, index=0):
    return rgcore.choose("null", name).build().draw(pair, index)


@pytest.mark.parametrize("shape", [(20, 30), (400, 250)])
def test_each_null_keeps_what_it_should(shape):
    pair = Pair.of(gaussian(*shape), gaussian(*shape) + 0.1 * gaussian(*shape, seed=1))
    rotated = draw("rotated-update", pair).update
    torch.testing.assert_close(
        rotated.singular_values, pair.update.singular_values, rtol=1e-4, atol=0
    )
    assert abs((rotated.values * pair.update.values).sum()) < 0.2 * pair.update.norm**2
    assert draw("gaussian-update", pair).update.norm == pytest.approx(pair.update.norm)
    shuffled = draw("shuffled-weights", pair).after
    assert shuffled.values.flatten().sort().values.equal(pair.after.values.flatten().sort().values)
    exact = torch.linalg.svdvals(shuffled.values)
    torch.testing.assert_close(shuffled.singular_values, exact, rtol=1e-4, atol=0)


def test_draws_of_a_large_shuffle_are_unrelated():
    """Rows of very different sizes must mix anew in each draw."""
    weights = gaussian(300, 400) * torch.logspace(0, 2, 300)[:, None]
    draws = [draw("shuffled-weights", Pair.of(weights, weights), i).after.values for i in range(4)]
    energies = np.corrcoef([each.square().sum(1) for each in draws])
    assert np.abs(energies - np.eye(4)).max() < 0.25


@pytest.mark.parametrize(("alpha", "column"), [(3.5, "verdict"), (2.0, "spectrum_verdict")])
def test_planted_flows(alpha, column):
    moving = calibration.planted((128, 128), 0.0, np.random.default_rng(0), alpha)
    row = calibration.verdicts(moving, 1, ("core-flow",), 0, Registry.discover())["core-flow"]
    assert row["alpha_median"] == pytest.approx(alpha, abs=0.1)
    assert row[column] == "differs-from-null"


def test_quick_calibration():
    rates = calibration.rates(8)
    alarms, asked = np.sum([x for what, x in rates.items() if what.startswith("false")], axis=0)
    assert asked >= 50 and alarms / asked <= 0.05
    assert rates["found: planted alpha 3.5"] == rates["found: planted alpha 2.0"] == (8, 8)


def test_a_null_that_changes_nothing_is_not_applied():
    changes = {"analysis.spectra": ["update-esd", "log-flow"], "analysis.nulls": ["rotated-update"]}
    summary = train_toy("run", changes).summary.set_index("spectrum")
    assert summary.null.isna().to_dict() == {"update-esd": True, "log-flow": False}
    assert summary.verdict["update-esd"] == "inconclusive"


def test_float16_serves_weights_but_not_flows():
    changes = {"capture.dtype": "float16", "analysis.spectra": ["weight-esd", "log-flow"]}
    fits = train_toy("run", changes | {"optimizer.lr": 1e-4}).fits
    assert set(fits.query("spectrum == 'log-flow'").status) == {"below-precision"}
    assert set(fits.query("spectrum == 'weight-esd'").status) == {"ok"}


@pytest.mark.parametrize(
    ("draws", "verdict"),
    [
        ([2.4, 2.5, 2.6], "same-as-null"),
        ([4, 7, 9.5], "inconclusive"),
        ([7, 7.1, 7.2], "differs-from-null"),
    ],
)
def test_a_powerless_test_does_not_say_same(draws, verdict):
    row = FitRow(0, "w", "s", rgcore.Fit("ok", alpha=2.5), nulls={"n": NullTest(draws)})
    assert judge([row], "n")["verdict"] == verdict
