"""`rg compare` on recordings and inspections."""

import pytest
import torch
from support import gaussian, refusal, rg, rg_json, train_toy

import rgcore
from rg_inspect.matching import Layer, match


def inspect(out, *weights, **analysis):
    return rgcore.inspect(*weights, out=out, nulls=[], **analysis)


def blocks(kind, count, seed=0):
    return {f"h.{at}.{kind}.weight": gaussian(20, 30, seed=seed + at) for at in range(count)}


def test_a_layer_with_two_possible_counterparts_has_none():
    def layers(*names):
        return dict.fromkeys(names, Layer("4x4", "up", 0))

    assert match(layers("a.0.up", "b.0.up"), layers("0.up")) == {}
    assert match(layers("0.up"), layers("a.0.up", "b.0.up")) == {}
    assert match(layers("0.up", "b.0.up"), layers("0.up")) == {"0.up": ("0.up", "name")}


def test_the_same_model_a_deeper_one_and_one_with_nothing_in_common():
    inspect("runs/a", blocks("up", 2))
    inspect("runs/b", blocks("up", 3), fitter={"use": "clauset", "alpha_max": 50})
    result = rg_json("compare", "runs")
    assert "b has the same weight-esd as a in all 2 matched layers" in result["findings"][0]
    assert "(1): h.2.up.weight" in result["findings"][-1]
    assert "fitted in different ways" in result["findings"][-1]
    inspect("other", blocks("down", 2, seed=9))
    result = rg_json("compare", "runs/a", "other")
    assert "No layer could be matched" in result["findings"][0] and len(result["unmatched"]) == 4
    three = rg_json("compare", "runs/a", "runs/b", "other")
    assert {row["model"] for row in three["layers"]} == {"b"} and len(three["findings"]) <= 5
    assert "Name another" in refusal("compare", "other")
    assert "--target needs runs" in refusal("compare", "runs", "--target", 1)


def test_an_encoder_and_a_decoder_keep_their_types_apart():
    base = {f"{stack}.{n}": x for stack in ("enc", "dec") for n, x in blocks("up", 2).items()}
    inspect("a", base)
    inspect(
        "b", {n: x if n.startswith("enc") else gaussian(20, 30, seed=9) for n, x in base.items()}
    )
    rows = [row for row in rg_json("compare", "a", "b")["types"] if row["figure"] == "alpha"]
    moved = {row["type"]: (row["layers"], row["higher"] + row["lower"]) for row in rows}
    assert moved == {"enc up": (2, 0), "dec up": (2, 2)}


def test_layers_are_matched_by_their_stored_type_whatever_it_is_called():
    stacks = {f"{stack}.{n}": x for stack in ("enc", "dec") for n, x in blocks("up", 2).items()}
    inspect("a", stacks | {f"dec.{n}": x for n, x in blocks("down", 2).items()})
    inspect("b", {n.replace("h.", "layers."): x for n, x in blocks("down", 2).items()})
    layers = rg_json("compare", "a", "b")["layers"]
    assert [row["matched_by"] for row in layers] == ["block and type"] * 2


def test_a_series_alone_gives_its_last_step_against_its_first():
    base = blocks("up", 2)
    inspect("series", base, {name: 2 * weight for name, weight in base.items()})
    result = rg_json("compare", "series")
    assert [row["distance"] for row in result["layers"]] == pytest.approx([3, 3])
    assert "only one side has it: update-esd" in result["findings"][-1]


def test_recordings_have_curves_by_step(monkeypatch):
    for name, decay in (("slow", 0.99), ("fast", 0.5)):
        layer = torch.nn.Linear(30, 20)
        layer.weight.data = gaussian(20, 30)
        with rgcore.Recorder(layer, name, every=1, spectra=["weight-esd"], nulls=[]) as recorder:
            for step in (1, 2):
                layer.weight.data *= decay
                recorder.step(loss=decay**step)
    drawn = {}
    monkeypatch.setattr("rg_reports.page.draw", lambda p: drawn.update({p.title: p}) or b"")
    (row,) = rg_json("compare", "slow", "fast")["layers"]
    assert row["distance"] == pytest.approx(1 - (0.5 / 0.99) ** 4)
    lines = drawn["metrics by step: loss"].series
    assert {line.label: line.y[-1] for line in lines} == {"slow": 0.99**2, "fast": 0.25}
    assert len(drawn["weight-esd by step: alpha"].series) == 2


def test_one_training_run_is_a_model_among_models_and_several_are_arms():
    changes = {"capture": "none", "analysis.nulls": []}
    runs = [train_toy(f"runs/{seed}", changes | {"seed": seed}) for seed in (1, 2)]
    inspect("runs/best", runs[0].weights())
    (row,) = rg_json("compare", "runs/1", "runs/best", "--out", "out")["layers"]
    assert row["matrix"] == "fc2.weight" and row["distance"] < 1e-6
    listed = rg_json("compare", "runs", "--out", "out")["runs"]
    assert [run["status"] for run in listed] == ["complete", "complete", "not trained by rg"]
    assert "status is not trained by rg" in rg("compare", "runs/1", "runs/2", "runs/best").stdout


def test_a_model_that_is_not_finite_is_the_first_finding():
    base = blocks("up", 2)
    broken = base | {"h.1.up.weight": torch.full((20, 30), torch.nan)}
    inspect("series", base, broken)
    result = rg_json("compare", "series")
    assert "are not finite" in result["findings"][0] and "h.1.up.weight" in result["findings"][0]
    assert [row["status"] for row in result["models"]] == ["complete", "non-finite"]


def test_a_plot_by_depth_has_every_layer_type(monkeypatch):
    kinds = [f"kind_{letter}" for letter in "abcdefghijklmn"]
    base = {name: x for kind in kinds for name, x in blocks(kind, 2).items()}
    inspect("a", base)
    inspect("b", {name: 2 * x if "1.kind_n" in name else x for name, x in base.items()})
    drawn = {}
    monkeypatch.setattr("rg_reports.page.draw", lambda p: drawn.update({p.title: p}) or b"")
    rg("compare", "a", "b")
    panel = drawn["b: distance"]
    assert panel.rows == kinds
    assert panel.cells.values[-1] == pytest.approx([0, 3]) and not panel.cells.values[:-1].any()
