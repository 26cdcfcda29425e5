"""An inspection that was interrupted goes on where it stopped."""

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import rgcore
from rgcore.writing import source_analysis

MATRICES = 12

pytestmark = pytest.mark.slow


@pytest.fixture
def files():
    generator = torch.Generator().manual_seed(0)
    names = [f"step-{step}.safetensors" for step in (10, 20)]
    for name in names:
        weights = torch.randn(MATRICES, 24, 40, generator=generator)
        save_file({f"layer{i}.weight": x.clone() for i, x in enumerate(weights)}, name)
    return names


def interrupt(files, after, monkeypatch):
    add, done = source_analysis._SavedMatrices.add, []

    def add_and_stop(self, step, results):
        add(self, step, results)
        done.append(results)
        if len(done) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(source_analysis._SavedMatrices, "add", add_and_stop)
        rgcore.inspect(files, out="broken")


@pytest.mark.parametrize("after", [5, MATRICES + 5])
def test_it_ends_as_an_unbroken_one_without_repeating_work(files, after, monkeypatch, capsys):
    whole = rgcore.inspect(files, out="whole")
    interrupt(files, after, monkeypatch)
    capsys.readouterr()
    resumed = rgcore.inspect(files, out="broken")
    assert f"{2 * MATRICES - after} matrices to go" in capsys.readouterr().err
    assert resumed.status == "complete" and resumed.fits.overlap_left.notna().any()
    for table in ("fits", "summary"):
        pd.testing.assert_frame_equal(getattr(resumed, table), getattr(whole, table))


def test_it_does_not_go_on_with_other_weights(files, monkeypatch):
    interrupt(files, 5, monkeypatch)
    save_file({"layer0.weight": torch.randn(24, 40)}, files[0])
    with pytest.raises(rgcore.InputError, match="--overwrite"):
        rgcore.inspect(files, out="broken")


@pytest.mark.parametrize("at_first", [1, 2])
def test_it_takes_in_a_checkpoint_that_the_job_has_added_since(
    files, at_first, monkeypatch, capsys
):
    interrupt(files[:at_first], at_first * MATRICES - 7, monkeypatch)
    save_file({name: 2 * x for name, x in load_file(files[0]).items()}, "step-30.safetensors")
    series = [*files, "step-30.safetensors"]
    whole = rgcore.inspect(series, out="whole")
    resumed = rgcore.inspect(series, out="broken")
    assert (f"{MATRICES + 7} matrices to go" in capsys.readouterr().err) == (at_first == 2)
    assert (resumed.status, resumed.manifest["sources"]) == ("complete", series)
    pd.testing.assert_frame_equal(resumed.fits, whole.fits)


def test_resume_extends_a_finished_one_but_only_with_the_same_settings(files):
    rgcore.inspect(files, out="run", nulls=[])
    save_file(load_file(files[0]), "step-30.safetensors")
    series = [*files, "step-30.safetensors"]
    with pytest.raises(rgcore.InputError, match="Add the new checkpoints"):
        rgcore.inspect(series, out="run", nulls=[])
    with pytest.raises(rgcore.InputError, match="other files or settings"):
        rgcore.inspect(series, out="run", resume=True)
    extended = rgcore.inspect(series, out="run", nulls=[], resume=True)
    pd.testing.assert_frame_equal(extended.fits, rgcore.inspect(series, nulls=[]).fits)
