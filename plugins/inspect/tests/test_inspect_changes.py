"""An inspection mixes no two saves, and names every checkpoint that it leaves out."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import gaussian

import rgcore
from rg_inspect.inspection import Inspection


def save(path, scale=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    weights = {"a.weight": scale * gaussian(16, 16), "b.weight": scale * gaussian(16, 16, seed=1)}
    if str(path).endswith(".safetensors"):
        save_file(weights, path)
    else:
        torch.save(weights, path)


@pytest.mark.parametrize("name", ["last.safetensors", "last.ckpt"])
@pytest.mark.parametrize("event", ["saved again", "removed"])
def test_a_checkpoint_that_changes_meanwhile_is_refused(name, event, monkeypatch):
    save(name)
    save(f"next/{name}", scale=100)
    write = Inspection.write

    def change_and_write(self):
        if event == "removed":
            os.remove(name)
        else:
            os.replace(f"next/{name}", name)
        write(self)

    monkeypatch.setattr(Inspection, "write", change_and_write)
    with pytest.raises(rgcore.InputError, match=f"{name} was {event} while"):
        rgcore.inspect(name, out="run")
    assert rgcore.open_run("run").fits.empty


def test_a_name_that_only_begins_like_the_optimizers_is_read(capsys):
    for name in ("optimized_100.pt", "optimized_200.pt", "optimizer_200.pt"):
        save(f"job/{name}")
    assert set(rgcore.inspect("job", nulls=[]).fits.step) == {100, 200}
    assert "not like weights: job/optimizer_200.pt" in capsys.readouterr().err


def test_folders_that_are_left_out_are_named(capsys):
    for name in ("checkpoint-1", "checkpoint-3", "best"):
        save(f"job/{name}/model.pt")
    Path("job/checkpoint-2").mkdir()
    Path("job/logs").mkdir()
    assert set(rgcore.inspect("job", nulls=[]).fits.step) == {1, 3}
    said = capsys.readouterr().err
    assert "job/checkpoint-2" in said and "job/best" in said and "logs" not in said


def test_the_one_checkpoint_inside_a_models_folder_is_named(capsys):
    save("job/model.safetensors")
    save("job/checkpoint-5/model.safetensors")
    rgcore.inspect("job", nulls=[])
    assert "is a model itself: job/checkpoint-5" in capsys.readouterr().err
