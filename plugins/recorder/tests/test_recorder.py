"""Restarts, the job's own steps, failures and defaults, on one rank."""

import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import plain_spectra as plain
import pytest
import torch
from recorded_jobs import CHEAP, assert_same, events, network, steps_of, take_step, train, trained
from support import rg, train_toy
from torch import nn

import rgcore
from rg_inspect.layouts import Layouts
from rg_inspect.modules import live_checkpoint
from rg_recorder.defaults import choose_settings
from rgcore.base.journal import Journal
from rgcore.plugin.registry import Registry
from rgcore.sources.source import Measurement

OPTIONS = CHEAP | {"every": 4, "matrices": "2.weight", "spectra": ["weight-esd", "update-esd"]}


def recorder(model, out="run", **options):
    return rgcore.Recorder(model, out, **OPTIONS | options)


def whole_run(last=10, **options):
    with recorder(model := network(), "whole", **options) as recording:
        train(recording, model, 1, last)


def killed_after(last, **options):
    """A copy of a live folder is what a kill would leave."""
    with recorder(model := network(), "live", resume=True, **options) as recording:
        train(recording, model, 1, last)
        shutil.copytree("live", "run")
    assert rgcore.open_run("run").status == "crashed"


@pytest.mark.parametrize(
    ("checkpoint", "killed", "options"),
    [
        (7, 9, {"capture": "none"}),  # the next step is sampled, and only the model has step 7
        (6, 6, {}),  # rows 4 to 6 have not reached the log
        (0, 5, {}),
        (7, 9, {"spectra": [{"use": "update-esd", "lag": 3}, {"use": "log-flow", "lag": "start"}]}),
    ],
)
def test_a_restarted_job_leaves_what_an_unbroken_one_does(checkpoint, killed, options):
    whole_run(**options)
    killed_after(killed, **options)
    with recorder(model := trained(checkpoint), resume=True, **options) as recording:
        train(recording, model, checkpoint + 1, 10)
    assert_same("run", "whole")
    assert list(rgcore.open_run("run").metrics.step) == list(range(1, 11))


@pytest.mark.parametrize(("capture", "updates"), [("tensorstore", [4, 8]), ("none", [4])])
def test_weights_from_before_the_checkpoint_was_loaded_are_never_compared(capture, updates):
    killed_after(9, capture=capture)
    with recorder(model := network(), resume=True, capture=capture) as recording:
        model.load_state_dict(trained(7).state_dict())
        train(recording, model, 8, 8)
    run = rgcore.open_run("run")
    assert steps_of(run, "update-esd") == updates and steps_of(run, "weight-esd") == [0, 4, 8]
    after, before = (trained(updates[-1] - lag)[2].weight.detach().double() for lag in (0, 1))
    right = plain.weight_esd(after - before)[-5:]
    np.testing.assert_allclose(run.spectrum("2.weight", "update-esd")[-5:], right, rtol=1e-6)
    assert ("no-earlier-step" in events(run)) == (capture == "none")


def test_a_job_can_roll_back_and_a_finished_one_can_be_extended():
    whole_run()
    with recorder(model := network()) as recording:
        train(recording, model, 1, 9)
        model.load_state_dict(trained(3).state_dict())
        train(recording, model, 4, 7)
    assert steps_of(rgcore.open_run("run"), "weight-esd") == [0, 4, 7]
    assert recorder(model, resume=True).close().weights()["2.weight"].equal(model[2].weight)
    with recorder(model, resume=True) as recording:
        assert recording.steps == 7
        for step in (8, 9, 10):
            recording.step(loss=take_step(model, step))
    assert_same("run", "whole")


def test_a_resumed_job_can_add_to_the_row_that_it_starts_from():
    killed_after(9)
    with recorder(trained(4), resume=True, start=4) as recording:
        recording.log(val_loss=2.0)
    metrics = rgcore.open_run("run").metrics
    assert list(metrics.step) == [1, 2, 3, 4] and metrics.loss.notna().all()
    assert metrics.val_loss.iloc[-1] == 2


