"""Who a comparison names as the winner, and what it says of the tuning and of a target."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from made_sweeps import around, make_sweep
from scipy import stats
from simulated_contests import PEAKED, beats, contest_of, identical, over_looks, rate
from statsmodels.stats.multitest import multipletests
from support import refusal, rg, rg_json

from rg_reports.api import ALPHA, Fits
from rg_studies.compare.by_seed import sentences
from rg_studies.compare.by_seed.spectral import trajectories_of
from rg_studies.compare.phrases import speedup_text
from rg_studies.stats import multiplicity
from rg_studies.stats.contest import Contest
from rg_studies.stats.families import Family, Setting
from rg_studies.stats.matches import Bound, Speedup
from rg_studies.stats.multiplicity import Reading, Verdict
from rg_studies.stats.t_tests import paired_t_tests
from rgcore.analysis.rows import FitRow
from rgcore.contracts.analysis import Fit


def family(name, *losses, **more):
    settings = (Setting(f"{name}{at}", dict(enumerate(x)), **more) for at, x in enumerate(losses))
    return Family(name, list(settings))


@pytest.mark.parametrize("count", [2, 3, 8, 40])
def test_tests_and_corrections_equal_scipys_and_statsmodels(count):
    rng = np.random.default_rng(count)
    samples = rng.normal(rng.uniform(-2, 2, (30, 1)), 1, (30, count))
    rows = [test.columns() for test in paired_t_tests(samples.tolist())]
    wanted = stats.ttest_rel(samples, np.zeros_like(samples), axis=1)
    found = [[row[key] for row in rows] for key in ("low", "high", "p")]
    np.testing.assert_allclose(found, [*wanted.confidence_interval(), wanted.pvalue], rtol=1e-9)
    for unlisted in (0, 25):
        holm = multipletests([*wanted.pvalue, *[1] * unlisted], method="holm")[1]
        np.testing.assert_allclose(multiplicity.holm(found[2], unlisted), holm[:30], rtol=1e-9)


def test_a_leader_of_very_many_pays_for_the_pairs_that_are_not_listed():
    losses = [around(1 + at, at) for at in range(50)]
    rows = [each.row() for each in Contest([family("a", *losses)]).results]
    least = min(rows, key=lambda row: row["p"])
    assert len(rows) == 49 and least["p_holm"] == pytest.approx(least["p"] * 50 * 49 / 2)


@pytest.mark.parametrize(
    ("budgets", "seeds", "trials", "horizon"),
    [
        ((2,), 3, 500, None),
        ((3,), 3, 300, 1000),
        ((1, 12), 8, 200, None),
        pytest.param((38,), 3, 200, None, marks=pytest.mark.slow),
        pytest.param((5, 5, 5, 5), 3, 500, 100, marks=pytest.mark.slow),
    ],
)
def test_identical_arms_seldom_have_a_winner(budgets, seeds, trials, horizon):
    # Without the corrections, each but the first is over 20%.
    most = stats.binom.ppf(0.99, trials, 0.05) / trials
    assert rate(identical(*budgets), seeds, trials, horizon) <= most


def test_a_real_lead_among_four_tuned_families_is_found_on_three_seeds():
    means = [PEAKED - 10, PEAKED, PEAKED, PEAKED]
    assert rate(means, 3, 100, wanted=lambda contest: beats(contest) > 0) > 0.85


def test_a_lead_that_the_other_seeds_do_not_confirm_names_no_winner():
    lucky = family("a", [1.0, 1.01, 0.99], [0.5, 2.0, 0.9])
    (result,) = Contest([lucky, family("b", [1.2, 1.2, 1.2], [9, 9, 9])]).results
    row = result.row()
    assert row["p"] < 0.01 and row["held_out_p"] > 0.05 and row["p_holm"] > 0.05


def test_a_gap_that_is_not_detected_is_still_given():
    contest = Contest([family("a", [1.0, 1.2, 1.1]), family("b", [1.1, 1.9, 1.5])])
    finding, gap, possible, needed = sentences.standing(contest)
    assert finding == "a0 shows no detectable difference in best validation loss from b0."
    assert gap == "The mean loss of a0 is 0.4 below that of b0."
    low, high = stats.ttest_1samp([-0.1, -0.7, -0.4], 0).confidence_interval()
    assert f"b0, the 95% confidence interval runs from {-low:.3g} lower to {high:.3g}" in possible

    # With that many more seeds, the exact power of the test is about 80%.
    more = contest.results[0].more_seeds
    seeds = 3 + more
    critical = stats.t.isf(0.003 * 10 / max(seeds, 10) / 2, seeds - 1)
    assert 0.75 < stats.nct.sf(critical, seeds - 1, 0.4 / 0.3 * np.sqrt(seeds)) < 0.9
    assert f"about {more} more seeds" in needed


def test_an_interval_that_excludes_zero_is_not_taken_for_a_win():
    contest = Contest([family("a", [1.0] * 5), family("b", [1.1, 1.2, 1.3, 1.4, 1.5])])
    _, _, possible, threshold, _ = sentences.standing(contest)
    low, high = stats.ttest_1samp([0.1, 0.2, 0.3, 0.4, 0.5], 0).confidence_interval()
    assert f"from {low:.3g} to {high:.3g} lower, but the test" in possible
    assert "on 5 seeds needs p < 0.003" in threshold


def test_four_arms_share_their_variance():
    assert over_looks([1] * 4, [3], 200, lead=5) > 0.7


def test_a_very_noisy_arm_does_not_hide_a_lead_among_the_others():
    noise = np.random.default_rng(0).standard_normal((4, 3)) * [[1], [1], [1], [1000]]
    first, *_ = contest_of(noise + np.array([[0], [20], [20], [5000]])).results
    assert first.row()["pooled_arms"] == 3 and first.verdict.reading == "lower"


def test_a_look_after_each_added_seed_does_not_multiply_false_winners():
    # At 5% for each look, this is about 18%.
    assert over_looks([1, 1], range(3, 11), 250) <= stats.binom.ppf(0.99, 250, 0.05) / 250


def test_a_setting_that_diverged_on_one_seed_is_not_judged_by_the_others():
    risky, safe = (
        Setting("risky", {1: 0.5, 2: 0.5}, diverged=1),
        Setting("safe", {1: 1, 2: 1, 3: 1}),
    )
    assert Family("a", [risky, safe]).best is safe


@pytest.mark.parametrize(
    ("key", "values", "best", "at_edge"),
    [
        ("optimizer.lr", [0.1, 0.3, 1.0], 1, False),
        ("optimizer.lr", [1, 3, 10], 0, True),
        ("optimizer.weight_decay", [0, 0.1], 0, False),
        ("optimizer.weight_decay", [0, 0.1], 1, True),
        ("interventions.sct.every", [1, 4, "never"], 0, False),
        ("optimizer.nesterov", [False, True], 1, False),
    ],
)
def test_an_edge_is_where_more_could_be_tried(key, values, best, at_edge):
    settings = [Setting(str(x), {1: 2 - (at == best)}, {key: x}) for at, x in enumerate(values)]
    assert Contest([Family("a", settings)]).tuned[0].row()["at_edge"] is at_edge


def test_a_speed_up_reads_the_same_from_the_other_side():
    speedup = Speedup("a", "b", 0.5, None, 0.8, Bound.AT_MOST, Verdict(0.01, Reading.LATER))
    seen = speedup.reversed()
    assert speedup_text(seen) == "at least 2x (from 1.25)" and seen.verdict.reading == "sooner"


@pytest.mark.figures
@pytest.mark.slow
def test_the_page_opens_with_a_picture_for_each_finding():
    make_sweep({"a<b>": {0.1: around(1, 0), 1.0: None}, "c": {0.1: around(2.3, 1)}})
    rg("compare", "sw", "--target", 2.5)
    page = Path("sw/comparison/report.html").read_text()
    cards = re.findall(r"<article.*?</article>", page, re.S)
    assert [card.count("<img") for card in cards] == [1] * 4 and "a<b>" not in page
    assert "a cross marks a divergence" in Path(
        "sw/comparison/plots/loss-against-optimizer.lr.svg"
    ).read_text(encoding="utf-8")


def test_the_findings_of_a_tuned_study():
    make_sweep(
        {
            "fast": {0.01: around(1.4, 0), 0.1: around(1, 1), 1.0: None},
            "slow": {0.01: around(2.5, 2), 0.1: around(2, 3)},
            "never": {0.1: around(2.8, 4)},
        }
    )
    printed = rg("compare", "sw", "--target", 2.2).stdout
    standing, race, tuning, spectrum, caveats = json.loads(
        Path("sw/comparison/comparison.json").read_text()
    )["findings"]
    assert printed.startswith(f"- {standing}")
    assert standing.startswith("fast,lr=0.1 has a detectably lower best validation loss than slow")
    assert "Holm's p" in standing and "its family's next best setting (fast,lr=0.01)" in standing
    assert re.match(
        r"fast,lr=0.1 reaches a validation loss of 2.2 in about 4.8\d* \(.*\) steps", race
    )
    assert re.search(
        r"is 2.08x \(.*\) over slow,lr=0.1 and at least 2.5x \(from .*\) over never", race
    )
    assert "never reached in 3 of the 3 runs of never." in race
    assert "grid for slow (optimizer.lr = 0.1 is the highest tried), so" in tuning
    assert "unequal: 3 settings for fast; 2 settings for slow; 1 setting for never." in tuning
    assert "a lower effective rank of weight-esd" in spectrum
    assert "3 runs whose status is diverged" in caveats

    assert "Choose a lower target" in refusal("compare", "sw", "--target", 3)
    assert "not nan" in refusal("compare", "sw", "--target", "nan")
    assert "No arm reaches" in " ".join(rg_json("compare", "sw", "--target", 0.1)["findings"])

    Path("sw/slow,lr=0.1/seed-2/log/timing.jsonl").unlink()  # as in an older run
    result = rg_json("compare", "sw", "--target", 2.2)
    assert "1 of the 15 runs have no record of their training times" in result["findings"][1]
    timed = [row for row in result["winners"] if row["metric"] == "seconds_speedup"]
    assert [(row["family"], row["versus"]) for row in timed] == [("fast", "never")]

    shutil.rmtree("sw/fast,lr=1.0")  # a rate that never ran was not tried
    assert rg_json("compare", "sw")["tuned"][0]["at_edge"]
    assert not Path("sw/comparison/target.csv").exists()


def end_of(alphas):
    """Where alpha ends in a run of one matrix that has these alphas, by step."""
    fits = Fits([ALPHA])
    for step, alpha in alphas.items():
        fits.add(step, [FitRow(step, "w", "esd", Fit("ok", alpha=alpha))])
    return trajectories_of(fits)["esd", None, "alpha"].end


def test_a_figure_that_ends_early_is_set_only_against_one_that_ends_with_it():
    early = end_of({0: 9, 1: 5, 2: None})
    assert early.minus(end_of({0: 9, 1: 9, 2: 3, 3: None})) == 2
    assert early.minus(end_of({0: 9, 1: 3, 2: 3})) is None


def test_a_spectral_figure_is_not_compared_across_different_steps():
    often = end_of({50: 4, 98: 2, 100: None})
    assert often.minus(end_of({50: 4, 100: None})) is None


def test_the_last_stage_of_a_qualification_is_decided_by_its_fresh_seeds():
    seeds = (1337, 2027, 4099, 5003, 6007, 7013, 8017, 9011)
    lucky = [*around(1, 0), *around(2.1, 1, count=5)]
    make_sweep({"a": {0.1: lucky}, "b": {0.2: around(2, 2, count=8)}}, seeds, stage="replicate")
    result = rg_json("compare", "sw")
    (row,) = result["winners"]
    assert (row["arm"], row["n"], row["mean"]) == ("b", 5, pytest.approx(-0.1, abs=0.01))
    assert "fresh seeds 5003, 6007, 7013, 8017 and 9011 alone" in result["findings"][0]
    assert result["tuned"][0]["held_out_loss"] == pytest.approx(np.mean(lucky[3:]))
    assert rg_json("compare", "sw/a", "sw/b", "--out", "out")["winners"][0]["n"] == 5


def test_arms_that_are_named_by_their_folders_keep_their_names():
    make_sweep({"a b": {0.1: around(1, 0)}, "c[1]": {0.2: around(2, 1)}})
    folders = sorted(Path("sw").glob("*%*"))
    (row,) = rg_json("compare", *folders, "--out", "out")["winners"]
    assert (row["arm"], row["versus_arm"]) == ("a b", "c[1]")

    Path("sw/sweep.json").write_text("{")
    assert rg_json("compare", *folders, "--out", "out")["winners"][0]["reading"] == "lower"


def test_nothing_that_a_stored_spec_names_is_run():
    make_sweep({"a": {0.1: around(1, 0)}, "b": {0.2: around(2, 1)}})
    Path("mine.py").write_text("open('ran', 'w')\nclass Net: ...")
    use = f"{Path('mine.py').resolve()}:Net"
    for file in Path("sw").glob("*/*/manifest.json"):
        manifest = json.loads(file.read_text())
        for key in ("model", "optimizer", "schedule"):
            manifest["spec"][key]["use"] = use
        file.write_text(json.dumps(manifest))
    assert len(rg_json("compare", "sw", "--target", 2.5)["winners"]) == 3
    assert len(rg_json("compare", "sw/a", "sw/b", "--out", "out")["runs"]) == 6
    assert not Path("ran").exists()
