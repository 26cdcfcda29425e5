"""Comparison and qualification, on one real sweep whose metrics are then rewritten."""

import json
import math
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from scipy import stats
from statsmodels.stats.multitest import multipletests
from support import refusal, rg, rg_json, sets, write_digits, write_spec

from rg_studies.qualify.judging import Trace, judge
from rgcore.base.journal import Journal

SEEDS = (1, 2, 3)
SWEEP = """
[sweep]
seeds = [1, 2, 3]
stage = "screen"
next.rank = { train.steps = 30, sweep.seeds = [1, 2] }
next.replicate = { sweep.seeds = [3, 7, 8] }
[sweep.arms.muon]
grid.optimizer.lr = [0.01, 0.02]
[sweep.arms.sgd]
optimizer = "sgd"
"""
ARMS = ("muon,lr=0.01", "muon,lr=0.02", "sgd")
QUICK = sets("capture=none", "analysis.spectra=[weight-esd]")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compare")]


@pytest.fixture(scope="module")
def swept(tmp_path_factory, digits):
    folder = tmp_path_factory.mktemp("swept")
    spec = write_spec(folder / "spec.toml", digits)
    spec.write_text(spec.read_text() + SWEEP)
    rg("sweep", spec, "--out", folder / "sw", *QUICK)
    return folder / "sw"


@pytest.fixture(autouse=True)
def _copy(swept):
    shutil.copytree(swept, "sw")


def rewrite(change, pattern="*/*"):
    """`change(row)` returns new values for a row of metrics."""
    for file in Path("sw").glob(f"{pattern}/log/metrics.jsonl"):
        rows = [row | change(row) for row in Journal(file)]
        file.unlink()
        Journal(file).append(*rows)


