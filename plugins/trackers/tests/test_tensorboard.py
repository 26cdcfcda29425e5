import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rgcore
import rgcore.testing
from rgcore.testing import toy

loading = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
reading = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")

TABLE = {
    "data": "toy",
    "model": "toy",
    "optimizer": "sgd",
    "trackers": ["tensorboard"],
    "train": {"steps": 9, "eval_every": 2, "device": "cpu"},
    "analysis": {"every": 3, "matrices": ["fc2.weight"], "nulls": []},
}


def train(out, changes=None, **choices):
    return rgcore.run(TABLE, out, changes, plugins={"toy": toy}, **choices)


def event_files(folder):
    return sorted(Path(folder).glob("*tfevents*"))


def points(folder):
    """All that the files hold, with nothing hidden."""
    loaders = (loading.LegacyEventFileLoader(str(file)) for file in event_files(folder))
    events = [event for loader in loaders for event in loader.Load()]
    return [(x.tag, event.step, x.simple_value) for event in events for x in event.summary.value]


def assert_shows(run, found):
    fits = run.fits.set_index("step")
    wanted = {name: column.dropna() for name, column in run.metrics.set_index("step").items()}
    wanted |= {f"weight-esd.{x}/fc2.weight": fits[x] for x in ("alpha", "ks", "effective_rank")}
    for name, column in wanted.items():
        ours = [(step, value) for tag, step, value in found if tag == name]
        assert ours == [(step, np.float32(value)) for step, value in column.items()], name


def test_keeps_the_contract():
    rgcore.testing.check("tracker", "tensorboard", read=points)


def test_a_resumed_run_has_each_point_once_for_a_tensorboard_that_keeps_running(tmp_path):
    train(tmp_path, {"train.max_steps": 5})  # step 5 has rows only while it is the last
    live = reading.EventAccumulator(str(tmp_path), tensor_size_guidance={"scalars": 0}).Reload()
    assert [event.step for event in live.Tensors("val_loss")] == [0, 2, 4, 5]
    began = live.Tensors("val_loss")[0].wall_time
    run = train(tmp_path, resume=True)
    assert list(run.fits.step) == [0, 3, 6, 9]
    assert_shows(run, points(tmp_path))
    shown = [
        (tag, event.step, event.tensor_proto.float_val[0])
        for tag in live.Reload().Tags()["tensors"]
        for event in live.Tensors(tag)
    ]
    assert_shows(run, shown)
    assert live.Tensors("val_loss")[0].wall_time == began


def test_what_a_kill_has_torn_off_is_sent_again(tmp_path):
    train(tmp_path, {"train.max_steps": 6})
    (file,) = event_files(tmp_path)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])
    assert_shows(train(tmp_path, resume=True), points(tmp_path))


def test_overwriting_removes_only_its_own_event_file(tmp_path):
    train(tmp_path, {"train.max_steps": 2})
    theirs = shutil.copy(event_files(tmp_path)[0], tmp_path / "events.out.tfevents.1.rg")
    data = theirs.read_bytes()
    train(tmp_path, {"train.max_steps": 3}, resume=True)
    train(tmp_path, {"train.max_steps": 1, "trackers": []}, overwrite=True)
    assert event_files(tmp_path) == [theirs] and theirs.read_bytes() == data


def test_a_recorder_that_is_wound_back(tmp_path):
    torch.manual_seed(0)
    options = {"every": 2, "spectra": "weight-esd", "nulls": [], "trackers": "tensorboard"}
    model = torch.nn.ModuleDict({"fc2": torch.nn.Linear(20, 24)})
    with rgcore.Recorder(model, tmp_path, **options) as recorder:
        for count, step in enumerate([1, 2, 3, 4, 5, 6, 7, 3, 4, 5]):
            torch.nn.init.normal_(model["fc2"].weight)
            recorder.step(step=step, loss=count)
    run = rgcore.open_run(tmp_path)
    assert list(run.metrics.loss) == [0, 1, 7, 8, 9]
    assert_shows(run, points(tmp_path))


def test_an_inspection(tmp_path):
    draws = torch.randn(2, 30, 40, generator=torch.Generator().manual_seed(0))
    series = [{"<b>w</b>": draws[0]}, {"<b>w</b>": draws[0] + draws[1] / 9}]
    run = rgcore.inspect(*series, out=tmp_path, trackers="tensorboard", nulls=[])
    alphas = {
        (f"{x.spectrum}.alpha/<b>w</b>", x.step, np.float32(x.alpha)) for x in run.fits.itertuples()
    }
    assert len(alphas) == 4 and alphas <= set(points(tmp_path))


@pytest.mark.parametrize("library", ["tensorboard", "wandb"])
def test_a_missing_library_is_said_before_any_work(tmp_path, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(rgcore.InputError, match=f"pip install {library}"):
        train(tmp_path / "run", {"trackers": [library]})
    assert not (tmp_path / "run").exists()
