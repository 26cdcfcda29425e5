"""Which steps are sampled, what that stores, and how they are pooled."""

import numpy as np
import plain_spectra as plain
import pytest
import torch
from kills import fingerprint
from support import gaussian, refusal, rg, rg_json, sets, train_toy

import rgcore
from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.sampling import Listed, Sampling, log_spaced
from rgcore.plugin.registry import Registry
from rgcore.spec.keywords import analysis_spec

SPECTRA = ["weight-esd", {"use": "update-esd", "lag": 2}, "gradient-esd"]
QUICK = {"analysis.nulls": [], "analysis.metrics": []}


def steps_of(run, spectrum="weight-esd"):
    return list(run.fits.query("spectrum == @spectrum").step)


def test_log_spaced_steps():
    assert list(Listed(log_spaced(3)).steps(1000)) == [1, 2, 5, 10, 22, 46, 100, 215, 464, 1000]
    steps = Listed(log_spaced(10))
    assert steps.count(10**9) - steps.count(10**8) == 10 and steps.due(10**9)


@pytest.mark.parametrize(
    ("choice", "sampled"),
    [
        ({"per_decade": 2}, [0, 1, 3, 10, 32, 40]),
        ({"steps": [30, 0, 7, 7, 99]}, [0, 7, 30, 40]),
        ({"steps": []}, [0, 40]),
        ({"every": 20}, [0, 20, 40]),
        ({"bursts": [[38, 45], [5, 7], [6, 8]]}, [0, 5, 6, 7, 8, 38, 39, 40]),
        ({"per_decade": 1, "steps": [7], "bursts": [[9, 11]]}, [0, 1, 7, 9, 10, 11, 40]),
        ({"every": 15, "per_decade": 1, "bursts": [[14, 16]]}, [0, 1, 10, 14, 15, 16, 30, 40]),
    ],
)
def test_what_is_sampled_and_needed(choice, sampled):
    settings = analysis_spec(choice | {"spectra": SPECTRA}, 0, Registry.discover()).analysis
    sampling = Sampling.of(Pipeline(settings, 0), 40, None)
    assert list(sampling.steps(40)) == list(filter(sampling.samples, range(41))) == sampled
    assert sampling.cadence.count(39) == len(sampled) - 2
    needed = {*sampled, *(step - 2 for step in sampled if step >= 2)}
    assert set(filter(sampling.needs, range(41))) == needed


def test_step_0_has_the_spectra_of_the_first_weights_and_a_window_of_its_own():
    run = train_toy("run", QUICK | {"analysis.spectra": SPECTRA})
    assert list(run.fits.query("step == 0").spectrum) == ["weight-esd"]
    first = plain.weight_esd(run.matrix("fc2.weight", 0))
    np.testing.assert_allclose(run.spectrum("fc2.weight", step=0), first, rtol=1e-5)
    windows = run.verdicts.query("spectrum == 'weight-esd'")
    assert list(windows.first_step) == list(windows.last_step) == [0, 4, 8, 12]


def test_log_spaced_samples_store_what_was_foreseen_and_survive_a_resume(spec):
    changes = {"analysis.per_decade": 3, "analysis.spectra": SPECTRA, "capture.every": "analysis"}
    whole = rgcore.run(spec, "whole", QUICK | changes | {"analysis.matrices": ["fc2.weight"]})
    assert steps_of(whole) == [0, 1, 2, 5, 10, 20]
    assert steps_of(whole, "update-esd") == [2, 5, 10, 20]
    assert whole.captured_steps == [0, 1, 2, 3, 5, 8, 10, 18, 20]
    foreseen = rg_json("check", "whole/spec.toml")
    assert (foreseen["sampled_steps"], foreseen["captures"]) == (6, 9)
    rgcore.run("whole/spec.toml", "parts", {"train.max_steps": 9})
    parts = rgcore.run("whole/spec.toml", "parts", resume=True)
    assert parts.fits.equals(whole.fits)


def test_another_analysis_or_a_resume_may_choose_other_steps():
    changes = QUICK | {"capture.every": 1}
    run = train_toy("run", changes | {"train.max_steps": 8})
    rg("analyze", "run", *sets("analysis.steps=[7,2]"))
    assert steps_of(run) == [0, 2, 7, 8]
    changes |= {"analysis.per_decade": 2}
    train_toy("run", changes, resume=True)
    assert steps_of(train_toy("whole", changes)) == [0, 1, 3, 10, 12]
    assert fingerprint("run") == fingerprint("whole")
    rg("analyze", "run", *sets("analysis.steps=[5]"))
    train_toy("run", changes | {"analysis.per_decade": 1}, resume=True)  # it has ended
    assert steps_of(run) == [0, 1, 10, 12]


def test_a_run_with_nothing_of_step_0_is_analysed_again(capsys):
    run = train_toy("run", {"capture": "none", "analysis.nulls": []})
    journal = run.path / "analysis/1/fits.jsonl"  # as release 0.2.0 would have left it
    journal.write_bytes(journal.read_bytes().partition(b"\n")[2])
    assert "left out" not in rg("analyze", "run", *sets("analysis.metrics=[traps]")).stderr
    assert steps_of(run) == [4, 8, 12]


