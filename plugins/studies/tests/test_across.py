"""rg compare --across and rg figure SWEEP, on sweeps whose best rates are known."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from made_sweeps import make_sweep
from scipy import stats
from support import refusal, rg, rg_json

import rgcore
from rg_studies.compare.by_seed.comparison import Comparison
from rg_studies.compare.by_seed.panels import Panels
from rg_studies.compare.grouping import group_into_arms
from rg_studies.compare.members import find
from rg_studies.stats.families import Setting
from rg_studies.stats.transfer import RateCurve, Transfer

RATES = (0.001, 0.004, 0.016, 0.064)
KEY = "train.batch_size"


def bowl(optima):
    """By rate, each seed's loss: a parabola in the log of the rate, lowest at its optimum."""
    return {rate: [1 + math.log(rate / best) ** 2 / 20 for best in optima] for rate in RATES}


def sweep_across(losses):
    """Writes sw/ from {family: {a value of the key: {rate: losses}}}."""
    cells = {}
    for family, by_value in losses.items():
        for value, by_rate in by_value.items():
            cells[f"{family},size={value}"] = by_rate
    make_sweep(cells, eval_every=6, arms={family: {} for family in losses})
    for file in Path("sw").glob("*/*/manifest.json"):
        manifest = json.loads(file.read_text())
        size = file.parents[1].name.split(",")[1].removeprefix("size=")
        manifest["spec"]["train"]["batch_size"] = int(size)
        file.write_text(json.dumps(manifest))


def transfer_of(*losses):
    curves = []
    for value, by_rate in enumerate(losses):
        settings = {rate: Setting(str(rate), dict(enumerate(x))) for rate, x in by_rate.items()}
        curves.append(RateCurve(value, settings))
    return Transfer("a", curves)


def test_the_best_rate_and_its_shift_follow_their_formulas():
    small = np.array([0.015, 0.016, 0.018])
    large = np.array([0.0036, 0.0041, 0.0044])
    still = {8: bowl(small), 32: bowl(small[::-1])}
    sweep_across({"moving": {8: bowl(small), 32: bowl(large)}, "still": still})
    result = rg_json("compare", "sw", "--across", "batch_size")
    rows = result["transfer"]
    assert [(row["family"], row["value"], row["lr"], row["reading"]) for row in rows] == [
        ("moving", 8, 0.016, "moves"),
        ("moving", 32, 0.004, "moves"),
        ("still", 8, 0.016, "holds still"),
        ("still", 32, 0.016, "holds still"),
    ]
    assert not any(row["at_edge"] or row["gap"] for row in rows)

    losses = bowl(large)
    samples = {"fitted_lr": np.log(large), "factor": np.log(large / small), "loss": losses[0.004]}
    for name, sample in samples.items():
        wanted = [np.mean(sample), *stats.ttest_1samp(sample, 0).confidence_interval()]
        found = [rows[1][name], rows[1][f"{name}_low"], rows[1][f"{name}_high"]]
        assert found == pytest.approx(wanted if name == "loss" else np.exp(wanted))
    assert rows[1]["carried_cost"] == pytest.approx(np.mean(losses[0.016]) - np.mean(losses[0.004]))
    assert result["findings"][0].startswith(
        "The best learning rate of moving moves with batch_size"
    )

    # Without the flag the table goes, and each plot says over what it takes the least loss.
    rg("compare", "sw")
    assert not Path("sw/comparison/transfer.csv").exists()
    panels = Panels(Comparison(group_into_arms(find([Path("sw")]))))
    assert panels.tuning().title.endswith(f"the least over {KEY}")


def test_gaps_are_marked_and_bad_keys_are_refused():
    sound = bowl([0.015, 0.016, 0.018])
    sweep_across({"a": {8: sound, 16: sound, 32: dict.fromkeys(RATES)}})
    shutil.rmtree("sw/a,size=16,lr=0.001")
    rows = rg_json("compare", "sw", "--across", KEY)["transfer"]
    assert [(row["lr"], row["gap"]) for row in rows] == [
        (0.016, ""),
        (0.016, "there is no result at the rate 0.001"),
        (None, "every rate diverged"),
    ]
    assert rows[0]["reading"] == "not settled"
    assert f"They vary {KEY}." in refusal("compare", "sw", "--across", "train.eval_every")
    assert KEY in refusal("compare", "sw", "--across", "train.batchsize")
    assert "other than the rate" in refusal("compare", "sw", "--across", "optimizer.lr")

    (axes,) = rgcore.figure("sw", across=KEY).axes
    whole, gapped, diverged = (line.get_ydata() for line in axes.lines[:3])
    assert whole == pytest.approx([np.mean(losses) for losses in sound.values()])
    assert np.isnan(gapped).tolist() == [True, False, False, False]
    assert np.isnan(diverged).all() and axes.lines[-1].get_marker() == "x"


def test_a_list_of_equal_widths_counts_as_that_width():
    def set_hidden(size, hidden):
        for file in Path("sw").glob(f"a,size={size},*/*/manifest.json"):
            manifest = json.loads(file.read_text())
            manifest["spec"]["model"]["hidden"] = hidden
            file.write_text(json.dumps(manifest))

    sweep_across({"a": {8: bowl([0.015, 0.016, 0.018]), 32: bowl([0.0036, 0.0041, 0.0044])}})
    set_hidden(8, [16, 16])
    set_hidden(32, [64, 64])
    rows = rg_json("compare", "sw", "--across", "model.hidden")["transfer"]
    assert [(row["value"], row["lr"]) for row in rows] == [(16, 0.016), (64, 0.004)]

    for hidden in ([64, 32], [64, 64, 64]):
        set_hidden(32, hidden)
        assert "repeats one number" in refusal("compare", "sw", "--across", "model.hidden")