def set_manifest(run, **changes):
    file = Path("sw", run, "manifest.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def one(rows, **keys):
    (row,) = (row for row in rows if keys.items() <= row.items())
    return row


def test_intervals_and_contrasts_equal_scipy():
    rng, rows = np.random.default_rng(0), {}
    rewrite(
        lambda _: {
            "val_loss": rng.uniform(1, 2),
            "test_loss": rng.uniform(1, 2),
            "test_perplexity": 1,
        }
    )
    for arm in ARMS:
        logs = [list(Journal(Path(f"sw/{arm}/seed-{seed}/log/metrics.jsonl"))) for seed in SEEDS]
        rows[arm] = [min(log, key=lambda row: row["val_loss"])["test_loss"] for log in logs]
    result, which = rg_json("compare", "sw"), {"checkpoint": "best", "metric": "test_loss"}
    for arm, values in rows.items():
        found = one(result["arms"], arm=arm, **which)
        low, high = stats.t.interval(0.95, 2, np.mean(values), stats.sem(values))
        assert (found["low"], found["high"]) == pytest.approx((low, high))
        found = one(result["arms"], arm=arm, checkpoint="best", metric="test_perplexity")
        assert (found["low"], found["high"]) == pytest.approx((math.exp(low), math.exp(high)))
    contrasts = [row for row in result["contrasts"] if which.items() <= row.items()]
    assert len(contrasts) == 3
    tests = [stats.ttest_rel(rows[row["arm"]], rows[row["versus"]]) for row in contrasts]
    corrected = multipletests([test.pvalue for test in tests], method="holm")[1]
    for row, test, p_holm in zip(contrasts, tests, corrected, strict=True):
        assert (row["low"], row["high"]) == pytest.approx(test.confidence_interval())
        assert (row["p"], row["p_holm"]) == pytest.approx((test.pvalue, p_holm))
        assert (row["reading"] == "no detectable difference") == (p_holm >= 0.05)
    assert len(pd.read_csv("sw/comparison/contrasts.csv")) == len(result["contrasts"])


def test_spectra_are_averaged_over_runs():
    fits = [pd.read_csv(f"sw/sgd/seed-{seed}/fits.csv") for seed in SEEDS]
    last = [table.query("matrix == 'fc2.weight'").alpha.iloc[-1] for table in fits]
    row = one(rg_json("compare", "sw")["spectra"], arm="sgd", matrix="fc2.weight")
    assert (row["alpha"], row["alpha_n"]) == (pytest.approx(np.mean(last)), 3)


def test_test_metrics_change_no_selection():
    def selections():
        result, judged = rg_json("compare", "sw"), rg_json("qualify", "sw")
        return result["findings"], [run["run_best_step"] for run in result["runs"]], judged

    before, rng = selections(), np.random.default_rng(0)
    rewrite(lambda row: {key: rng.uniform() for key in row if key.startswith("test_")})
    assert selections() == before


def test_lost_runs_are_listed_and_each_pair_uses_the_seeds_that_it_shares():
    whole = rg_json("compare", "sw")
    for seed in (2, 3):
        set_manifest(f"sgd/seed-{seed}", status="diverged")
    result, which = rg_json("compare", "sw"), {"checkpoint": "best", "metric": "val_loss"}
    muons = [
        row
        for row in whole["contrasts"] + whole["arms"]
        if "sgd" not in (row["arm"], row.get("versus"))
    ]
    for row in muons + result["contrasts"]:  # there are fewer tests to correct for
        row |= {"p_holm": None, "reading": None} if "versus" in row else {}
    assert muons and all(row in result["contrasts"] + result["arms"] for row in muons)
    lone = one(result["contrasts"], arm=ARMS[0], versus="sgd", **which)
    losses = [one(result["runs"], arm=arm, seed=1)["best_val_loss"] for arm in (ARMS[0], "sgd")]
    assert (lone["n"], lone["low"], lone["mean"]) == (1, None, losses[0] - losses[1])
    assert any("two seeds with sgd" in text and "no winner" in text for text in result["findings"])
    shutil.rmtree("sw/muon,lr=0.01/seed-3")
    assert one(rg_json("compare", "sw")["arms"], arm=ARMS[0], **which)["n"] == 2
    page = Path("sw/comparison/report.html").read_text()
    assert "2 runs whose status is diverged: sgd seed 2" in page
    assert "1 run whose status is missing: muon,lr=0.01 seed 3" in page
    assert "Finish the sweep" in refusal("qualify", "sw")


def test_one_seed_names_no_winner():
    result = rg_json("compare", "sw/sgd/seed-1", "sw/muon,lr=0.01/seed-1", "--out", "out")
    assert "no winner" in result["findings"][0]
    assert all(row["low"] is None for row in result["arms"] + result["contrasts"])


def test_a_seed_with_another_fitter_is_set_apart_and_named():
    rg("analyze", "sw/sgd/seed-1", "--set", "analysis.fitter.alpha_max=1.5")
    result = rg_json("compare", "sw")
    last = [
        pd.read_csv(f"sw/sgd/seed-{seed}/fits.csv").query("matrix == 'fc2.weight'").alpha.iloc[-1]
        for seed in (2, 3)
    ]
    row = one(result["spectra"], arm="sgd", matrix="fc2.weight")
    assert (row["alpha"], row["alpha_n"]) == (pytest.approx(np.mean(last)), 2)
    assert "analysed in another way: sgd seed 1." in " ".join(result["findings"])
    assert "alpha_max" in one(result["runs"], arm="sgd", seed=1)["note"]
    assert one(result["arms"], arm="sgd", checkpoint="best", metric="val_loss")["n"] == 3


def test_arms_of_different_lengths_are_not_ranked():
    for seed in SEEDS:
        set_manifest(f"sgd/seed-{seed}", steps=10)
        Journal(Path(f"sw/sgd/seed-{seed}/log/metrics.jsonl")).forget_after(10)
    assert "sgd for 10 steps" in refusal("qualify", "sw")
    assert "different lengths" in rg_json("compare", "sw")["findings"][0]
    for seed in SEEDS:  # twice the batch, for as many epochs
        set_manifest(f"sgd/seed-{seed}", steps_per_epoch=3.5)
    assert "different lengths" not in rg_json("compare", "sw")["findings"][0]


def test_the_spec_as_it_is_now_decides():
    record = json.loads(Path("sw/sweep.json").read_text())
    table = record["base"] | {"sweep": record["settings"]}
    del table["sweep"]["arms"]["sgd"]
    Path("fewer.toml").write_text(tomli_w.dumps(table))
    shutil.rmtree("sw/sgd/seed-2")
    again = ("sweep", "fewer.toml", "--out", "sw", *QUICK)
    assert "No longer in the sweep" in rg(*again).stderr
    assert {row["arm"] for row in rg_json("qualify", "sw")["candidates"]} == set(ARMS[:2])
    other_base = sets("train.clip_norm=2", "sweep.seeds=[9]")
    assert "train.clip_norm: was 1.0" in refusal(*again, *other_base)
    assert "train_sha256" in refusal(*again, *sets(f"data.path={write_digits(Path('x'), 1)}"))

    record["base"]["train"]["clip_norm"] = 2  # as 0.2.0 could leave it
    del record["arms"]["sgd"]
    Path("sw/sweep.json").write_text(json.dumps(record))
    assert "train.clip_norm: was 1.0" in refusal("qualify", "sw")


def test_an_arm_keeps_the_name_that_its_folder_has():
    record = json.loads(Path("sw/sweep.json").read_text())
    record["arms"]["earlier name"] = record["arms"].pop(ARMS[0])
    Path("sw/sweep.json").write_text(json.dumps(record))
    Path("sw", ARMS[0]).rename("sw/earlier%20name")
    Path("same.toml").write_text(tomli_w.dumps(record["base"] | {"sweep": record["settings"]}))
    rows = rg_json("sweep", "same.toml", "--out", "sw", *QUICK)
    assert {row["arm"] for row in rows} == {"earlier name", *ARMS[1:]}
    assert not Path("sw", ARMS[0]).exists()


def test_a_comparison_replaces_only_a_comparison():
    Path("mine").mkdir()
    for name in ("comparison.json", "runs.csv"):
        Path("mine", name).write_text("{}")
    assert "other than a comparison" in refusal("compare", "sw", "--out", "mine")
    assert {file.read_text() for file in Path("mine").iterdir()} == {"{}"}
    rg("compare", "sw", "--out", "out")
    Path("out/.written.json").unlink()  # as 0.2.0 left it, and without the later tables
    old = json.loads(Path("out/comparison.json").read_text())
    for table in ("tuned", "winners", "curves"):
        Path(f"out/{table}.csv").unlink()
        old.pop(table, None)
    Path("out/comparison.json").write_text(json.dumps(old))
    rg("compare", "sw/sgd", "--out", "out")
    assert set(pd.read_csv("out/runs.csv").arm) == {"sgd"}


def test_other_data_is_not_paired():
    data = json.loads(Path("sw/sgd/seed-1/manifest.json").read_text())["data"]
    set_manifest(
        "sgd/seed-1", data={"identity": "x", "details": data["details"] | {"validation": 7}}
    )
    assert "validation: was 40, is now 7" in refusal("compare", "sw")


@pytest.mark.figures
def test_loose_runs_are_grouped_by_recipe():
    shutil.copytree("sw/muon,lr=0.01", "loose")
    result = rg_json("compare", "sw/sgd", *Path("loose").glob("seed-?"), "--out", "out")
    assert {row["arm"] for row in result["arms"]} == {"sgd", "muon"} and len(result["seeds"]) == 3
    assert one(result["differences"], key="optimizer.lr", arm="muon")["value"] == "0.01"
    assert Path("out/plots/best-val_loss.svg").exists()
    shutil.copytree("sw/sgd/seed-1", "twin")
    assert "one run" in refusal("compare", "sw/sgd", "twin")
    assert "other than a comparison" in refusal("compare", "sw", "--out", "twin")


@pytest.mark.parametrize(
    ("losses", "ratios", "diverged", "reason"),
    [
        ([3, 2, 2.25], [1, 2, 3], False, ""),
        ([3, 2, 2.26], [1, 2, 3], False, "ended 0.26 above"),
        ([3, 2, 1], [1, 1, 6], False, "jumped 6-fold by step 2"),
        ([3], [], True, "non-finite"),
    ],
)
def test_rejection_rules(losses, ratios, diverged, reason):
    judged = judge([Trace(1, diverged, losses, list(enumerate(ratios)))], 0.25, 5)
    assert judged.passed == (not reason) and reason in judged.reason


def test_three_stages():
    set_manifest("sgd/seed-2", status="diverged")
    assert "No candidate for sgd" in rg("qualify", "sw").stderr
    assert rg_json("check", "sw/rank.toml")["steps"] == 30
    shutil.move("sw", "screen")
    rg("sweep", "screen/rank.toml", "--out", "sw")
    # Equal means, so the worst seed decides.
    for run, loss in {"*0.01/*1": 1.0, "*0.01/*2": 3.0, "*0.02/*": 2.0}.items():
        rewrite(lambda _, loss=loss: {"val_loss": loss}, run)
    loser = one(rg_json("qualify", "sw")["candidates"], passed=False)
    assert loser["reason"] == "behind muon,lr=0.02 on worst seed"
    assert (loser["p_holm"], loser["reading"]) == (1, "no detectable difference")
    frozen = tomllib.loads(Path("sw/replicate.toml").read_text())["sweep"]
    assert (frozen["seeds"], list(frozen["arms"])) == ([3, 7, 8], ["muon"])
    assert {"optimizer.lr": 0.02, "train.steps": 30}.items() <= frozen["arms"]["muon"].items()

    rg("sweep", "sw/replicate.toml", "--out", "last")
    result = rg_json("qualify", "last")
    (row,) = result["candidates"]
    losses = [pd.read_csv(f"last/muon/seed-{s}/metrics.csv").val_loss.min() for s in (3, 7, 8)]
    assert result["fresh_seeds"] == [7, 8]  # the screen ran on seed 3
    assert (row["chosen"], row["fresh"]) == pytest.approx((losses[0], np.mean(losses[1:])))
    assert "fresh seeds" in rg("qualify", "last").stdout


def test_an_optimizer_with_an_intervention_is_qualified_apart():
    record = json.loads(Path("sw/sweep.json").read_text())
    changes = {"interventions": ["trace-log"], "analysis.matrices": ["*"]}
    arms = {"plain": {}, "corrected": changes}
    sweep = {"seeds": [1], "stage": "rank", "arms": arms}
    Path("both.toml").write_text(tomli_w.dumps(record["base"] | {"sweep": sweep}))
    rg("sweep", "both.toml", "--out", "both", *QUICK)
    methods = {"muon", "muon+trace-log"}
    assert {row["family"] for row in rg_json("compare", "both")["tuned"]} == methods
    assert all(row["passed"] for row in rg_json("qualify", "both")["candidates"])
    assert set(tomllib.loads(Path("both/replicate.toml").read_text())["sweep"]["arms"]) == methods


def test_qualification_gives_no_credit_for_more_evaluations():
    rewrite(lambda row: {"val_loss": 0.5 if row["step"] == 5 else 1.0, "update_ratio": 0.1})
    for file in Path("sw").glob("muon,lr=0.02/*/log/metrics.jsonl"):
        rows = list(Journal(file))
        assert 5 in [row["step"] for row in rows]
        file.unlink()
        Journal(file).append(*(row for row in rows if row["step"] != 5))
    for row in rg_json("qualify", "sw")["candidates"]:
        assert (row["passed"], row["mean_best"], row["drift"]) == (True, 1, 0)


def test_empty_tables_can_be_read():
    rg("compare", "sw/sgd", "--out", "one")
    tables = {file.stem: pd.read_csv(file) for file in Path("one").glob("*.csv")}
    empty = {name for name, table in tables.items() if table.empty}
    assert len(tables) == 10 and empty == {"blocks", "contrasts", "differences", "winners"}
    assert all({"arm", "family", "kind"} & {*table} for table in tables.values())
