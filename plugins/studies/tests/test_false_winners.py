"""What must not make a winner: more evaluations, coarse ones, lost seeds, and ties."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from made_sweeps import around, make_sweep
from simulated_contests import seen_arrival
from support import rg_json, train_toy

from rg_reports.page import Section
from rg_studies.compare.by_seed import sentences
from rg_studies.compare.output import shortened
from rg_studies.stats.contest import Contest
from rg_studies.stats.families import Family, Setting
from rg_studies.stats.t_tests import paired_t_tests
from rgcore.base.journal import Journal


def set_losses(run, by_step):
    """Gives a run of sw/ these evaluations, and no others. A step takes a second."""
    log = Path("sw", run, "log")
    template = list(Journal(log / "metrics.jsonl"))[-1]
    tables = {
        "metrics": [template | {"step": step, "val_loss": x} for step, x in by_step.items()],
        "timing": [{"step": step, "seconds": step} for step in by_step],
    }
    for name, rows in tables.items():
        (log / f"{name}.jsonl").unlink()
        Journal(log / f"{name}.jsonl").append(*rows)


def racer(name, steps, every, loss=1.0):
    """A setting whose runs truly reach the target at those steps."""
    losses = dict(enumerate(around(loss, len(name), count=len(steps))))
    arrivals = {seed: seen_arrival(step, 1, every) for seed, step in enumerate(steps)}
    return Setting(name, losses, arrivals=arrivals)


def rows_on(contest, metric):
    return [result.row() for result in contest.on(metric)]


def race_of(*settings):
    return Contest([Family(each.arm, [each]) for each in settings], has_target=True)


def test_equal_runs_are_equal_however_often_they_were_evaluated():
    make_sweep({"often": {0.1: around(1, 0)}, "rarely": {0.2: around(1, 0)}})
    for seed, end in enumerate(around(1, 0), 1):
        curve = {0: 3, 2: end - 0.5 + seed / 100, 6: 2, 10: end - 0.2, 12: end}
        set_losses(f"often/seed-{seed}", curve)
        set_losses(f"rarely/seed-{seed}", {step: curve[step] for step in (0, 6, 12)})
    result = rg_json("compare", "sw", "--target", 1.5)
    assert [row["mean"] for row in result["winners"]] == [0, 1, 1]
    assert [row["p_holm"] for row in result["winners"]] == [1, 1, 1]
    assert not any(row["mean"] for row in result["contrasts"])
    assert "the 3 evaluations that all of them share" in result["findings"][-1]


def test_runs_of_different_lengths_get_equally_many_evaluations():
    make_sweep({"long": {0.1: [1]}, "short": {0.2: [1]}}, seeds=[1])
    file = Path("sw/short/seed-1/manifest.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"steps": 5}))
    set_losses("long/seed-1", {0: 3, 3: 0.1, 6: 0.7, 9: 0.2, 12: 1})
    set_losses("short/seed-1", {0: 3, 3: 0.8, 5: 1})
    assert [run["best_val_loss"] for run in rg_json("compare", "sw")["runs"]] == [0.7, 0.8]


@pytest.mark.parametrize(("ours", "theirs"), [(10, 20), (45, 55), (51, 99), (100, 400)])
def test_the_interval_of_a_speed_up_holds_the_truth_between_evaluations(ours, theirs):
    rng = np.random.default_rng(ours)
    held = 0
    for _ in range(100):
        fast, slow = np.exp(0.05 * rng.standard_normal((2, 3))) * [[ours], [theirs]]
        contest = race_of(racer("fast", fast, 50), racer("slow", slow, 50, loss=2))
        (row,) = rows_on(contest, "steps")
        held += row["low"] < theirs / ours < row["high"]
    assert held >= 95


def test_only_a_lead_of_more_than_the_gap_between_evaluations_wins_a_race():
    def outcome(late):
        contest = race_of(racer("fast", [99] * 5, 25), racer("slow", [late] * 5, 25, loss=2))
        return rows_on(contest, "steps")[0], " ".join(sentences.race(contest, 1))

    row, told = outcome(100)
    assert row["p"] == 1 and "lower train.eval_every" in told
    row, told = outcome(101)  # in the next gap on every seed, which is no certainty
    assert row["p"] > 0.5
    row, told = outcome(200)
    assert 0 < row["p"] < 0.01 and "detectably sooner" in told and "eval_every" not in told


def test_a_race_is_between_each_familys_soonest_setting():
    lowest = racer("lowest", [200, 201, 202], 1, loss=0.5)
    never = racer("never", [2000] * 3, 1, loss=0.4)
    soonest = racer("soonest", [50, 51, 52], 1)
    rival = Family("rival", [racer("rival", [100, 103, 101], 1, loss=2)])
    contest = Contest([Family("tuned", [lowest, never, soonest]), rival], has_target=True)
    assert contest.on("val_loss")[0].arm == "never"
    (row,) = rows_on(contest, "steps")
    assert (row["arm"], row["reading"]) == ("soonest", "sooner")
    assert sentences.race(contest, 1)[0].startswith("soonest reaches")


@pytest.mark.parametrize("rates", [(0.1, 0.2), (0.1, 0.1)], ids=["settings", "families"])
def test_an_arm_that_diverges_is_not_the_winner(rates):
    lucky = [*around(1, 0), *[None] * 5]
    sound = around(2, 1, count=8)
    if rates[0] == rates[1]:
        losses = {"a": {rates[0]: lucky}, "b": {rates[1]: sound}}
    else:
        losses = {"a": {rates[0]: lucky, rates[1]: sound}}
    make_sweep(losses, seeds=range(8))
    result = rg_json("compare", "sw", "--target", 2.5)
    standing, race = result["findings"][:2]
    assert "diverged in 5 of its 8 runs" in standing and "detectably" not in standing + race
    contrasts = [row for row in result["contrasts"] if row["metric"] == "val_loss"]
    for row in [result["winners"][0], *contrasts]:
        assert (row["p_holm"], row["reading"]) == (None, "runs diverged: no winner")
        assert row["mean"] == pytest.approx(1, abs=0.01)  # the sound arm comes first


def test_an_arm_with_a_failed_run_does_not_win_on_the_others():
    make_sweep({"a": {0.1: around(1, 0, count=4)}, "b": {0.2: around(2, 1, count=4)}}, range(4))
    shutil.rmtree("sw/a/seed-3")
    assert rg_json("compare", "sw")["winners"][0]["reading"] == "lower"  # not yet run
    Path("sw/a/seed-3.error").write_text("The SVD did not converge.")
    result = rg_json("compare", "sw")
    assert result["winners"][0]["reading"] == "runs failed: no winner"
    assert "since runs failed" in result["findings"][0]


def test_a_run_whose_loss_is_not_finite_has_diverged():
    make_sweep({"a": {0.1: around(1, 0)}, "b": {0.2: around(2, 1)}})
    set_losses("a/seed-1", {0: 3, 3: 2, 6: 1.5, 9: 1, 12: float("nan")})
    result = rg_json("compare", "sw", "--target", 2.5)
    assert result["runs"][0]["status"] == "diverged"
    assert result["winners"][0]["reading"] == "runs diverged: no winner"


def test_the_rival_is_the_runner_up_also_on_one_seed():
    settings = [Setting(str(loss), {1: loss}) for loss in (9.0, 1.0, 1.1, 5.0)]
    assert Contest([Family("a", settings)]).tuned[0].runner_up.arm == "1.1"


def test_equal_differences_have_no_p_and_no_interval():
    for test in paired_t_tests([[1, 1, 1], [0.1 + 0.2, 0.3, 0.3]]):
        assert (test.p, test.low, test.high) == (None, None, None)
    make_sweep({"a": {0.1: [1, 1.25, 1.5]}, "b": {0.2: [2, 2.25, 2.5]}})
    result = rg_json("compare", "sw")
    (rank,) = (row for row in result["contrasts"] if row["metric"] == "weight-esd:effective_rank")
    for row in (rank, *result["winners"]):
        assert (row["p_holm"], row["reading"]) == (None, "the same in every seed: no test")
    assert "no variance" in result["findings"][0]
    assert not any(row["p"] == 0 for row in result["contrasts"])


def test_every_run_in_a_folder_is_listed():
    make_sweep({"a": {0.1: around(1, 0, count=4)}}, seeds=range(4))
    for seed, place in enumerate(["near", "v/w/x/y/deep", "empty", "gone"]):
        shutil.copytree(f"sw/a/seed-{seed}", Path("all", place))
    Path("all/empty/manifest.json").write_text("")
    Path("all/gone/manifest.json").unlink()
    shutil.copytree("sw/a/seed-2", "all/near/set-aside/1")  # which is no further seed
    Path("all/v/circle").symlink_to(Path("all").resolve())
    runs = rg_json("compare", "all", "--out", "out")["runs"]
    statuses = {Path(run["folder"]).name: run["status"] for run in runs}
    assert len(runs) == 4
    assert statuses == {
        "near": "complete",
        "deep": "complete",
        "empty": "damaged",
        "gone": "damaged",
    }


def test_an_intervention_that_reads_fits_makes_no_other_difference():
    changes = {"train.steps": 3, "analysis.nulls": [], "analysis.every": 1}
    changes["analysis.matrices"] = ["*"]
    train_toy("a", changes)
    assert train_toy("b", changes | {"interventions": ["trace-log"]}).manifest["feedback"]
    keys = {row["key"] for row in rg_json("compare", "a", "b")["differences"]}
    assert keys and all(key.startswith("interventions") for key in keys)


def test_a_section_says_what_it_has_no_room_for():
    section = shortened(Section("Plots", panels=[None] * 30, rows=[{}] * 2001))
    assert len(section.panels) == 24 and "24 of 30 plots" in section.text
    assert len(section.rows) == 2000 and "2,000 of 2,001 rows" in section.text
