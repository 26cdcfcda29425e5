"""Training checkpoints: the tensors are read, nothing is hidden, and no code runs."""

import argparse
import collections
import copyreg
import datetime
import enum
import os
import pickle
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rgcore
from rgcore import InputError


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Scaled(torch.Tensor):
    """Its entries would mean nothing without its scale."""


class Box:
    def __init__(self, **contents):
        vars(self).update(contents)


class Mode(enum.Enum):
    TRAIN = 1


@pytest.fixture
def reopened(reader):
    def save_and_open(state, **how):
        torch.save(state, "m.pt", **how)
        return reader("torch").open(Path("m.pt"))

    return save_and_open


def problems(checkpoint):
    return {name: x.problem for name, x in checkpoint.tensors.items() if x.problem}


def archive_of(pickled):
    with zipfile.ZipFile(path := Path("made.pt"), "w") as archive:
        archive.writestr("made/data.pkl", pickled)
    return path


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_extras_are_passed_over_and_none_runs(protocol, is_zip, state, reopened, holds):
    extras = [argparse.Namespace(step=9), np.float64(0.9), Path("data"), Payload(), Mode.TRAIN]
    extras += [datetime.datetime.now(), {1, 2}, collections.deque([1]), random.getstate(), print]
    extras += [np.random.default_rng(0), torch.device("cpu"), bytearray(3), np.array(["a"])]
    saved = {"model": state, "extras": extras, "global_step": np.int64(70)}
    found = reopened(saved, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    holds(found, state)
    assert found.step == 70 and not Path("ran").exists()


def test_omegaconf_and_a_generator(state, rows_equal):
    config = pytest.importorskip("omegaconf").OmegaConf.create({"a": {"b": [1, 2]}, "step": 3})
    extras = {"cfg": config, "rng": torch.Generator(), "rng_state": torch.get_rng_state()}
    torch.save({"model": state, "numpy": np.random.RandomState(0).get_state(), **extras}, "m.pt")
    rows_equal("m.pt", {0: state})


def test_nothing_that_a_pickle_names_is_imported_or_called(reader):
    Path("planted.py").write_text("open('ran', 'w')")
    programs = [b"cplanted\nx\n)R.", b"(Vran\nios\nmkdir\n.", b"(cos\nmkdir\nVran\no."]
    programs += [b"cbuiltins\ngetattr\n(cos\npath\nVos\ntR(Vran\ntR.", b"\x82\xf0(Vran\ntR."]
    programs += [b"cos\nx\n(N}V__init__\ncos\nmkdir\nstb(Vran\ntR."]
    copyreg.add_extension(os.mkdir.__module__, "mkdir", 240)
    sys.path.insert(0, ".")
    try:
        assert pickle.loads(b"\x82\xf0.") is os.mkdir  # so it is in the cache now
        for program in programs:
            with pytest.raises(InputError):
                rgcore.inspect(archive_of(program))
    finally:
        sys.path.remove(".")
        copyreg.remove_extension(os.mkdir.__module__, "mkdir", 240)
    assert not Path("ran").exists() and "planted" not in sys.modules


def test_pickles_that_would_exhaust_the_machine_are_refused_or_cheap(reopened, reader):
    huge = (2**40).to_bytes(8, "little")
    deep_key, doubling_key = b"})" + b"\x85" * 10**6 + b"Ns.", b"})" + b"2\x86" * 100 + b"Ns."
    for program in (deep_key, doubling_key, b"\x96" + huge, b"]" * 10**4 + b"a" * 9999 + b"."):
        with pytest.raises(InputError, match=r"made\.pt"):
            reader("torch").open(archive_of(program))
    assert not reader("torch").open(archive_of(b"}r\xff\xff\xff\x7f.")).tensors
    doubling = [torch.ones(2, 2)]
    for _ in range(60):
        doubling = [doubling, doubling]
    with pytest.raises(InputError, match="over 200,000 tensors"):
        reopened(Box(inner=doubling))
    cycle = {"w": torch.ones(2, 2)}
    assert list(reopened(cycle | {"self": cycle.setdefault("self", cycle)}).tensors)[-1] == "w"


def test_a_tensor_cannot_reach_past_its_storage(reader):
    torch.save({"w": torch.ones(3, 4), "next": torch.ones(99)}, "m.pt")
    with zipfile.ZipFile("m.pt") as old, zipfile.ZipFile("wide.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"K\x03K\x04\x86", b"K\x09K\x04\x86"))
    with pytest.raises(InputError, match="larger than its data"):
        reader("torch").open(Path("wide.pt"))


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_read_rightly_is_skipped_by_name(state, reopened, holds):
    weight, marked = torch.randn(8, 8), nn.Parameter(torch.randn(8, 8))
    marked.no_decay = True
    odd = {
        "subclass": weight.as_subclass(Scaled),
        "packed": Box(codes=weight, more=[{"scale": weight}]),
        "sparse": weight.to_sparse(),
        "meta": weight.to("meta"),
        "quantised": torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8),
        "masked": np.ma.array(weight.numpy()),
        "negated": torch._neg_view(weight),
        "queue": collections.deque([weight]),
        "objects": np.array([None, {"w": weight}], dtype=object),
    }
    found = reopened(state | odd | {"marked": marked})
    holds(found, state | {"marked": marked.detach()})
    said = problems(found)
    assert {name.partition(".")[0] for name in said} == set(odd)
    assert "Scaled" in said["subclass"] and "Box" in said["packed.more.0.scale"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_whole_module_gives_its_state_dict(protocol, reopened, holds):
    normed = nn.utils.weight_norm(nn.Linear(4, 4))
    module = nn.Sequential(nn.Linear(8, 9), nn.Sequential(nn.BatchNorm1d(9), normed), nn.LSTM(3, 4))
    module.register_buffer("mask", torch.ones(5, 5), persistent=False)
    module.loose = torch.ones(5, 5)
    found = reopened({"model": module}, pickle_protocol=protocol)
    holds(found, module.state_dict())
    assert list(problems(found)) == ["loose"]
    torch.jit.script(nn.Linear(8, 8)).save("script.pt")
    with pytest.raises(InputError, match="TorchScript"):
        rgcore.inspect("script.pt")


def test_names_lose_wrappers_and_keep_models_apart(state, reopened, holds):
    module = nn.Linear(8, 8)
    module(torch.ones(8)).sum().backward()
    (optimizer := torch.optim.AdamW(module.parameters())).step()
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}
    found = reopened({"net": wrapped, "solver": optimizer.state_dict(), "args": {"step": 4}})
    holds(found, state)
    assert problems(found)["solver.state.0.exp_avg"] == "it is optimizer state"
    assert found.step is None
    both = {"model": state, "ema": {name: tensor / 2 for name, tensor in state.items()}}
    holds(reopened(both), {f"{key}.{name}": both[key][name] for key in both for name in state})


def test_a_file_without_checksums(state, reopened, holds):
    torch.serialization.set_crc32_options(False)
    try:
        holds(reopened(state), state)
    finally:
        torch.serialization.set_crc32_options(True)
