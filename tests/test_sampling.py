"""Which steps are sampled, what that stores, and how they are pooled."""

import numpy as np
import plain_spectra as plain
import pytest
import torch
from kills import fingerprint
from support import gaussian, refusal, rg, rg_json, sets, train_toy

import rgcore
from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.sampling import Listed, Sampling
from rgcore.plugin.registry import Registry
from rgcore.spec.keywords import analysis_spec

SPECTRA = ["weight-esd", {"use": "update-esd", "lag": 2}, "gradient-esd"]
QUICK = {"analysis.nulls": [], "analysis.metrics": []}


def steps_of(run, spectrum="weight-esd"):
    return list(run.fits.query("spectrum == @spectrum").step)


def test_log_spaced_steps():
    assert list(Listed.log_spaced(3).steps(1000)) == [1, 2, 5, 10, 22, 46, 100, 215, 464, 1000]
    steps = Listed.log_spaced(10)
    assert steps.count(10**9) - steps.count(10**8) == 10 and steps.due(10**9)


@pytest.mark.parametrize(
    ("choice", "sampled"),
    [
        ({"per_decade": 2}, [0, 1, 3, 10, 32, 40]),
        ({"steps": [30, 0, 7, 7, 99]}, [0, 7, 30, 40]),
        ({"steps": []}, [0, 40]),
        ({"every": 20}, [0, 20, 40]),
    ],
)
def test_what_is_sampled_and_needed(choice, sampled):
    settings = analysis_spec(choice | {"spectra": SPECTRA}, 0, Registry.discover()).analysis
    sampling = Sampling.of(Pipeline(settings, 0), 40, None)
    assert list(sampling.steps(40)) == list(filter(sampling.samples, range(41))) == sampled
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


def test_mistakes(spec):
    for changes, cause in (
        (("analysis.per_decade=3", "analysis.steps=[1]"), "only one of per_decade and steps"),
        (("analysis.steps=[-1]",), "at least 0"),
        (("analysis.steps=5",), "must be a list"),
        (("analysis.steps=[5]", "capture.every=2"), "does not store"),
    ):
        assert cause in refusal("check", spec, *sets(*changes))
    with pytest.raises(rgcore.InputError, match=r"analysis\.per_decade has no meaning"):
        rgcore.inspect({"w": gaussian(9, 12)}, per_decade=3)
