"""Noise that a plain test mistakes for structure: chance peaks, blocks, bands and adapters."""

import attrs
import calibration
import numpy as np
import pytest
import torch
from oracle_verdicts import DIFFERS, INCONCLUSIVE, SAME
from scipy import stats
from support import gaussian, rg, sets

import rgcore
from rgcore.analysis import steady
from rgcore.analysis.groups import independent_groups
from rgcore.analysis.rows import FitRow
from rgcore.analysis.summary import summarise
from rgcore.analysis.verdicts import null_test

FIT = rgcore.Fit("ok", 64, 3.0, 1.0, 0.1, 20)


def judged(test):
    (row,) = summarise([FitRow(0, "w", "s", FIT, nulls={"n": test})])
    return row


def verdicts_in(summary):
    return {*summary.verdict, *summary.spectrum_verdict}


def test_a_draw_whose_top_values_lie_close_raises_no_alarm():
    """Of 2,000 spectra of noise, the highest peaks against the most crowded tops."""
    noise = np.random.default_rng(0).standard_normal((2000, 24, 48))
    spectra = np.linalg.eigvalsh(noise @ noise.transpose(0, 2, 1))
    # Each pair is the worst in 100 x 100, where a p of about 1e-4 is due.
    worst = []
    for batch in np.split(spectra, 20):
        real = batch[np.argmax(batch[:, -1] / batch.mean(1))]
        draw = batch[np.argmin(batch[:, -1] / batch[:, -3])]
        worst.append(judged(null_test(real, [draw], [], False))["spectrum_p"])
    assert min(worst) > 1e-5 and np.median(worst) > 1e-4


def test_small_p_of_the_exponent_are_rare_with_few_values_and_one_draw():
    noise = np.random.default_rng(0).standard_normal((1000, 16, 40))
    spectra = np.linalg.eigvalsh(noise @ noise.transpose(0, 2, 1))
    tests = [null_test(each, [each], [], False) for each in spectra]
    # Each spectrum against each other one: a million comparisons of Hill's exponent.
    hills = np.array([test.observed[:3] for test in tests])
    scatters = np.array([test.scatter[:3] for test in tests]) * 2**0.5
    t = (np.abs(hills[:, None] - hills) - 0.01) / scatters
    for level in (1e-3, 1e-4):
        limits = stats.t.isf(level / 6, tests[0].freedom[:3])
        assert (t > limits).any(2).mean() < level


def test_a_test_that_release_0_3_stored_keeps_its_p():
    null = np.linspace(1, 2, 64)
    test = null_test(np.append(null[:-1], 2.2), [null], [], False)
    shift = test.observed[steady.PEAK] - test.expected[steady.PEAK]
    t = (shift - 0.01) / (test.scatter[steady.PEAK] * 2**0.5)
    assert judged(test)["spectrum_p"] == pytest.approx(2 * stats.t.sf(t, 20))
    stored = attrs.evolve(test, freedom=None)
    assert judged(stored)["spectrum_p"] == pytest.approx(2 * stats.t.sf(t, 60))


def test_more_draws_go_only_to_a_doubtful_peak():
    pipeline = calibration.default_pipeline()
    direction = gaussian(300, 1, seed=1) @ gaussian(1, 300, seed=2) / 300

    def draws(strength):
        weights = gaussian(300, 300) + strength * 300**0.5 * direction
        (sample,) = pipeline.measure(0, "w", weights, {"weight-esd": None})
        return len(sample.draws["random-signs"])

    assert draws(0) == 1 and draws(5) == 1
    assert draws(1.4) > 1


