"""What the page plots of a job's health and metrics, and that its texts are whole."""

import warnings

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

import rgcore
from rg_reports.browser_plots import plot_data
from rg_reports.drawing import draw
from rg_reports.figures import Panel, Series
from rg_reports.health import sections_of
from rg_reports.layer_panels import is_log
from rg_reports.paper_layout import arrange
from rg_reports.training_panels import other_metric_panels


def reading(step, block, kind):
    """A row of health.csv, whose spectral norm is 1, 2 or 3 by the block, times the step."""
    place = {"matrix": f"h.{block}.{kind}.weight", "type": kind, "block": block}
    return {"step": step, **place, "spectral_norm": (block + 1.0) * step}


def readings(steps):
    return [reading(step, block, kind) for step in steps for block in range(3) for kind in "qv"]


def test_health_is_plotted_by_type_and_step_with_its_alerts():
    alert = {"step": 20, "kind": "k", "where": "h.1", "message": "m"}
    alerts, health, layers = sections_of(readings([10, 20, 30]), [alert], has_fits=True)
    assert [row["message"] for row in alerts.rows] == ["m"]
    assert [row["spectral norm"] for row in layers.rows] == [30, 30, 60, 60, 90, 90]

    (plot,) = map(plot_data, health.browser_panels)
    assert plot["alerts"] == [20]
    assert [line["label"] for line in plot["series"]] == ["q", "v"]
    line = plot["series"][0]
    assert (line["low"], line["y"], line["high"]) == ([10, 20, 30], [20, 40, 60], [30, 60, 90])

    entries = layers.health["layers"]
    assert [entry["alerts"] for entry in entries] == [[], [], [20], [20], [], []]
    assert entries[-1]["lines"] == [[30, 60, 90]]


def test_one_reading_without_fits_is_plotted_by_depth():
    _, by_depth, matrices = sections_of(readings([1]), [], has_fits=False)
    assert list(by_depth.browser_panels[0].series[0].y) == [1, 2, 3]
    assert len(matrices.rows) == 6


def test_every_logged_number_is_plotted_and_keeps_its_spike():
    metrics = [{"step": step, "loss": 1, "reward": 1.0, "note": "a"} for step in range(10_000)]
    metrics[4321]["reward"] = 7.0
    (plot,) = map(plot_data, other_metric_panels(metrics))
    (line,) = plot["series"]
    assert plot["title"] == "reward" and len(line["x"]) < 400
    assert line["y"][line["x"].index(4321)] == 7


def test_a_logarithm_gets_no_logarithmic_axis():
    values = np.array([0.01, 3.0])
    assert is_log(rgcore.Column("spectral_norm"), values)
    assert not is_log(rgcore.Column("log_spectral_norm"), values)


@pytest.mark.parametrize("count", [1, 3])
def test_long_titles_are_whole_and_on_the_page(count):
    label = "norm of the update over that of the weights"
    title = f"layers.0.attn.q_proj.weight: {label}"
    figure = arrange([Panel(title, [Series("", [0, 1], [0, 1])], y_label=label)] * count, 5.5)
    FigureCanvasAgg(figure).draw()
    assert figure.axes[0].get_ylabel().split() == label.split()
    for axes in figure.axes:
        assert "".join(axes.get_title().split()) == "".join(title.split())
        assert axes.title.get_window_extent().x1 <= figure.bbox.x1


def test_a_name_in_any_script_is_drawn_without_a_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        picture = draw(Panel("权重", [Series("", [0, 1], [0, 1])]))
    assert "权重" in picture.decode() and caught == []
