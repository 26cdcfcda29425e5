"""A finding appears when its effect was planted, with the right size, and never on noise."""

import csv
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from support import gaussian, rg, train_toy, with_singular_values

import rgcore
from rg_reports.findings.estimates import Estimate, slope
from rg_reports.findings.training import about_loss

ONLY_FIGURES = {"nulls": [], "metrics": []}
SHAPES = {"attn.q": (64, 64), "attn.v": (64, 64), "mlp.up": (256, 64)}


def noise(seed=0, blocks=6, widen=1):
    model = {}
    for block in range(blocks):
        for layer_type, (rows, columns) in SHAPES.items():
            weights = gaussian(rows * widen, columns, seed=100 * seed + len(model))
            model[f"blocks.{block}.{layer_type}.weight"] = weights
    return model


def with_tail(steepness, seed):
    """A 64 x 64 matrix of the norm of noise, with its spectrum tilted."""
    sigma = torch.linalg.svdvals(gaussian(64, 64, seed=seed)) * torch.arange(1, 65) ** -steepness
    return with_singular_values(sigma * 64 / sigma.norm(), 64, seed).float()


def findings(*models, **settings):
    rows = rgcore.inspect(*models, **ONLY_FIGURES | settings).rows("findings")
    return {row["kind"]: row for row in reversed(rows)}  # the first of each kind


def test_noise_has_one_row_that_says_nothing_was_found():
    run = rgcore.inspect(noise())
    assert list(run.table("findings").kind) == ["nothing"]
    assert run.table("unusual").empty and "ratio" in run.table("unusual")


def test_a_finding_beside_a_verdict_of_no_difference_names_its_own_test():
    sigma = torch.linalg.svdvals(gaussian(128, 784, seed=2))
    tilted = sigma * (1 + 0.03 * torch.linspace(1, -1, 128))  # too gently to move the exponent
    run = rgcore.inspect({"w": with_singular_values(tilted, 784, 2).float()})
    (row,) = run.rows("summary")
    (finding,) = run.rows("findings")
    assert (row["verdict"], row["spectrum_verdict"]) == ("same-as-null", "differs-from-null")
    assert "The evidence is this spectrum's shape or scale." in finding["text"]


def test_an_unusual_matrix_is_named_beside_the_median():
    model = noise()
    model["blocks.4.attn.v.weight"] *= 5
    run = rgcore.inspect(model, **ONLY_FIGURES)

    norms = [float(weights.norm()) for name, weights in model.items() if "attn.v" in name]
    unusual = run.table("unusual").set_index("figure")
    assert set(unusual.matrix) == {"blocks.4.attn.v.weight"}
    assert set(unusual.index) == {"norm", "spectral_norm"}
    expected = [norms[4] / np.median(norms), norms[4], np.median(norms), 6]
    assert list(unusual.loc["norm", ["ratio", "value", "median", "peers"]]) == pytest.approx(
        expected
    )

    (row,) = run.rows("findings")
    assert (row["kind"], row["where"]) == ("unusual", "blocks.4.attn.v.weight")
    assert f"is {norms[4]:.3g}, against a median of {np.median(norms):.3g} over 6" in row["text"]


def test_a_block_is_named_once_and_a_zero_matrix_as_such():
    model = noise()
    model["blocks.0.attn.q.weight"] *= 0
    model["blocks.0.attn.v.weight"] *= 4
    text = findings(model)["unusual"]["text"]
    assert text.startswith("Block 0's attention stands out, in attn.q and attn.v.")
    assert "blocks.0.attn.q.weight: its entries are all zeros" in text


def test_an_expert_is_set_against_those_of_its_own_block():
    model = {}
    for block in range(4):
        for expert in range(4):
            weights = 3.0**block * gaussian(48, 96, seed=len(model))
            model[f"layers.{block}.mlp.experts.{expert}.up_proj.weight"] = weights
    model["layers.1.mlp.experts.2.up_proj.weight"] *= 3  # as large as those of the next block
    unusual = rgcore.inspect(model, **ONLY_FIGURES).table("unusual")
    assert set(unusual.matrix) == {"layers.1.mlp.experts.2.up_proj.weight"}
    assert list(unusual.ratio) == pytest.approx([3, 3], rel=0.1)


