"""What a run's page and the terminal say, held against the run's own tables."""

import base64
import hashlib
import re
import shutil

import numpy as np
import pytest
import torch
from pages import BLOCKS, claims, known_model, page_of, viewer_of
from scipy import stats
from support import ROOT, gaussian, rg

import rgcore
from rg_reports import viewer
from rg_reports.figures import Panel
from rg_reports.findings.estimates import rank_correlation
from rg_reports.fits import ALPHA, FigureKey, medians, read_fits
from rg_reports.history import History, Layer
from rg_reports.layer_panels import LayerPanels
from rg_reports.layer_types import type_names, type_table
from rg_reports.page import Finding, Section, render

QUICK = {"spectra": "weight-esd", "null_draws": 1, "metrics": []}


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Five checkpoints, whose tails grow heavier."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rg_reports.page.draw", lambda panel: b"<svg/>")
        models = [known_model(steeper) for steeper in (2, 1.7, 1.5, 1.2, 1)]
        return rgcore.inspect(*models, out=tmp_path_factory.mktemp("series") / "run", **QUICK)


def test_the_page_opens_with_the_findings_of_the_table(series):
    shown = claims(page_of(series.path))
    assert [text for text, *_ in shown] == list(series.table("findings").text)
    assert all(picture for _, picture, *_ in shown)


@pytest.mark.parametrize("many", [3000, 0])
def test_every_matrix_has_its_first_middle_and_last_spectrum(series, monkeypatch, many):
    monkeypatch.setattr(viewer, "MANY_SNAPSHOTS", many)
    rg("report", shutil.copytree(series.path, "run"))
    table, data = viewer_of(page_of("run"))
    assert len(table["rows"]) == len(data["entries"]) == 3 * BLOCKS
    fits = series.fits.set_index(["matrix", "step"])
    rows = [row for _, rows in series.fits_by_step() for row in rows]
    spectra = {(each.row.matrix, each.row.step): each for each in series.spectra(rows)}
    for (name, *_), entry in zip(table["rows"], data["entries"], strict=True):
        assert [each["step"] for each in entry["snapshots"]] == [0, 2, 4] and name in entry["text"]
        assert entry["trends"]["alpha"] == pytest.approx(list(fits.alpha[name]), rel=1e-3)
        for each in entry["snapshots"]:
            held = spectra[name, each["step"]]
            low, high = each["range"]
            (draw,) = held.draws["random-signs"]
            for key, values in (("values", held.values), ("null", draw)):
                count, bins, (_, top, *drops) = each[key]
                logs = low + (top - np.cumsum([0, *drops])) / data["levels"] * (high - low)
                wanted = np.log10(values[-np.array(data["ranks"][str(count)])])
                np.testing.assert_allclose(logs, wanted, atol=1e-3 * (high - low))
                counts, _ = np.histogram(np.log10(values), len(bins), (low, high))
                assert sum(bins) == count and np.abs(counts - bins).max() <= 1
            assert each["fit"][0].startswith(f"alpha {held.row.fit.alpha:.2f}, short tail")


def test_the_reader_of_fits_agrees_with_the_table(series):
    fits = read_fits(series, [ALPHA])
    means = fits.means()
    table = series.fits
    assert fits.steps == [0, 1, 2, 3, 4] and (fits.first[0].step, fits.last[0].step) == (0, 4)
    for layer_type, rows in [(None, table), *table.groupby("type")]:
        key = FigureKey("weight-esd", layer_type, "alpha")
        assert means[key] == pytest.approx(rows.groupby("step").alpha.mean().to_dict())
        assert fits.by_matrix(key, 3) == rows.query("step == 3").set_index("matrix").alpha.to_dict()


def test_a_flow_has_its_theory_and_a_broken_matrix_its_last_good_steps():
    models = [{"w": gaussian(24, 24) + 1e-3 * gaussian(24, 24, seed=step)} for step in (1, 2, 3, 4)]
    models[-1]["w"][0, 0] = torch.nan
    rgcore.inspect(*models, out="run", **QUICK | {"spectra": "log-flow"})
    (entry,) = viewer_of(page := page_of("run"))[1]["entries"]
    assert [each["step"] for each in entry["snapshots"]] == [1, 2]
    assert entry["snapshots"][0]["theories"][0][0] == "half-Cauchy"
    assert '<p class="note">log-flow of w is non-finite' in page