@pytest.mark.parametrize("count", [1, 2, 8])
def test_blocks_are_counted_in_any_order_and_at_any_scale(count):
    rng = np.random.default_rng(0)
    blocks = torch.block_diag(*gaussian(count, 320 // count, 640 // count))
    shuffled = blocks[rng.permutation(320)][:, rng.permutation(640)]
    scaled = shuffled * gaussian(320, 1, seed=1).mul(0.3).exp() * 1e-25
    padded = torch.cat([blocks, torch.zeros(100, 640)])
    for entries in (blocks, scaled, padded):
        assert independent_groups(rgcore.Matrix(entries), rng) == pytest.approx(count, rel=0.25)


@pytest.mark.parametrize("kind", calibration.BLOCK_NOISES)
def test_blocks_and_bands_of_noise_raise_no_alarm_with_one_draw(kind):
    rows = calibration.single(kind, (96, 144), 30, calibration.default_pipeline(null_draws=1))
    assert calibration.share_found_by_either(rows) == 0


def test_structure_within_blocks_is_found_and_a_refit_agrees():
    planted = calibration.planted_blocks((160, 160), np.random.default_rng(0))
    weights = {"noise": torch.block_diag(*gaussian(8, 20, 20)), "planted": torch.tensor(planted)}
    run = rgcore.inspect(weights, out="run", metrics=[])
    first = run.summary
    assert list(first.spectrum_verdict) == [SAME, DIFFERS]
    rg("analyze", "run", *sets("analysis.drop_largest=1"))
    assert list(run.summary.spectrum_p) == list(first.spectrum_p)


def inspect_adapters(*states, **options):
    checkpoints = []
    for adapters in states:
        halves = {}
        for at, (b, a) in enumerate(adapters):
            halves[f"l{at}.lora_A.weight"] = a
            halves[f"l{at}.lora_B.weight"] = b
        checkpoints.append(halves)
    return rgcore.inspect(*checkpoints, layouts={"*": "lora:2"}, metrics=[], **options).summary


def gaussian_adapters(rank, first_seed=0):
    seeds = range(first_seed, first_seed + 8, 2)
    return [(gaussian(160, rank, seed=x), gaussian(rank, 100, seed=x + 1)) for x in seeds]


@pytest.mark.parametrize("rank", [8, 48])
def test_an_adapter_differs_only_if_it_has_a_dominant_direction(rank):
    noise = gaussian_adapters(rank)
    assert verdicts_in(inspect_adapters(noise)) == {SAME}
    lengths = torch.ones(rank)
    lengths[0] = 4
    dominated = inspect_adapters([(b * lengths, a) for b, a in noise])
    assert set(dominated.spectrum_verdict) == {DIFFERS}


def test_an_adapters_p_does_not_depend_on_how_its_product_is_split():
    noise = gaussian_adapters(16)
    mixer = gaussian(16, 16, seed=9) + 4 * torch.eye(16)
    mixed = [(b @ mixer, torch.linalg.solve(mixer, a)) for b, a in noise]
    columns = ["p", "spectrum_p", "hill_null"]
    found, expected = (inspect_adapters(x)[columns] for x in (mixed, noise))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_an_adapters_update_is_tested_and_its_flow_is_not():
    before = gaussian_adapters(16)
    steps = gaussian_adapters(16, first_seed=20)

    def summary(lengths):
        moves = zip(before, steps, strict=True)
        after = [(b + lengths * db, a + 0.05 * da) for (b, a), (db, da) in moves]
        found = inspect_adapters(before, after, spectra=["update-esd", "core-flow"])
        return found.set_index("spectrum")

    lengths = torch.full((16,), 0.05)
    random = summary(lengths)
    assert verdicts_in(random.loc["update-esd"]) == {SAME}
    assert verdicts_in(random.loc["core-flow"]) == {INCONCLUSIVE}
    lengths[0] = 0.3
    assert set(summary(lengths).loc["update-esd"].spectrum_verdict) == {DIFFERS}


def test_an_adapter_gets_no_count_of_traps():
    halves = {"l.lora_A.weight": gaussian(16, 100), "l.lora_B.weight": gaussian(160, 16, seed=1)}
    weights = halves | {"dense.weight": gaussian(160, 100, seed=2)}
    fits = rgcore.inspect(weights, layouts={"l.*": "lora:2"}).fits
    assert len(fits) == 2
    assert list(fits.matrix[fits.num_traps.notna()]) == ["dense.weight"]


def test_the_flow_of_noise_in_blocks_raises_no_alarm():
    def checkpoint(move):
        weights = {}
        for seed in range(6):
            blocks = gaussian(16, 6, 12, seed=seed) + move * gaussian(16, 6, 12, seed=seed + 10)
            weights[f"w{seed}"] = torch.block_diag(*blocks)
        return weights

    run = rgcore.inspect(checkpoint(0), checkpoint(0.01), spectra=["log-flow"], metrics=[])
    assert len(run.summary) == 6
    assert verdicts_in(run.summary) == {SAME}
