"""Whether the verdicts are right on matrices whose truth is known, and how they are worded."""

import calibration
import numpy as np
import oracle_verdicts
import pytest
import torch
from oracle_verdicts import DIFFERS, INCONCLUSIVE, SAME
from support import gaussian, with_singular_values

import rgcore
from rg_reports.figures import AMBER
from rg_reports.spectrum_panels import read_curves
from rg_reports.wording import sentence
from rgcore.analysis import steady
from rgcore.analysis.rows import FitRow, tail_length
from rgcore.analysis.summary import summarise
from rgcore.analysis.verdicts import null_test

SHAPE = (56, 88)
FIT = rgcore.Fit("ok", 64, 3.0, 1.0, 0.1, 20)


@pytest.fixture(scope="module")
def pipeline():
    return calibration.default_pipeline()


def test_noise_raises_few_alarms_and_is_decided(pipeline):
    rows = [row for x in calibration.NOISES for row in calibration.single(x, SHAPE, 20, pipeline)]
    assert len(rows) == 80 and calibration.share_inconclusive(rows) <= 5
    assert max(calibration.share_found(rows, verdict) for verdict in calibration.VERDICTS) <= 2.5


@pytest.mark.parametrize(
    ("kind", "verdict"), [(calibration.planted, "exponent"), (calibration.spiked, "shape")]
)
def test_what_is_planted_is_found(pipeline, kind, verdict):
    assert calibration.share_found(calibration.single(kind, SHAPE, 20, pipeline), verdict) >= 90


def test_windows_of_random_steps_raise_few_alarms():
    def wandering(rng):
        return calibration.unlearned(calibration.gaussian, (32, 48), 0.95, rng)

    rows = calibration.trials(calibration.default_pipeline(calibration.SPECTRA), wandering, 4, 3)
    verdicts = [row[key] for row in rows for key in ("verdict", "spectrum_verdict")]
    assert len(verdicts) == 40 and verdicts.count(SAME) >= 39


@pytest.mark.parametrize(("alpha", "column"), [(3.5, "verdict"), (2.0, "spectrum_verdict")])
def test_planted_flows(alpha, column):
    def moving(rng):
        return calibration.planted_flow((128, 128), 0.0, rng, alpha)

    (row,) = calibration.trials(calibration.default_pipeline(("core-flow",)), moving, 1, 1)
    assert row["alpha_median"] == pytest.approx(alpha, abs=0.1) and row[column] == DIFFERS


@pytest.mark.parametrize("count", [8, 13, 50])
@pytest.mark.parametrize("two_sided", [False, True])
def test_the_statistics_and_their_scatter_equal_their_formulas(count, two_sided):
    logs = np.sort(np.random.default_rng(count).normal(size=count))
    names = (*oracle_verdicts.DEPTHS, *oracle_verdicts.SHAPES)
    plain = [float(oracle_verdicts.statistic(name, torch.tensor(logs))) for name in names]
    np.testing.assert_allclose(steady.statistics(logs)[0], plain, rtol=1e-10)
    plain = [oracle_verdicts.modelled_scatter(name, logs, two_sided, 2) for name in names]
    np.testing.assert_allclose(steady.chance_scatter(logs, two_sided, 2), plain, rtol=1e-10)


def judged(real, draws):
    (row,) = summarise([FitRow(0, "w", "s", FIT, nulls={"n": null_test(real, draws, [], False)})])
    return row


@pytest.mark.parametrize("count", [10**3, 2**15])
def test_a_tiny_difference_is_no_finding_however_large_the_matrix(count):
    null = np.linspace(1, 2, count)
    for real in (null * 1.0001, null**1.0001, np.append(null[:-1], 2.0002)):
        row = judged(real, [null])
        assert (row["verdict"], row["spectrum_verdict"]) == (SAME, SAME)
    assert judged(null * 1.05, [null])["spectrum_verdict"] == DIFFERS
    assert judged(null**1.1, [null])["verdict"] == DIFFERS


def test_a_powerless_test_does_not_say_same():
    values = np.linspace(1, 2, 64)
    near, far = ([values**power for power in (1 / x, 1, x)] for x in (1.01, 20))
    assert judged(values, near)["verdict"] == SAME
    assert judged(values, far)["verdict"] == INCONCLUSIVE
    row = judged(values[:7], [1.5 * values[:7]])
    assert (row["verdict"], row["spectrum_verdict"], row["p"]) == (INCONCLUSIVE, INCONCLUSIVE, None)


@pytest.fixture(scope="module")
def mixed():
    weights = {f"noise{seed}": gaussian(32, 48, seed=seed) for seed in range(2)}
    weights |= {"spiked": gaussian(32, 48, seed=5) + 0.4, "tiny": gaussian(6, 30)}
    weights |= {"zero": torch.zeros(16, 16)}
    return rgcore.inspect(weights | {"power": with_singular_values(np.arange(1, 81) ** -0.5, 99)})


def test_a_short_tail_is_called_so_everywhere(mixed):
    summary = mixed.folder.summary()
    stored = mixed.folder.analysis(1)
    for name, tail in (("noise0", "short"), ("power", "long")):
        for table in (mixed.fits, mixed.summary, mixed.verdicts):
            assert table.set_index("matrix")["tail"][name] == tail
        (text,) = (sentence(row) for row in summary if row["matrix"] == name)
        line = next(read_curves(mixed, [stored.latest(name, "weight-esd")])).fitted_line()
        said = ("too short a tail" in text, "short tail" in line.label, line.colour == AMBER)
        assert set(said) == {tail == "short"}


@pytest.mark.parametrize(
    ("n_tail", "decades", "tail"),
    [(50, 1, "long"), (49, 5, "short"), (900, 0.99, "short"), (3, None, "short"), (99, None, None)],
)
def test_a_long_tail_has_fifty_values_over_a_decade(n_tail, decades, tail):
    assert tail_length(n_tail, decades) == tail


@pytest.mark.parametrize(
    ("factor", "size"),
    [(1.05, "0.049"), (3, "1.1"), (250, "5.5")],
)
def test_a_sentence_leads_with_the_size_of_the_effect(factor, size):
    null = np.linspace(1, 2, 64)
    text = sentence(judged(factor * null, [null]))
    assert text.startswith(f"s of w lies at a distance of {size} from its n")


def test_an_inconclusive_test_of_many_values_is_not_blamed_on_their_number():
    row = judged(np.linspace(1, 2, 64), [np.linspace(1, 3, 64)])
    row |= dict.fromkeys(("verdict", "spectrum_verdict"), INCONCLUSIVE)
    assert "too few values" not in sentence(row) and "inconclusive" in sentence(row)