@pytest.mark.parametrize(("last_step", "updates"), [(None, [4]), (6, [4, 6])])
def test_the_last_step_is_sampled(last_step, updates):
    whole_run(6, last_step=last_step)
    run = rgcore.open_run("whole")
    assert steps_of(run, "weight-esd") == [0, 4, 6] and steps_of(run, "update-esd") == updates
    right = plain.weight_esd(trained(6)[2].weight.detach())
    np.testing.assert_allclose(run.spectrum("2.weight", step=6), right, rtol=1e-6)
    fits = run.fits
    rg("analyze", "whole")
    assert run.fits.equals(fits)


def test_a_count_that_starts_late_or_jumps():
    with recorder(network()) as recording:
        for step in (501, 502, np.int64(505), torch.tensor(506), 507.0):
            recording.step(step=step, loss=1.0)
    run = rgcore.open_run("run")
    assert list(run.metrics.step) == [501, 502, 505, 506, 507]
    assert steps_of(run, "weight-esd") == [505, 507] and 0 not in run.captured_steps
    rg("analyze", "run")
    assert steps_of(run, "weight-esd") == [505, 507]


def test_changed_settings_are_applied_to_the_earlier_steps_too():
    whole_run(spectra=["log-flow"], last_step=10)
    killed_after(6)
    with recorder(model := trained(5), resume=True, spectra=["log-flow"], last_step=10) as again:
        train(again, model, 6, 10)
    assert_same("run", "whole")


def test_bad_arguments_raise_at_once_and_change_nothing():
    whole_run(4)
    train_toy("training", {"train.steps": 1})
    Path("file").touch()
    before = Path("whole/manifest.json").read_bytes()
    for out, options, cause in (
        ("whole", {}, "resume=True"),
        ("whole", {"resume": True, "overwrite": True}, "cannot go with"),
        ("whole", {"resume": True, "seed": 1}, "seed: was 1337"),
        ("training", {"resume": True}, "not a recording"),
        ("file/run", {}, "Not a directory"),
        ("run", {"last_step": 2.5}, "whole number"),
        ("run", {"optimizer": "adamw"}, "must be an optimizer"),
        ("run", {"trackers": ["tensorbord"]}, "tensorbord"),
    ):
        with pytest.raises(rgcore.InputError, match=cause):
            recorder(network(), out, **options)
    assert Path("whole/manifest.json").read_bytes() == before and not Path("run").exists()
    with recorder(network()) as recording:
        for bad in (-1, 1.5, "3", True, float("nan")):
            with pytest.raises(rgcore.InputError, match="whole number"):
                recording.step(step=bad)
        assert recording.steps == 0


def test_a_full_disk_stops_the_recording_and_not_the_job(monkeypatch, capsys):
    def tear(journal, *records, sync=True):
        with journal.path.open("ab") as file:
            file.write(b'{"step":')
        raise OSError(errno.ENOSPC, "No space left on device")

    whole_run()
    with recorder(model := network()) as recording, monkeypatch.context() as patch:
        train(recording, model, 1, 5)
        patch.setattr(Journal, "append", tear)
        train(recording, model, 6, 10)
    assert recording.steps == 10 and "No space" in recording.error
    assert capsys.readouterr().err.count("and the job goes on") == 1
    assert rgcore.open_run("run").status == "failed"
    with recorder(model := trained(5), resume=True) as recording:
        train(recording, model, 6, 10)
    fits, right = (rgcore.open_run(out).fits for out in ("run", "whole"))
    assert fits.equals(right) and len(rgcore.open_run("run").metrics) == 10