def test_the_terminal_fits_a_screen_and_has_the_rest_behind_a_flag(series):
    folder = shutil.copytree(series.path, "run")
    short = rg("report", folder).stdout
    assert short.startswith(f"- {series.table('findings').text[0]}\n")
    assert len(short.splitlines()) <= 16
    last = series.fits.query("step == 4")
    for layer_type, own in last.groupby("type"):
        excess = f"{own.tail_excess.median():.2f}".replace("-0.00", "0.00")
        assert re.search(
            rf"{layer_type} +{BLOCKS} +{excess} .* {own.stable_rank.median():.4g}", short
        )

    everything = rg("report", folder, "--all").stdout
    assert all(f"\n{name} " in everything for name in last.matrix)


def test_types_are_ranked_by_tail_excess(series):
    final = series.summary.groupby("type")
    table = type_table(series.rows("summary"))
    ranked = final.tail_excess_median.median().sort_values(ascending=False)
    assert [row["type"] for row in table] == list(ranked.index)
    for row in table:
        own = final.get_group(row["type"])
        assert row["verdict"] == (own.verdict == "differs-from-null").sum()
    assert type_table(series.rows("summary")[:1]) == []


def test_an_encoder_and_a_decoder_keep_their_types_apart():
    rows = {
        f"model.{stack}.layers.{block}.fc1.weight": {"type": "fc1", "block": block}
        for stack in ("encoder", "decoder")
        for block in (0, 1)
    }
    names = list(type_names(rows | {"head": {}}).values())
    assert names == ["encoder fc1", "encoder fc1", "decoder fc1", "decoder fc1", "head"]
    assert set(type_names(dict(list(rows.items())[:2])).values()) == {"fc1"}
    assert set(type_names({f"w{n}": {} for n in range(13)}).values()) == {"(no type)"}


@pytest.mark.parametrize("name", ["v1", "sct-0.2.0"])
def test_an_old_run_reports_without_explaining_a_q(name):
    rg("report", shutil.copytree(ROOT / "tests/stored" / name, "run"))
    page = page_of("run")
    assert claims(page) and "its q" not in page and "q =" not in page
    assert any(entry["snapshots"] for entry in viewer_of(page)[1]["entries"])


def test_a_page_runs_only_its_own_script_and_folds_a_seventh_finding():
    name = "</script><script>alert(1)</script><!--"
    panels = [Panel("same", []), Panel("same", []), Panel("same", [], "block")]
    found = [Finding(name, panels[0], name), *"abcdef"]
    page = render(name, name, found, [Section(name, name, [{name: name}], panels=panels)], [name])
    assert name not in page.html and list(page.plots) == ["plots/same.svg", "plots/same-2.svg"]
    (script,) = re.findall(r'<script type="module">(.*?)</script>', page.html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert f"script-src 'sha256-{digest}';" in page.html and "default-src 'none'" in page.html
    assert len(claims(page.html.partition("<details>")[0])) == 6


def layers_of(types, blocks, experts=1):
    layers = [
        Layer(f"{block}.{kind}.{expert}", str(kind), block)
        for kind in range(types)
        for block in range(blocks)
        for expert in range(experts)
    ]
    values = np.random.default_rng(0).uniform(2, 9, (len(layers), 3))
    history = History("s", layers, np.arange(3), {"alpha": values, "at_bound": 0 * values}, {})
    return LayerPanels(history), values.reshape(types, blocks, experts, 3)


def test_experts_of_a_block_are_drawn_as_their_median():
    panels, values = layers_of(types=2, blocks=4, experts=5)
    centres = np.median(values, axis=2)
    for line in panels.by_depth(ALPHA, values[..., 2].ravel()).series:
        np.testing.assert_allclose(line.y, centres[int(line.label), :, 2])
    for line in panels.by_step(ALPHA).series:
        np.testing.assert_allclose(line.y, np.median(values[int(line.label)], axis=(0, 1)))
    by_step = panels.map(ALPHA)
    np.testing.assert_allclose(by_step.cells.values, centres.reshape(8, 3))
    assert by_step.rows == [*"00001111"]


def test_more_types_than_colours_become_a_map_of_depth():
    panels, values = layers_of(types=11, blocks=3)
    panel = panels.by_depth(ALPHA, values[..., 0].ravel())
    np.testing.assert_allclose(panel.cells.values, values[list(map(int, panel.rows)), :, 0, 0])


def test_medians_and_trends_equal_the_libraries():
    rng = np.random.default_rng(0)
    values = rng.integers(0, 9, (12, 20)).astype(float)
    values[1:][rng.random((11, 20)) < 0.3] = np.nan
    np.testing.assert_array_equal(medians(values), np.nanmedian(values, axis=0))
    assert np.isnan(medians(np.full(3, np.nan)))
    for column in rng.random((5, 12)):
        rho = stats.spearmanr(np.arange(len(column)), column).statistic
        assert rank_correlation(column) == pytest.approx(rho)