def test_a_key_that_changes_together_with_the_key_is_named():
    sweep_across({"a": {8: bowl([0.015, 0.016, 0.018]), 32: bowl([0.0036, 0.0041, 0.0044])}})
    for file in Path("sw").glob("*size=32*/*/manifest.json"):
        manifest = json.loads(file.read_text())
        manifest["spec"]["optimizer"]["weight_decay"] = 0.37
        file.write_text(json.dumps(manifest))
    told = " ".join(rg_json("compare", "sw", "--across", KEY)["findings"])
    assert f"The arms change optimizer.weight_decay together with {KEY}," in told


def test_an_undecided_contest_keeps_its_gap_beside_the_findings_on_rates():
    sweep_across({"a": {8: bowl([0.015, 0.016, 0.018]), 32: bowl([0.0036, 0.0041, 0.0044])}})
    told = " ".join(rg_json("compare", "sw", "--across", KEY)["findings"])
    assert "no detectable difference" in told and "The mean loss of" in told


def test_a_rate_at_the_edge_is_never_said_to_hold_still():
    beyond = bowl([0.5, 0.6, 0.7])
    transfer = transfer_of(beyond, beyond)
    assert transfer.drift == "not settled"
    assert transfer.curves[0].at_edge and transfer.curves[0].optimum.high is None


def test_a_factor_has_no_limit_on_the_side_of_an_edge():
    beyond = bowl([0.5, 0.6, 0.7])
    inside = bowl([0.0036, 0.0041, 0.0044])
    sweep_across({"both": {8: beyond, 32: beyond}, "one": {8: beyond, 32: inside}})
    told = " ".join(rg_json("compare", "sw", "--across", KEY)["findings"])
    assert "it is multiplied by 1." in told
    assert "it is multiplied by 0.063 (at most " in told

    (shift,) = transfer_of(inside, beyond).shifts
    assert shift.factor.low > 1 and shift.factor.high is None


def test_a_single_rate_is_not_called_the_edge_of_a_grid():
    single = {0.004: [1.0, 1.1, 1.2]}
    sweep_across({"a": {8: single, 32: single}})
    printed = rg("compare", "sw", "--across", KEY).output
    assert "the only rate tried" in printed and "grid's edge" not in printed


def test_the_plot_of_best_rates_marks_one_at_the_edge():
    sweep_across({"a": {8: bowl([0.5, 0.6, 0.7]), 32: bowl([0.015, 0.016, 0.018])}})
    (axes,) = rgcore.figure("sw", "best-rate", across=KEY).axes
    (crosses,) = [line for line in axes.lines if line.get_marker() == "x"]
    assert crosses.get_xydata().tolist() == [pytest.approx([8, max(RATES)])]


def test_the_panels_of_rates_share_their_axes():
    sound = bowl([0.015, 0.016, 0.018])
    higher = {rate: [loss + 1 for loss in losses] for rate, losses in sound.items()}
    sweep_across({"a": {8: sound, 32: sound | {0.064: None}}, "b": {8: higher, 32: higher}})
    first, second = rgcore.figure("sw", across=KEY).axes
    assert first.get_ylim() == second.get_ylim()
    assert first.get_ylim()[0] < 1 and first.get_ylim()[1] > max(higher[0.004])
    # A label under one narrow panel would run off the figure's edge.
    assert "a cross marks a divergence" in first.figure.get_supxlabel()


def test_noise_seldom_makes_a_rate_move_or_hold_still():
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(300):
        losses = [{rate: rng.standard_normal(3) for rate in RATES} for _ in range(3)]
        verdicts.append(transfer_of(*losses).drift)
    assert verdicts.count("not settled") >= 285


def test_a_figure_of_a_sweep_has_each_arms_mean_and_band():
    ends = [1.0, 1.1, 1.3]
    make_sweep({"a": {0.1: ends}, "b": {0.2: [2, 2.1, 2.2]}})
    loss, rank = rgcore.figure("sw", ["metric", "steps"], column="effective_rank").axes
    assert [line.get_label() for line in loss.lines] == ["a", "b"]
    assert loss.lines[0].get_ydata()[-1] == pytest.approx(np.mean(ends))
    assert rank.lines[0].get_ydata()[-1] == pytest.approx(10 * np.mean(ends))
    corners = loss.collections[0].get_paths()[0].vertices
    at_end = corners[corners[:, 0] == 12, 1]
    wanted = stats.ttest_1samp(ends, 0).confidence_interval()
    assert (at_end.min(), at_end.max()) == pytest.approx(wanted)

    (chosen,) = rgcore.figure("sw/b").axes
    assert [line.get_label() for line in chosen.lines] == ["b"]

    assert "needs --across" in refusal("figure", "sw", "--kind", "rates", "--out", "a.png")
    assert "val_loss" in refusal("figure", "sw", "--column", "val_los", "--out", "a.png")
    assert "name the runs' folders" in refusal("figure", "sw", "--step", 3, "--out", "a.png")