def test_a_disk_that_is_full_from_the_start(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", "run")

    monkeypatch.setattr(Path, "mkdir", refuse)
    with recorder(model := network()) as recording:
        train(recording, model, 1, 4)
    assert recording.steps == 4 and "No space" in recording.error


def test_lesser_failures_cost_only_their_own_part(monkeypatch):
    def refuse(*_):
        raise MemoryError

    with recorder(model := network()) as recording:
        with monkeypatch.context() as patch:
            patch.setattr(Measurement, "samples", refuse)
            patch.setattr("_rg_bundled.rg_zarr_sink.sink.ZarrSink.append", refuse)
            train(recording, model, 1, 4)
        train(recording, model, 5, 8)
    run = rgcore.open_run("run")
    assert (run.status, run.captured_steps, recording.error) == ("complete", [0], None)
    assert set(run.fits.step[run.fits.status == "error"]) == {4} and 8 in set(run.fits.step)


def test_a_step_that_is_not_sampled_reads_no_weights(monkeypatch):
    with recorder(network(), every=1000) as recording, monkeypatch.context() as patch:
        patch.setattr("rgcore.writing.observer.Observer.copy_matrices", None)
        for _ in range(300):
            recording.step(loss=1.0)
        assert recording.error is None
    assert list(rgcore.open_run("run").metrics.step) == list(range(1, 301))


def test_what_the_defaults_leave_out_is_listed(monkeypatch):
    monkeypatch.setattr("rg_recorder.defaults.LARGE_TABLE", 1000)
    monkeypatch.setattr("rg_recorder.defaults.MAX_WORK_WITH_FLOWS", 1000)
    model = nn.Sequential(nn.Embedding(200, 12), nn.Linear(12, 12), nn.Linear(12, 200))
    run = rgcore.Recorder(model, "run").close()
    reasons = run.skipped.set_index("tensor").reason
    assert set(run.fits.matrix) == {"1.weight"} and "log-flow" in run.table("events").message[1]
    assert all('matrices="*"' in reasons[name] for name in ("0.weight", "2.weight"))
    assert json.loads(Path("run/manifest.json").read_text())["spec"]["capture"]["matrices"] == [
        "1.weight"
    ]
    assert rgcore.Recorder(model, "all", matrices="*").close().fits.matrix.nunique() == 3


@pytest.mark.parametrize(
    ("width", "blocks", "flows"),
    [(128, range(32), True), (1024, range(32), False), (4096, [0, 10, 21, 31], False)],
)
def test_the_defaults_follow_the_size(width, blocks, flows):
    def layer():  # of that shape, in the memory of one number
        made = nn.Linear(1, 1, bias=False)
        made.weight = nn.Parameter(torch.zeros(1).expand(width, 4 * width))
        return nn.ModuleDict({"fc": made})

    model, registry = nn.Sequential(*(layer() for _ in range(32))), Registry.discover()
    (found,) = Layouts(registry).find([live_checkpoint(model)])
    options = SimpleNamespace(
        model=model, analysis={}, capture="none", trackers=(), seed=0, probe=None
    )
    settings = choose_settings(options, registry, found, 1)
    kept = [matrix.block for name, matrix in found.matrices.items() if name not in settings.skipped]
    assert kept == list(blocks)
    assert ("log-flow" in [each.label for each in settings.spec.analysis.spectra]) == flows
    assert settings.spec.analysis.steps[7:12] == (80, 90, 100, 200, 300)


@pytest.mark.slow
def test_a_tracker_holds_each_step_once_after_a_restart():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    killed_after(9, trackers="tensorboard")
    with recorder(model := trained(7), resume=True, trackers=["tensorboard"]) as recording:
        train(recording, model, 8, 10)
    points = {}
    for folder in {file.parent for file in Path("run").rglob("*tfevents*")}:
        (shown := EventAccumulator(str(folder))).Reload()
        points |= {tag: [x.step for x in shown.Scalars(tag)] for tag in shown.Tags()["scalars"]}
    assert points["loss"] == list(range(1, 11))
    assert points["weight-esd.alpha/2.weight"] == [0, 4, 8, 10]


def test_a_recording_that_could_not_begin_gives_a_run_that_says_why(monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "mkdir", full)
    recorder = rgcore.Recorder(network(), "run", **CHEAP)
    recorder.step(loss=1)
    run = recorder.close()
    assert run.status == "failed" and "No space left" in recorder.error
    for read in (lambda: run.fits, lambda: run.manifest, lambda: run.captured_steps, run.weights):
        with pytest.raises(rgcore.RgError, match=r"Nothing was recorded.*No space left"):
            read()
