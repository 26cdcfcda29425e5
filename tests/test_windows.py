"""A summary shows the present state: its window is short, and spans no change."""

import random

import pytest
import torch
from support import gaussian

import rgcore
from rgcore.analysis.windows import window_ends


def record(change, steps, **options):
    """Of one matrix that stands still, but for `change(weight, step)`."""
    model = torch.nn.Linear(32, 48, bias=False).requires_grad_(False)
    model.weight.copy_(gaussian(48, 32))
    options = {"spectra": "weight-esd", "nulls": [], "capture": "none"} | options
    with rgcore.Recorder(model, "run", **options) as recorder:
        for step in range(1, steps + 1):
            change(model.weight, step)
            recorder.step()
    return rgcore.open_run("run")


def test_a_window_has_ten_samples_at_most_from_the_last_quarter_of_the_run():
    assert window_ends([0, 10, 20, 70, 80, 90, 100], 10) == {0, 10, 20, 70, 100}
    assert window_ends([5000, 5010, 5020, 5030, 5040], 10) == {5000, 5010, 5020, 5040}
    rng = random.Random(0)
    for _ in range(100):
        steps = [0, *sorted(rng.sample(range(1, 1000), 60))]
        before = -1
        for end in sorted(window_ends(steps, 10)):
            inside = [step for step in steps if before < step <= end]
            assert len(inside) <= 10 and inside[0] >= 0.75 * end
            before = end
        assert before == steps[-1]


@pytest.mark.parametrize(("cadence", "since"), [({}, 201), ({"every": 10}, 281)])
def test_a_late_collapse_is_what_the_summary_shows(cadence, since):
    def collapse(weight, step):
        if step == since:
            weight[4:] *= 0.01

    run = record(collapse, 300, **cadence)
    (row,) = run.summary.itertuples()
    assert row.first_step >= since
    assert row.effective_rank_median == pytest.approx(run.fits.effective_rank.iloc[-1])
    assert row.effective_rank_median < run.fits.effective_rank.iloc[0] / 3
    assert run.verdicts.n_steps.sum() == len(run.fits)  # each sample is in one window


def test_a_window_spans_no_change_of_status():
    run = record(lambda weight, step: weight.mul_(step < 40), 40, every=1)
    before, last = list(run.verdicts.itertuples())[-2:]
    assert (before.first_step, before.last_step, last.first_step) == (31, 39, 40)
    assert list(run.summary.status) == [run.fits.status.iloc[-1]] != [before.status]


def test_a_recording_that_ends_unannounced_keeps_its_last_update_in_the_summary():
    def drift(weight, step):
        weight.add_(0.01 * gaussian(48, 32, seed=step))

    summary = record(drift, 17, spectra=["weight-esd", "update-esd"]).summary
    last_steps = dict(zip(summary.spectrum, summary.last_step, strict=True))
    assert last_steps == {"weight-esd": 17, "update-esd": 10}


def test_an_update_from_before_the_weights_went_nan_is_not_in_the_summary():
    def drift_and_fail(weight, step):
        weight.add_(gaussian(48, 32, seed=step) * (0.01 if step <= 10 else torch.nan))

    summary = record(drift_and_fail, 12, spectra=["weight-esd", "update-esd"]).summary
    assert list(summary.status) == ["non-finite"]