def test_a_heavier_type_has_no_trend_and_a_planted_trend_has():
    heavy = noise()
    trending = noise()
    for block in range(6):
        heavy[f"blocks.{block}.attn.q.weight"] = with_tail(0.3, seed=2 * block)
        trending[f"blocks.{block}.attn.v.weight"] = with_tail(0.08 * block, seed=2 * block)

    run = rgcore.inspect(heavy, **ONLY_FIGURES)
    (row,) = run.rows("findings")
    excess = run.fits.groupby("type").tail_excess.median()
    assert row["kind"] == "types" and f"excess is {excess['attn.q']:.2f} (" in row["text"]
    depth = findings(trending)["depth"]
    assert depth["where"] == "attn.v" and "heavier in attn.v." in depth["text"]


def test_orthogonal_weights_beside_noise_do_not_make_the_noise_heavy():
    model = noise()
    for block in range(6):
        tall = gaussian(72, 72, seed=block)
        model[f"blocks.{block}.attn.q.weight"] = torch.linalg.qr(tall).Q
    assert list(findings(model)) == ["nothing"]


def test_tails_that_grow_are_told_with_their_steps():
    first, last = ({"w": with_tail(steepness, seed=1)} for steepness in (0, 0.6))
    found = findings(first, last, spectra="weight-esd")
    assert found["steps"]["text"].startswith("Tails became heavier between steps 0 and 1.")


def test_a_broken_matrix_is_the_only_finding():
    model = noise()
    model["blocks.1.attn.q.weight"][0, 0] = math.nan
    model["blocks.4.attn.v.weight"] *= 5
    (row,) = findings(model).values()
    assert (row["kind"], row["where"]) == ("non-finite", "blocks.1.attn.q.weight")


def test_a_loss_that_only_jitters_is_no_finding():
    def told(losses):
        metrics = [{"step": step, "loss": loss} for step, loss in enumerate(losses)]
        run = SimpleNamespace(record=SimpleNamespace(charts=[]))
        return about_loss(SimpleNamespace(metrics=metrics, run=run))

    jitters = 2 + 0.1 * np.random.default_rng(0).standard_normal((100, 40))
    assert sum(told(list(each)) is not None for each in jitters) <= 1
    assert "fell from" in told(list(jitters[0] - np.linspace(0, 1.5, 40))).text


def test_alerts_come_first_in_a_report_and_in_a_comparison():
    runs = [train_toy(f"lr{lr}", {"optimizer.lr": lr, "capture": "none"}) for lr in (1e-2, 2e-2)]
    alert = {"step": 4, "since": 0, "kind": "frozen", "where": "fc2", "message": "At step 4, ow."}
    runs[1].folder.ledger.claim("log/alerts.jsonl")
    runs[1].folder.table("alerts").append(alert)

    assert rg("report", "lr0.02").stdout.startswith("- At step 4, ow.\n")
    rg("compare", "lr0.01", "lr0.02", "--out", "both")
    with open("both/findings.csv") as file:
        first = next(csv.DictReader(file))
    assert first["kind"] == "alert" and "0.02" in first["text"] and "ow." in first["text"]


def test_models_of_noise_and_of_unlike_width_do_not_differ():
    heavy = {name: with_tail(0.3, seed) for seed, name in enumerate(noise())}
    for name, model in (("a", noise(1)), ("wide", noise(2, widen=3)), ("heavy", heavy)):
        rgcore.inspect(model, out=name, **ONLY_FIGURES)
    assert rg("compare", "a", "wide").stdout.startswith("- No difference")
    assert "heavy has heavier tails than a." in rg("compare", "a", "heavy").stdout


def test_the_tests_equal_scipys():
    values = np.random.default_rng(0).standard_normal(12) + 0.2 * np.arange(12)
    line = stats.linregress(range(12), values)
    found = slope(range(12), [Estimate(value, 0.01) for value in values])
    assert (found.value, found.error, found.p) == pytest.approx(
        (line.slope, line.stderr, line.pvalue)
    )
    welch = stats.ttest_ind_from_stats(3, 2, 16, 1, 2, 16, equal_var=False)
    assert Estimate(3, 0.5, 15).minus(Estimate(1, 0.5, 15)).p == pytest.approx(welch.pvalue)


@pytest.mark.parametrize("factor", [0, 10])
def test_peers_are_not_said_to_agree_when_half_of_them_are_odd(factor):
    model = noise(blocks=4)
    assert "no matrix is far from the others" in findings(model)["nothing"]["text"]

    for block in (0, 1):
        model[f"blocks.{block}.attn.v.weight"] *= factor
    text = findings(model)["nothing"]["text"]
    assert "far from" not in text
    assert ("only zeros in blocks.0.attn.v.weight and blocks.1" in text) == (factor == 0)
