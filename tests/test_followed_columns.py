"""A column that is followed reaches the summary, the comparison and the plots of both."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import plugin, rg, sets, train_toy

import rgcore


class Undeclared(rgcore.Metric):
    def of_matrix(self, pair):
        return {"mass": pair.after.norm}

    def of_fit(self, values, fit, columns):
        return {"reach": values[-1] / fit.xmin}


class Declared(Undeclared):
    columns = (rgcore.Column("mass", "total mass", level=3),)


@pytest.fixture
def drawn(monkeypatch):
    """The panels that have been drawn, by title."""
    panels = {}

    def draw(panel):
        panels[panel.title] = panel
        return b"<svg/>"

    monkeypatch.setattr("rg_reports.page.draw", draw)
    return panels


def check_followed(titles, runs, drawn):
    """With nothing but the run folders: a plugin that a run was given is gone by now."""
    drawn.clear()
    Path(runs[-1].path, "summary.csv").unlink()
    rg("report", runs[-1].path)
    printed = rg("compare", "runs", "--all", "--out", "comparison").stdout
    (compared,) = pd.read_csv("comparison/spectra.csv").to_dict("records")
    for name, title in titles.items():
        for run in runs:
            (row,) = pd.read_csv(run.path / "summary.csv").to_dict("records")
            window = run.fits[run.fits.step >= row["first_step"]]
            assert row[f"{name}_median"] == pytest.approx(window[name].median())
            assert row[f"{name}_last"] == pytest.approx(run.fits[name].iloc[-1])
        mean = np.mean([run.fits[name].iloc[-1] for run in runs])
        assert compared[f"{name}_low"] < compared[name] == pytest.approx(mean)
        assert title in printed
        assert list(drawn[f"weight-esd: {title}"].series[0].y) == list(runs[-1].fits[name])
        assert drawn[f"fc2.weight weight-esd: {title}"].series[0].x == pytest.approx([mean])
    return compared


@pytest.mark.parametrize(
    ("metric", "titles"),
    [(Undeclared(), {"mass": "mass", "reach": "reach"}), (Declared(), {"mass": "total mass"})],
)
def test_a_third_partys_metric(metric, titles, drawn):
    extra, changes = plugin(metric={"mine": metric}), {"analysis.metrics": ["mine"]}
    runs = [train_toy(f"runs/{seed}", changes | {"seed": seed}, extra) for seed in (1, 2)]
    compared = check_followed(titles, runs, drawn)
    assert "reach" in runs[0].fits and ("reach" in compared) == ("reach" in titles)
    assert drawn[f"weight-esd: {titles['mass']}"].level == (3 if metric.columns else None)


def test_the_trimmed_alpha_unless_the_runs_were_trimmed_differently(drawn):
    runs = [train_toy(f"runs/{s}", {"seed": s, "analysis.drop_largest": "auto"}) for s in (1, 2)]
    check_followed({"trimmed_alpha": "trimmed alpha"}, runs, drawn)
    rg("analyze", "runs/1", *sets("analysis.drop_largest=1"))
    assert "no trimmed alpha" in rg("compare", "runs", "--out", "comparison").stderr
    compared = pd.read_csv("comparison/spectra.csv")
    assert "trimmed_alpha" not in compared and compared.alpha_n[0] == 2
