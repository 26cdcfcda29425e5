"""What a spectrum is set beside, other than its null: the half-Cauchy law, and random labels."""

import tomllib

import numpy as np
import pandas as pd
import plain_spectra as plain
import pytest
from scipy import stats
from support import ROOT, gaussian, refusal, rg, rg_json, sets

import rgcore
from rg_reports.spectrum_panels import read_curves, tail_panel

SHORT = {"train.max_steps": 3, "capture": "none", "analysis.spectra": ["weight-esd"]}


def curves(run):
    """The theory's line in each plot of a spectrum, by the plot's title."""
    rows = [row for _, rows in run.fits_by_step() for row in rows]
    panels = [tail_panel(each) for each in read_curves(run, rows)]
    return {x.title: line for x in panels for line in x.series if line.label == "half-Cauchy"}


@pytest.mark.parametrize("name", ["log-flow", "core-flow"])
def test_a_square_flow_is_set_beside_the_half_cauchy_law(name):
    before = {"square": gaussian(128, 128), "wide": gaussian(20, 30)}
    after = {key: w + 1e-3 * gaussian(*w.shape, seed=1) for key, w in before.items()}
    run = rgcore.inspect(before, after, out="run", spectra=name, null_draws=1)
    old, new = before["square"].double(), after["square"].double()
    law = stats.halfcauchy(scale=float(2 * (new - old).norm() / old.norm()))
    distance = stats.kstest(plain.log_deviation(plain.relative_flow(old, new)), law.cdf).statistic
    assert distance < 0.08
    for _ in ("as measured", "after a refit"):
        found = run.fits.set_index("matrix").cauchy_distance
        assert found["square"] == pytest.approx(distance, rel=1e-6) and np.isnan(found["wide"])
        ((title, line),) = curves(run).items()
        assert title.startswith("square") and len(line.x) > 50
        np.testing.assert_allclose(law.sf(line.x), line.y - 0.5 / 128, rtol=1e-6)
        rg("analyze", "run", *sets("analysis.fitter.alpha_max=5"))


@pytest.mark.slow
def test_real_and_random_labels_are_compared_but_never_pooled(spec):
    for labels, seeds in (("real", (1, 2)), ("random", (2, 3))):
        for seed in seeds:
            changes = SHORT | {"seed": seed, "data.labels": labels}
            rgcore.run(spec, f"runs/{labels}/seed-{seed}", changes)
    rg("compare", "runs", "--out", "comparison")
    runs, differences, contrasts = (
        pd.read_csv(f"comparison/{name}.csv") for name in ("runs", "differences", "contrasts")
    )
    assert runs.groupby("arm").seed.agg(list).to_dict() == {"real": [1, 2], "random": [2, 3]}
    assert runs.used.all() and set(differences.key) == {"data.labels"}
    assert set(contrasts.n) == {1} and contrasts["mean"].abs().max() > 0


def test_a_control_does_not_excuse_other_data(spec):
    rgcore.run(spec, "runs/a", SHORT)
    rgcore.run(spec, "runs/b", SHORT | {"data.labels": "random", "data.validation": 50})
    assert "different data" in refusal("compare", "runs")


@pytest.mark.parametrize(("was", "now"), [("random", "real"), ("random", ""), ("", "random")])
def test_a_resume_cannot_swap_the_labels(spec, was, now):
    rgcore.run(spec, "run", SHORT | ({"data.labels": was} if was else {}))
    for steps in (3, 5):
        changes = sets(f"data.labels={now}", f"train.max_steps={steps}")
        assert "data.labels" in refusal(
            "run", "run/spec.toml", "--out", "run", "--resume", *changes
        )


@pytest.mark.slow
def test_the_shipped_sweep_has_both_arms(digits):
    file = ROOT / "specs/mnist_labels.toml"
    assert len(tomllib.loads(file.read_text())["sweep"]["seeds"]) == 3
    small = sets(
        f"data.path={digits}", "data.validation=", "model.hidden=[12,12]", "sweep.seeds=[1]"
    )
    rows = rg_json("sweep", file, "--out", "sweep", *small, *sets("train.max_steps=2"))
    assert [row["status"] for row in rows] == ["complete"] * 2
    found = rg_json("compare", "sweep")
    assert {row["key"] for row in found["differences"]} == {"data.labels"}
