"""An inspection that was interrupted goes on where it stopped."""

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import rgcore
from rgcore.writing import inspection

MATRICES = 12


@pytest.fixture
def files():
    generator = torch.Generator().manual_seed(0)
    names = [f"step-{step}.safetensors" for step in (10, 20)]
    for name in names:
        weights = torch.randn(MATRICES, 24, 40, generator=generator)
        save_file({f"layer{i}.weight": x.clone() for i, x in enumerate(weights)}, name)
    return names


def interrupt(files, after, monkeypatch):
    add, done = inspection._Unfinished.add, []

    def add_and_stop(self, results):
        add(self, results)
        done.append(results)
        if len(done) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(inspection._Unfinished, "add", add_and_stop)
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
