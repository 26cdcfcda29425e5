"""Single files and shards: every dtype, parts of tensors, and damage."""

import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import save_file

import rgcore
import rgcore.testing
from rgcore import InputError


def arrays(state, **how):
    return {name: np.array(tensor.numpy(), **how) for name, tensor in state.items()}


def save_deflated(state, path):
    torch.save(state, "plain.pt")
    with (
        zipfile.ZipFile("plain.pt") as plain,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))


def save_old(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


WRITERS = {
    "m.safetensors": save_file,
    "m.pt": torch.save,
    "old.pth": save_old,
    "deflated.pt": save_deflated,
    "protocol5.ckpt": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "arrays.pt": lambda state, path: torch.save(arrays(state), path),
    "arrays4.pt": lambda state, path: torch.save(arrays(state, order="F"), path, pickle_protocol=4),
    "arrays5.pt": lambda state, path: torch.save(arrays(state, order="F"), path, pickle_protocol=5),
    "misnamed.bin": save_file,
    "m.npz": lambda state, path: np.savez(path, **arrays(state, dtype=">f4")),
    "packed.npz": lambda state, path: np.savez_compressed(path, **arrays(state, order="F")),
}


@pytest.mark.parametrize("name", ["safetensors", "torch", "numpy", "gguf", "dcp", "huggingface"])
def test_keeps_the_contract(name):
    rgcore.testing.check("reader", name)


@pytest.mark.parametrize("name", WRITERS)
def test_any_part_equals_that_part_of_the_tensor(name, reader):
    state, rng = {"w": torch.randn(5, 6, 7), "v": torch.randn(9)}, random.Random(0)
    WRITERS[name](state, name)
    stored = reader("torch").open(Path(name)).tensors["w"]
    for _ in range(60):
        ends = [None, *range(-5, 9)]
        index = tuple(
            rng.choice([rng.randrange(-5, 5), slice(*rng.choices(ends, k=2), rng.randint(1, 3))])
            for _ in range(rng.randrange(4))
        )
        part = stored.read(index)
        assert torch.equal(part, state["w"][index]), index
        assert part.untyped_storage().nbytes() == part.nbytes


def test_a_format_is_known_by_its_first_bytes(state, rows_equal):
    for save in (torch.save, save_file):
        save(state, "weights")
        rows_equal("weights", {0: state})


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_every_dtype_is_listed_under_torchs_name(name, reader):
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 float16 bfloat16 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    codes = torch.randint(2, (3, 16), dtype=torch.uint8)
    state = {dtype: codes.clone().view(getattr(torch, dtype)) for dtype in names.split()}
    WRITERS[name](state | {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}, name)
    tensors = reader("torch").open(Path(name)).tensors
    for dtype, tensor in state.items():
        assert (tensors[dtype].dtype, tensors[dtype].shape) == (dtype, tensor.shape)
        assert torch.equal(tensors[dtype].read(()).view(torch.uint8), codes)
    assert tensors["scalar"].read(()) == 2.5 and tensors["empty"].read(()).shape == (0, 3)


def test_views_of_one_storage(reader, holds):
    flat = torch.randn(3, 2**11, 2**10)  # so that a read has to pass over much of it
    state = {"a": flat[1], "tied": flat[1].T, "b": flat[2, :50, 7:90], "sparse": flat[:, ::99, 3]}
    torch.save(state, "m.pt")
    holds(found := reader("torch").open(Path("m.pt")), state)
    assert found.tensors["a"].memory == found.tensors["tied"].memory != found.tensors["b"].memory


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.npz"])
def test_a_file_is_not_listed_again_for_each_tensor(name, monkeypatch, reader, holds):
    state = {f"w{index}": torch.randn(4, 6) for index in range(100)}
    WRITERS[name](state, name)
    checkpoint = reader("torch").open(Path(name))
    monkeypatch.setattr(safetensors, "safe_open", None)
    monkeypatch.setattr(zipfile, "ZipFile", None)
    holds(checkpoint, state)
    assert list(checkpoint.tensors) == list(state)  # 9 before 10


@pytest.mark.parametrize("name", [*WRITERS, "m.gguf"])
def test_a_cut_or_flipped_file_gives_tensors_or_one_message(name, reader):
    state, rng, path = {"w": torch.randn(3, 4), "v": torch.randn(8)}, random.Random(0), Path(name)
    if name in WRITERS:
        WRITERS[name](state, name)
    else:
        reader("gguf").write_sample(path, state)
    data = path.read_bytes()
    for trial in range(100):
        at, is_cut = rng.randrange(len(data) - 32), trial < 20
        path.write_bytes(data[:at] + (b"" if is_cut else rng.randbytes(1) + data[at + 1 :]))
        try:
            for tensor in reader("torch").open(path).tensors.values():
                assert tensor.problem or tensor.read(()).shape == tensor.shape
        except InputError as error:
            assert name in str(error)
        else:
            assert not is_cut


def test_a_file_that_shrinks_after_it_is_opened(state, reader):
    save_file(state, path := Path("m.safetensors"))
    checkpoint = reader("safetensors").open(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="ends too soon"):
        checkpoint.tensors["b.weight"].read(())


def test_what_is_no_checkpoint_is_named():
    Path("m.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("notes.txt").write_text("hello")
    np.save("objects.npy", np.array([{"w": 1}]))
    said = {"m.safetensors": "git lfs pull", "notes.txt": "not a checkpoint that rg reads"}
    for name, words in (said | {"objects.npy": "pickled objects"}).items():
        with pytest.raises(InputError, match=words):
            rgcore.inspect(name)


def test_numbered_shards_are_one_checkpoint(state, rows_equal):
    Path("model").mkdir()
    files = [Path(f"model/net-0000{at}-of-00002.safetensors") for at in (1, 2)]
    for name, file in zip(state, files, strict=True):
        save_file({name: state[name]}, file)
    for source in ("model", files, files[1]):
        rows_equal(source, {0: state})
    save_file(state, files[1])
    with pytest.raises(InputError, match=r"repeats a\.weight"):
        rgcore.inspect("model")
    files[1].unlink()
    with pytest.raises(InputError, match=f"lacks 1 of its shards: {files[1].name}"):
        rgcore.inspect("model")


def test_configs_come_from_beside_a_file(state, reader):
    torch.save(state, path := Path("weights.pt"))
    Path("config.json").write_text(json.dumps({"n": 1}), encoding="utf-8-sig")
    Path("hf_quant_config.json").write_text(json.dumps({"q": 2}), encoding="utf-16")
    Path("trainer_state.json").write_text('{"global_step": 5}')  # of another file
    found = reader("torch").open(path)
    expected = {"config.json": {"n": 1}, "hf_quant_config.json": {"q": 2}}
    assert (found.config, found.step) == (expected | {"format": "torch"}, None)
    assert set(found.files) == {path, *map(Path, expected)}
    Path("config.json").write_text("{")
    with pytest.raises(InputError, match=r"config\.json is not valid JSON"):
        reader("torch").open(path)


PEAK = """
import re, sys, pathlib, rgcore
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
paths = map(pathlib.Path, sys.argv[1:])
opened = [rgcore.choose("reader", path.stem).build().open(path) for path in paths]
before = peak()
for each in opened:
    assert [each.tensors["experts"].read((at,)).max().item() for at in range(32)] == [*range(32)]
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_one_expert(reader):
    experts = torch.arange(32.0)[:, None, None].repeat(1, 512, 1024)  # 32 of 2 MiB
    names = ("safetensors", "torch", "numpy", "gguf", "dcp")
    arguments = [reader(name).write_sample(Path(name), {"experts": experts}) for name in names]
    done = subprocess.run([sys.executable, "-c", PEAK, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 24
