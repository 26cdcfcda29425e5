"""What becomes of a fit in a run: rows that are at-bound, steep alphas, and plugins' columns."""

from pathlib import Path

import numpy as np
import pytest
from support import gaussian, plugin, train_toy

import rgcore
from rg_reports.fits import ALPHA
from rg_reports.history import read_histories
from rg_reports.layer_panels import LayerPanels
from rg_reports.spectrum_panels import read_curves, tail_panel
from rg_reports.wording import sentence
from rgcore.analysis.rows import RESERVED, FitRow
from rgcore.analysis.summary import summarise

NOISE = {"w": gaussian(60, 600)}  # a narrow spectrum, so a steep tail


def panels_of(run):
    stored = run.folder.analysis(1)
    by_step = LayerPanels(read_histories(run, [ALPHA])["weight-esd"]).by_step(ALPHA)
    log_log = tail_panel(next(read_curves(run, stored.rows())))
    return summarise(stored.rows()), (by_step, log_log)


def test_a_steep_alpha_is_reported_and_stays_in_view():
    run = rgcore.inspect(NOISE)
    (row,), (by_step, log_log) = panels_of(run)
    assert row["status"] == "ok" and row["alpha_median"] > 12
    (stored,) = run.folder.analysis(1).rows()
    assert len(stored.nulls["random-signs"].alphas) == 8
    assert by_step.log_y and by_step.series[-1].y == [row["alpha_median"]]
    assert by_step.y_limits is None
    assert min(log_log.series[-1].y) >= 0.1 / 60


def test_an_at_bound_row_keeps_its_numbers_and_says_so():
    free = rgcore.inspect(NOISE).fits.alpha[0]
    run = rgcore.inspect(NOISE, fitter={"alpha_max": 5}, bootstrap=5)
    fit, ((row,), (by_step, log_log)) = run.fits.iloc[0], panels_of(run)
    assert fit.status == row["status"] == "at-bound" and f"{free:.5g}" in fit.reason
    assert fit.alpha == row["alpha_median"] == row["alpha_mean"] <= 5
    assert fit.erg_gap == fit.detx_num - fit.n_tail and fit.alpha_high <= 5 and fit.null_alpha <= 5
    assert (row["bound_hits"], row["n_ok"]) == (1, 0)
    assert f"alpha is {fit.alpha:.2f}" in sentence(row) and fit.reason in sentence(row)
    assert "at-bound" in by_step.series[-1].label and "at-bound" in log_log.series[-1].label


def metric(**methods):
    return type("Columns", (rgcore.Metric,), methods)()


@pytest.mark.parametrize(
    ("method", "name", "owner"),
    [
        ("of_matrix", "alpha", "rg itself"),
        ("of_fit", "trimmed_ks", "rg itself"),
        ("of_fit", "dtype", "rg itself"),
        ("of_matrix", "erg_gap", 'metric "weightwatcher"'),
        ("of_fit", "stable_rank", 'metric "weightwatcher"'),
    ],
)
def test_a_metric_that_takes_a_column_is_refused_before_training(method, name, owner):
    extra = plugin(metric={"mine": metric(**{method: lambda *_: {name: 1.0}})})
    with pytest.raises(rgcore.InputError) as refused:
        train_toy("run", {"analysis.metrics": ["weightwatcher", "mine"]}, extra)
    assert all(part in str(refused.value) for part in ('metric "mine"', f'"{name}"', owner))
    assert not Path("run").exists()


def test_a_spectrum_that_takes_a_column_is_refused():
    class Describes(rgcore.Spectrum):
        def compute(self, pair):
            return pair.after.singular_values

        def describe(self, pair):
            return {"reason": 1.0}

    with pytest.raises(rgcore.InputError, match=r'spectrum "mine".*"reason" is taken'):
        train_toy("run", {"analysis.spectra": ["mine"]}, plugin(spectrum={"mine": Describes()}))


def test_a_column_taken_only_later_makes_its_row_an_error():
    late = metric(of_matrix=lambda _, pair: {"alpha": -1.0} if pair.step == 8 else {})
    run = train_toy("run", {"analysis.metrics": ["late"]}, plugin(metric={"late": late}))
    fits = run.fits.set_index("step")
    assert fits.status.to_dict() == {0: "ok", 4: "ok", 8: "error", 12: "ok"}
    assert np.isnan(fits.alpha[8]) and '"alpha" is taken' in fits.reason[8]


def test_a_stored_column_does_not_hide_the_fit():
    record = FitRow(0, "w", "s", rgcore.Fit("ok", 9, 3.0, 1.0, 0.1, 5)).to_record()
    assert FitRow.from_record(record | {"measured": {"alpha": -1.0}}).flat()["alpha"] == 3.0


def test_every_column_of_rgs_own_is_reserved():
    later = {"w": NOISE["w"] + 0.1 * gaussian(60, 600, seed=1)}
    options = {"spectra": "update-esd", "bootstrap": 3, "drop_largest": 1}
    columns = set(rgcore.inspect(NOISE, later, metrics=[], **options).fits.columns)
    of_the_spectrum = {"norm", "spectral_norm", "stable_rank"}  # which its plugin gives
    assert columns - of_the_spectrum == RESERVED - {"measured", "nulls", "lr_refused"}


def test_a_fit_without_an_xmin_still_gets_its_metrics():
    def slope(values):
        return rgcore.Fit("ok", len(values), alpha=2.5)

    doubled = metric(of_fit=lambda _, values, fit, columns: {"doubled": 2 * fit.alpha})
    extra = plugin(fitter={"slope": slope}, metric={"doubled": doubled})
    changes = {"analysis.fitter": "slope", "analysis.metrics": ["doubled"]}
    assert set(train_toy("run", changes, extra).fits.doubled) == {5}
