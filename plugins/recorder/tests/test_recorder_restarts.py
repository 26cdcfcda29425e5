"""What becomes of a recording when another launch comes to its folder."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from recorded_jobs import (
    Killed,
    aside,
    events,
    light_recorder,
    network,
    steps_of,
    take_step,
    train,
    trained,
)
from support import rg
from torch import nn

import rgcore
from rgcore.base.journal import Journal
from rgcore.sources.source import Measurement

pytestmark = pytest.mark.slow


def record(model, first, last, killed=False, rate=0.5, **options):
    with contextlib.suppress(Killed), light_recorder(model, **options) as recorder:
        for step in range(first, last + 1):
            recorder.step(step=step, loss=take_step(model, step, rate))
        if killed:
            raise Killed
    assert recorder.error is None
    return rgcore.open_run("run")


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_holds(run, last):
    """All of the first job, up to that step."""
    assert list(run.metrics.step) == list(range(1, last + 1))
    assert steps_of(run, "weight-esd")[:3] == [0, 4, 8]
    assert run.matrix("2.weight", 8).equal(trained(8)[2].weight)
    assert len(run.spectrum("2.weight", step=8)) == 17
    assert run.weights()["2.weight"].equal(trained(last)[2].weight)


@pytest.mark.parametrize("start", [None, 0])
@pytest.mark.parametrize("killed", [False, True])
def test_a_new_job_sets_the_old_recording_aside(start, killed, capsys):
    record(network(), 1, 10, killed)
    run = record(network(seed=1), 1, 3, start=start)
    (old,) = aside()
    assert_holds(old, 10)
    assert old.status == ("failed" if killed else "complete")
    assert list(run.metrics.step) == [1, 2, 3]
    assert run.matrix("2.weight", 0).equal(network(seed=1)[2].weight)
    assert str(old.path) in capsys.readouterr().err
    assert run.table("events").message.str.contains("set-aside/1").sum() == 1


def test_a_search_for_tables_finds_no_copy_until_it_has_a_report():
    record(network(), 1, 10)
    metrics = Path("run/metrics.csv").read_bytes()
    record(network(seed=1), 1, 2)
    assert list(Path().rglob("summary.csv")) == [Path("run/summary.csv")]
    rg("report", "run/set-aside/1")
    assert Path("run/set-aside/1/metrics.csv").read_bytes() == metrics


@pytest.mark.parametrize("options", [{}, {"start": 4}, {"start": 0}])
def test_a_job_that_takes_no_step_changes_nothing(options):
    record(network(), 1, 10)
    before = contents("run")
    with pytest.raises(Killed), light_recorder(network(seed=1), **options) as recorder:
        recorder.log(val_loss=1.0)
        recorder.commit()
        raise Killed
    light_recorder(network(seed=1), **options).close()
    assert contents("run") == before


@pytest.mark.parametrize("step", [8, 6, 12])  # a sampled step, another, and one beyond the end
@pytest.mark.parametrize("is_stated", [True, False])
def test_an_unrelated_model_is_not_spliced_on(step, is_stated):
    record(network(), 1, 10, killed=True)
    run = record(network(seed=1), step + 1, 13, start=step if is_stated else None)
    assert list(run.metrics.step) == list(range(step + 1, 14))
    assert min(run.captured_steps) >= step
    assert_holds(*aside(), 10)


def test_the_digest_tells_apart_two_jobs_from_one_initialisation():
    record(network(), 1, 10, killed=True)
    other = network()
    for step in range(1, 9):
        take_step(other, step, rate=0.4)
    assert list(record(other, 9, 10).metrics.step) == [9, 10]


def test_a_model_with_other_matrices_begins_anew():
    record(network(), 1, 10)
    grown = trained(10).append(nn.Linear(15, 15))
    assert list(record(grown, 11, 12, start=10).metrics.step) == [11, 12]
    assert_holds(*aside(), 10)


@pytest.mark.parametrize("change", ["bfloat16", "rounding", "matrices"])
def test_a_job_is_known_despite(change):
    record(network(), 1, 8, killed=True)
    model = trained(8)
    options = {}
    if change == "bfloat16":
        model.bfloat16().float()
    elif change == "rounding":
        model[2].weight.data = model[2].weight.data * 3 / 3
    else:
        options["matrices"] = ["0.weight", "2.weight"]
    run = record(model, 9, 10, start=8, **options)
    assert list(run.metrics.step) == list(range(1, 11))
    assert not aside()


@pytest.mark.parametrize("killed", [False, True])
def test_a_branch_keeps_the_later_steps(killed):
    record(network(), 1, 10, killed)
    run = record(trained(4), 5, 12, rate=0.4)
    assert list(run.metrics.step) == list(range(1, 13))
    assert events(run) == ["set-aside"]
    assert_holds(*aside(), 10)
    shared = Path("run/captures/2.weight/c.4.0.0")
    assert shared.samefile("run/set-aside/1/captures/2.weight/c.4.0.0")


@pytest.mark.parametrize(
    ("checkpoint", "killed", "rate", "copies"),
    [
        (4, True, 0.5, 0),
        (6, True, 0.50001, 0),  # as on a GPU, which never gives the same bits
        (0, False, 0.5, 0),
        (4, False, 0.50001, 1),
    ],
)
def test_steps_that_are_merely_redone_leave_no_copy(checkpoint, killed, rate, copies):
    record(network(), 1, 10, killed)
    run = record(trained(checkpoint), checkpoint + 1, 10, rate=rate)
    assert len(aside()) == events(run).count("set-aside") == copies
    assert Path("run/set-aside").exists() == bool(copies)


def test_a_job_that_skips_past_a_finished_recording_leaves_its_final_weights():
    record(network(), 1, 10)
    record(trained(14), 15, 18, killed=True)
    run = record(trained(16), 17, 18)
    assert list(run.metrics.step) == [*range(1, 11), *range(15, 19)]
    assert_holds(*aside(), 10)


def test_a_copy_that_the_user_has_touched_stays():
    record(network(), 1, 10, killed=True)
    record(trained(4), 5, 6, killed=True)
    Path("run/set-aside/1/notes.txt").write_text("mine")
    record(trained(6), 7, 12)
    assert_holds(*aside(), 10)


def test_a_count_that_starts_again_keeps_every_epoch(monkeypatch):
    monkeypatch.setattr("rg_recorder.set_aside.MAX_FALSE_STARTS", 1)
    model = network()
    losses = []
    for _ in range(2):  # launches
        with contextlib.suppress(Killed), light_recorder(model) as recorder:
            for _ in range(2):  # epochs
                for step in range(1, 6):
                    losses.append(float(take_step(model, step)))
                    recorder.step(step=step, loss=losses[-1])
            raise Killed
    record(model, 1, 5, killed=True)
    assert [loss for run in aside() for loss in run.metrics.loss] == losses
    assert 0 not in aside()[1].captured_steps  # the first epoch's start is not the second's


def test_a_step_that_is_counted_twice_is_said_once_and_not_copied():
    with light_recorder(network()) as recorder:
        for step in (1, 2, 2, 3, 3):
            recorder.step(step=step, loss=1.0)
    assert events(rgcore.open_run("run")).count("repeated-step") == 1
    assert not aside()


@pytest.mark.parametrize(
    ("model", "killed", "last", "is_doubted"),
    [
        (lambda: trained(8), True, 11, False),  # its digest gives the step
        (lambda: network(seed=1), True, 3, False),
        (network, True, 3, False),
        (lambda: trained(9), True, 13, True),  # which was not sampled
        (lambda: trained(9), False, 3, True),  # and which is surely not the last, 10
    ],
)
def test_a_job_that_gives_no_step(model, killed, last, is_doubted):
    record(network(), 1, 10, killed)
    model = model()
    with light_recorder(model) as recorder:
        for step in range(3):
            recorder.step(loss=take_step(model, step))
    run = rgcore.open_run("run")
    assert recorder.steps == run.metrics.step.iloc[-1] == last
    assert ("restart" in events(run)) == is_doubted


def test_a_kill_leaves_rows_that_the_copy_has_too():
    with light_recorder(model := network(), out="live") as recorder:
        train(recorder, model, 1, 10)
        shutil.copytree("live", "run")
    record(network(seed=1), 1, 2)
    (old,) = aside()
    assert old.status == "interrupted"
    assert list(old.metrics.step) == list(range(1, 11))


def test_captures_on_another_disk_stay_there():
    Path("disk").mkdir()
    Path("run").mkdir()
    Path("run/captures").symlink_to(Path("disk").absolute())
    record(network(), 1, 10, killed=True)
    record(trained(4), 5, 10, killed=True)
    assert not Path("disk/.set-aside").exists()
    record(network(seed=1), 1, 2)
    Path("run").rename("moved")
    (old,) = aside("moved")
    assert_holds(old, 10)
    assert (old.path / "captures").resolve().is_relative_to(Path("disk").resolve())


def test_nothing_is_set_aside_through_a_link():
    record(network(), 1, 10)
    Path("outside/.staged").mkdir(parents=True)
    Path("run/set-aside").symlink_to(Path("outside").absolute())
    with light_recorder(model := network(seed=1)) as recorder:
        train(recorder, model, 1, 2)
    assert "is a link" in recorder.error
    assert os.listdir("outside") == [".staged"]
    assert_holds(rgcore.open_run("run"), 10)


def test_a_file_system_without_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    record(network(), 1, 10)
    monkeypatch.setattr(os, "link", refuse)
    record(network(seed=1), 1, 2)
    assert_holds(*aside(), 10)


@pytest.mark.parametrize(
    "place",
    [
        "rg_recorder.set_aside.open_sink",
        "rg_recorder.set_aside.write_json",
        "rgcore.writing.writer.forget_captures",
        "rgcore.store.folder.RunFolder.remove_analysis",
        "rg_recorder.retention.Retention.list_copies",
    ],
)
def test_a_kill_or_a_full_disk_while_setting_aside_loses_nothing(place, monkeypatch):
    def fail(*_):
        if not Path("killed").exists():
            shutil.copytree("run", "killed", ignore=shutil.ignore_patterns(".writer.*"))
        raise OSError(errno.ENOSPC, "No space left on device")

    record(network(), 1, 10)
    model = network(seed=1)
    with monkeypatch.context() as patch, light_recorder(model) as recorder:
        patch.setattr(place, fail)
        train(recorder, model, 1, 2)
    assert "No space" in recorder.error
    for out in ("run", "killed"):
        record(network(seed=1), 1, 2, out=out)
        assert list(rgcore.open_run(out).metrics.step) == [1, 2]
        assert_holds(aside(out)[0], 10)
        assert not Path(out, "set-aside/.staged").exists()


@pytest.mark.parametrize(("seed", "checkpoint", "first"), [(0, 8, 1), (0, 6, 1), (1, 8, 9)])
def test_a_recording_with_bare_digests_as_in_release_0_3(seed, checkpoint, first):
    record(network(), 1, 10, killed=True)
    digests = Journal(Path("run/digests.jsonl"))
    lines = [{"step": line["step"], "digest": line["digest"]} for line in digests]
    digests.forget_after(-1)
    digests.append(*lines)
    run = record(trained(checkpoint, seed), checkpoint + 1, 12, start=checkpoint)
    assert list(run.metrics.step) == list(range(first, 13))
    assert len(aside()) == seed


def test_a_layer_that_is_added_is_listed():
    with light_recorder(model := network()) as recorder:
        train(recorder, model, 1, 2)
        model.append(nn.Linear(15, 15))
        train(recorder, model, 3, 9)
    run = rgcore.open_run("run")
    added = run.skipped[run.skipped.reason.str.contains("added")]
    assert added[["step", "tensor"]].values.tolist() == [[4, "4.weight"]]
    assert events(run).count("added") == 1


def test_a_matrix_that_the_jobs_gpu_has_no_room_for_goes_to_the_cpu(monkeypatch):
    gpu = torch.device("cuda", 0)
    devices = {}
    measure = Measurement.samples

    def spy(each, device):
        devices.setdefault(each.matrix.name, set()).add(device.type)
        return measure(each, torch.device("cpu"))

    record(network(), 1, 8, out="run", matrices="*")
    monkeypatch.setattr(Measurement, "samples", spy)
    monkeypatch.setattr("rgcore.kernels.devices.analysis_gpus", lambda *_: [gpu])
    monkeypatch.setattr("rgcore.kernels.devices.load_linear_algebra", lambda _: None)
    # Room for two matrices of 450 entries, part of it in torch's cache. 0.weight has 500.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * 48 * 400, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10**6 + 2 * 48 * 50)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10**6)
    record(network(), 1, 8, out="tight", matrices="*")
    tight = rgcore.open_run("tight")
    assert devices == {"0.weight": {"cpu"}, "2.weight": {"cuda"}, "3.weight": {"cuda"}}
    assert events(tight).count("gpu-memory") == 1
    assert tight.fits.equals(rgcore.open_run("run").fits)


@pytest.mark.parametrize(("rate", "last", "copies"), [(0.1, 4, 0), (0.2, 4, 1), (0.2, 6, 1)])
def test_a_job_that_trains_no_matrix_is_told_by_its_final_weights(rate, last, copies):
    def train_a_bias(rate, last):
        model = network()
        model.shift = nn.Parameter(torch.zeros(3))
        with light_recorder(model) as recorder:
            for step in range(1, last + 1):
                model.shift.data += rate
                recorder.step(step=step)

    train_a_bias(0.1, 4)
    train_a_bias(rate, last)
    assert len(aside()) == copies
    for old in aside():
        assert old.weights()["shift"].tolist() == pytest.approx([0.4] * 3)


def drop_the_entries():
    """Leave bare digests, as release 0.3.0 wrote them."""
    journal = Journal(Path("run/digests.jsonl"))
    lines = [{"step": line["step"], "digest": line["digest"]} for line in journal]
    journal.forget_after(-1)
    journal.append(*lines)


@pytest.mark.parametrize("checkpoint", [6, 8])
@pytest.mark.parametrize("seed", [0, 1])
def test_the_captures_tell_the_job_where_the_digests_are_bare(seed, checkpoint):
    record(network(), 1, 10, killed=True, matrices="*")
    drop_the_entries()
    run = record(trained(checkpoint, seed), checkpoint + 1, 12, matrices="*")
    assert run.metrics.step[0] == (1 if seed == 0 else checkpoint + 1)
    assert "restart" not in events(run)


def test_a_doubtful_job_that_begins_at_the_end_leaves_the_final_weights():
    record(network(), 1, 10, capture="none")
    drop_the_entries()
    record(network(seed=1), 11, 13, capture="none")
    (old,) = aside()
    assert old.weights()["2.weight"].equal(trained(10)[2].weight)