@pytest.mark.parametrize(
    ("start", "steps", "sampled"), [(0, [3, 6, 9, 11], [0, 6, 9, 11]), (9, range(10, 15), [12, 14])]
)
def test_a_recording_that_skips_steps_or_starts_late_is_analysed_again(start, steps, sampled):
    model, options = torch.nn.Linear(20, 24), {"every": 4, "nulls": [], "metrics": []}
    with rgcore.Recorder(
        model, "run", start=start, spectra=["weight-esd", "update-esd"], **options
    ) as recorder:
        for step in steps:
            model.weight.data = gaussian(24, 20, seed=step)
            recorder.step(step=step)
    run = rgcore.open_run("run")
    before = run.fits
    rg("analyze", "run", *sets("analysis.metrics=[weightwatcher]"))
    assert steps_of(run) == sampled and run.fits[before.columns].equals(before)


MIXED = {"per_decade": 1, "steps": [3], "bursts": [[7, 8]]}
FROM_5 = ["weight-esd", {"use": "update-esd", "lag": "from:5"}]


def assert_compares_with_step_5(run, matrix, weights_at):
    rows = run.fits.query("spectrum == 'update-esd'")
    assert list(rows.step) == [7, 8, 10, 12] and set(rows.step_before) == {5}
    for step in rows.step:
        expected = plain.weight_esd(weights_at(step).double() - weights_at(5).double())
        found = run.spectrum(matrix, "update-esd", step=step)
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_combined_samples_and_a_lag_from_a_chosen_step_live_resumed_and_afterwards():
    changes = QUICK | {"analysis": MIXED | {"spectra": FROM_5}}
    whole = train_toy("whole", changes)
    assert steps_of(whole) == [0, 1, 3, 7, 8, 10, 12]  # the spec's own every = 4 is replaced
    assert whole.captured_steps == [0, 1, 3, 5, 7, 8, 10, 12]
    assert_compares_with_step_5(whole, "fc2.weight", lambda at: whole.matrix("fc2.weight", at))

    unstored = changes | {"capture": "none"}  # so step 5 must come back from the checkpoint
    train_toy("parts", unstored | {"train.max_steps": 6})
    assert train_toy("parts", unstored, resume=True).fits.equals(whole.fits)

    later = train_toy("later", QUICK | {"capture.every": 1})
    samples = ("analysis.per_decade=1", "analysis.steps=[3]", "analysis.bursts=[[7,8]]")
    spectra = 'analysis.spectra=["weight-esd", {use="update-esd", lag="from:5"}]'
    rg("analyze", "later", *sets(*samples, spectra))
    assert later.fits.equals(whole.fits)
    rg("analyze", "later", *sets("analysis.steps=[9]"))  # one key replaces all three
    assert steps_of(later) == [0, 9, 12]
    uncaptured = sets("analysis.spectra.update-esd.lag=from:4")
    assert "did not capture" in refusal("analyze", "whole", *uncaptured)


def test_a_recorder_takes_them_too():
    model = torch.nn.Linear(20, 24)
    options = MIXED | {"spectra": FROM_5, "nulls": [], "metrics": []}
    with rgcore.Recorder(model, "run", **options) as recorder:
        for step in range(1, 13):
            model.weight.data = gaussian(24, 20, seed=step)
            recorder.step()
    run = rgcore.open_run("run")
    assert steps_of(run) == [0, 1, 3, 7, 8, 10, 12]
    assert_compares_with_step_5(run, "weight", lambda at: gaussian(24, 20, seed=at))


def test_an_inspection_compares_with_a_chosen_checkpoint():
    steps = (2, 5, 7, 8, 10, 12)
    files = [f"step-{step}.pt" for step in steps]
    for step, file in zip(steps, files, strict=True):
        torch.save({"w": gaussian(24, 20, seed=step)}, file)
    run = rgcore.inspect(files, spectra=FROM_5, nulls=[], metrics=[])
    assert_compares_with_step_5(run, "w", lambda at: gaussian(24, 20, seed=at))
    with pytest.raises(rgcore.InputError, match="needs a checkpoint of that step"):
        rgcore.inspect(files, spectra=[{"use": "update-esd", "lag": "from:6"}])


def test_mistakes(spec):
    for changes, cause in (
        (("analysis.every=3", "analysis.every_epochs=1"), "only one of every and every_epochs"),
        (("analysis.bursts=[[9,5]]",), "first <= last, not [9, 5]"),
        (("analysis.bursts=[[1,1000000000000]]",), "over 1,000,000 steps"),
        (("analysis.bursts=[5,9]",), "a list of 2"),
        (("analysis.spectra.core-flow.lag=from:20",), "the run ends at 20"),
        (("analysis.spectra.core-flow.lag=from:x",), '"from:100", not "from:x"'),
        (("analysis.steps=[-1]",), "at least 0"),
        (("analysis.steps=5",), "must be a list"),
        (("analysis.steps=[5]", "capture.every=2"), "does not store"),
    ):
        assert cause in refusal("check", spec, *sets(*changes))
    with pytest.raises(rgcore.InputError, match=r"analysis\.per_decade has no meaning"):
        rgcore.inspect({"w": gaussian(9, 12)}, per_decade=3)
