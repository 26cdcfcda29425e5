"""Folders in Hugging Face's layout, and the hub through a stand-in for its library."""

import fnmatch
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import rgcore
from rgcore import InputError


def scaled(state, factor):
    return {name: tensor * factor for name, tensor in state.items()}


def save_sharded(state, folder, name="model-0000{}-of-00002.safetensors"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    places = {key: name.format(at) for at, key in enumerate(state, 1)}
    for key, file in places.items():
        save_file({key: state[key]}, Path(folder, file))
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.fixture
def hub(monkeypatch):
    """Serves the folders remote/OWNER/NAME/REVISION, and lists the files that it gave."""
    fetched = []

    def snapshot_download(model, revision, allow_patterns):
        source, cache = (Path(top, model, revision or "main") for top in ("remote", "cache"))
        if not source.is_dir():
            raise OSError("404 Not Found\nand a page of advice")
        for file in source.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                cache.mkdir(parents=True, exist_ok=True)
                fetched.append(Path(shutil.copy(file, cache)).name)
        return str(cache)

    def list_repo_refs(model):
        refs = [SimpleNamespace(name=x.name) for x in sorted(Path("remote", model).iterdir())]
        return SimpleNamespace(branches=refs[:2], tags=refs[2:])

    library = SimpleNamespace(snapshot_download=snapshot_download, list_repo_refs=list_repo_refs)
    monkeypatch.setitem(sys.modules, "huggingface_hub", library)
    return fetched


def test_the_file_that_transformers_would_load_is_read(state, reader, holds):
    def opened():
        return reader("huggingface").open(Path("model"))

    Path("model").mkdir()
    torch.save(scaled(state, 2), "model/pytorch_model.bin")
    holds(opened(), scaled(state, 2))
    save_sharded(scaled(state, 3), "model")
    holds(opened(), scaled(state, 3))
    assert len(opened().files) == 3
    Path("model/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match="lacks 1 of its shards: model-00002"):
        opened()
    save_file(state, "model/model.safetensors")
    holds(opened(), state)
    save_file(scaled(state, 4), "model/other.safetensors")
    Path("model/config.json").write_text('{"transformers_weights": "other.safetensors"}')
    holds(opened(), scaled(state, 4))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
        ("[]", "needs a weight_map"),
        ('{"weight_map": {"w": 3}}', "needs a weight_map"),
        ('{"weight_map": {"w": "../m.safetensors"}}', "not a file in its folder"),
    ],
    ids=range(5),
)
def test_a_bad_index_is_named(text, words, state):
    save_sharded(state, "model")
    Path("model/model.safetensors.index.json").write_text(text)
    with pytest.raises(InputError, match=words):
        rgcore.inspect("model")


def test_numbered_parts_of_a_model_are_no_series(state, rows_equal):
    for folder in ("model", "model/2_Dense", "model/3_Dense"):
        save_sharded(scaled(state, len(folder)), folder)
    rows_equal("model", {0: scaled(state, 5)})


def test_trainers_log_becomes_metrics(state, reader):
    save_sharded(state, "model")
    history = [
        {"step": 2, "loss": 3.0, "learning_rate": 0.1, "grad_norm": 4.0, "note": "text"},
        {"step": 2, "eval_loss": 2.5, "eval_accuracy": 0.5, "eval_runtime": 9.0},
        {"step": 2, "train_loss": 99.0, "total_flos": 0},
    ]
    (file := Path("model/trainer_state.json")).write_text(
        json.dumps({"global_step": 2, "log_history": history})
    )
    found = reader("huggingface").open(Path("model"))
    row = {"train_loss": 3, "lr_model": 0.1, "grad_norm": 4, "val_loss": 2.5, "val_accuracy": 0.5}
    assert (found.step, found.metrics) == (2, [{"step": 2} | row]) and file in found.files
    for text in ("[]", '{"global_step": "2"}', '{"global_step": 2, "log_history": [3]}'):
        file.write_text(text)
        with pytest.raises(InputError, match=r"trainer_state\.json"):
            rgcore.inspect("model")


def test_the_hub_gives_what_the_index_names(hub, state, reader, holds):
    folder = "remote/lab/model/main"
    save_sharded(state, folder, "model.safetensors-0000{}-of-00002.safetensors")
    torch.save(scaled(state, 2), f"{folder}/pytorch_model.bin")
    Path(folder, "config.json").write_text('{"n": 1}')
    (found,) = reader("huggingface").fetch("lab/model")
    holds(found, state)
    assert (found.label, found.config["config.json"]) == ("lab/model", {"n": 1})
    assert "pytorch_model.bin" not in hub
    with pytest.raises(InputError, match=r"hub: 404 Not Found$"):
        rgcore.inspect("lab/other")


def test_an_adapter_on_the_hub(hub, state, reader, holds):
    (folder := Path("remote/lab/lora/main")).mkdir(parents=True)
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        rgcore.inspect("lab/lora")
    save_file(state, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 8}')
    (found,) = reader("huggingface").fetch("lab/lora")
    holds(found, state)
    assert found.config["adapter_config.json"] == {"r": 8}


def test_revisions_are_a_series(hub, state, rows_equal):
    states = {step: scaled(state, step) for step in (2, 1000, 512)}
    save_sharded(state, "remote/lab/m-70m/main")
    for step, weights in states.items():
        save_sharded(weights, f"remote/lab/m-70m/step{step}")
    rows_equal("lab/m-70m@step*", states)
    del states[2]
    rows_equal(["lab/m-70m@step512", "lab/m-70m@step1000"], states)
    with pytest.raises(InputError, match="It has: main, step1000"):
        rgcore.inspect("lab/m-70m@v*")
    with pytest.raises(InputError, match="order of steps"):
        rgcore.inspect("lab/m-70m@*")
