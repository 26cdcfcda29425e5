"""GGUF files from the gguf library, against blocks that are decoded here by their definitions."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import rgcore
from rgcore import InputError

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType


def half(blocks, at):
    return blocks[:, at : at + 2].copy().view("<f2").astype(float)


def q8_0(blocks):
    return half(blocks, 0) * blocks[:, 2:].view(np.int8)


def q4_0(blocks):
    return half(blocks, 0) * (np.hstack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4]) - 8.0)


def q4_k(blocks):
    """Eight runs of 32 codes, each with a scale and a minimum of six bits."""
    low, middle, high = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([low & 63, (high & 15) | (low >> 6 << 4)]) * half(blocks, 0)
    minima = np.hstack([middle & 63, (high >> 4) | (middle >> 6 << 4)]) * half(blocks, 2)
    pairs = blocks[:, 16:].reshape(-1, 4, 1, 32)
    codes = np.concatenate([pairs & 15, pairs >> 4], 2).reshape(-1, 8, 32)
    return scales[..., None] * codes - minima[..., None]


def encoded(kind, *shape):
    """The bytes, and the weights that they stand for."""
    rng = np.random.default_rng(len(shape))
    if kind == Type.Q4_K:  # which the library cannot write, so its blocks are random
        blocks = rng.integers(0, 256, (np.prod(shape) // 256, 144), np.uint8)
        blocks[:, :4] = rng.uniform(1e-3, 2e-3, (len(blocks), 2)).astype("<f2").view(np.uint8)
    else:
        blocks = gguf.quantize(rng.normal(size=shape).astype("f4"), kind)
        blocks = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    decode = {Type.Q8_0: q8_0, Type.Q4_0: q4_0, Type.Q4_K: q4_k}[kind]
    return blocks.reshape(*shape[:-1], -1), torch.from_numpy(decode(blocks).reshape(shape))


def write(path, tensors, **how):
    writer = gguf.GGUFWriter(path, "llama", **how)
    writer.add_head_count(4)
    writer.add_token_list([f"token {at}" for at in range(5000)])
    writer.add_token_scores([0.5] * 5000)
    writer.add_array("sections", [1, 2])
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("split", [0, 2])
def test_rows_are_the_dequantised_weights(split, rows_equal):
    Path("model").mkdir()
    tensors, expected = {}, {}
    for at, kind in enumerate((Type.Q8_0, Type.Q4_0, Type.Q4_K)):
        data, expected[f"blk.{at}.ffn_up.weight"] = encoded(kind, 24, 256)
        tensors[f"blk.{at}.ffn_up.weight"] = kind, data
    expected["blk.3.ffn_up.weight"] = weight = torch.randn(24, 256).bfloat16()
    tensors["blk.3.ffn_up.weight"] = Type.BF16, weight.view(torch.uint8).numpy()
    write("model/m.gguf", tensors, split_max_tensors=split)
    files = sorted(Path("model").iterdir())
    assert len(files) == max(1, split)
    rows_equal("model", {0: expected})
    run = rows_equal(files[-1], {0: expected})
    assert list(run.fits.dtype) == ["Q8_0", "Q4_0", "Q4_K", "bfloat16"]
    if split:
        with pytest.raises(InputError, match="is one of 2 parts"):
            rgcore.inspect(files[1].rename("renamed.gguf"))
        with pytest.raises(InputError, match="lacks 1 of its shards"):
            rgcore.inspect(files[0])


def test_parts_of_experts_and_the_metadata(reader):
    data, weights = encoded(Type.Q4_K, 3, 10, 512)
    unknown = Type.Q8_K, np.zeros((4, gguf.GGML_QUANT_SIZES[Type.Q8_K][1]), np.uint8)
    write("m.gguf", {"experts": (Type.Q4_K, data), "unknown": unknown})
    found = reader("gguf").open(Path("m.gguf"))
    stored = found.tensors["experts"]
    assert (stored.shape, stored.dtype, stored.encoding) == ((3, 10, 512), "float32", "Q4_K")
    for index in (
        (),
        (1,),
        (2, slice(2, 7)),
        (0, 3),
        (1, slice(None), slice(5, 300, 2)),
        (0, 1, 2),
    ):
        torch.testing.assert_close(stored.read(index), weights[index].float())
    assert "Q8_K" in found.tensors["unknown"].problem
    metadata = found.config["gguf"]
    assert (metadata["llama.attention.head_count"], metadata["sections"]) == (4, [1, 2])
    assert "tokenizer.ggml.tokens" not in metadata


def test_a_library_that_is_too_old_is_named_as_the_cause(monkeypatch):
    write("m.gguf", {"w": (999, np.zeros((4, 4), "f4"))})
    with pytest.raises(InputError, match=r"library does not know\. Run: pip install --upgrade"):
        rgcore.inspect("m.gguf")
    monkeypatch.delattr(gguf.ReaderField, "contents")
    with pytest.raises(InputError, match=r"needs gguf 0\.16"):
        rgcore.inspect("m.gguf")


@pytest.mark.parametrize("member", [4, 8, 9])  # numbers, strings and arrays
def test_an_endless_array_is_refused_at_once(member):
    header = (
        b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 1) + b"k" + struct.pack("<IIQ", 9, member, 2**60)
    )
    Path("m.gguf").write_bytes(header + bytes(100))
    with pytest.raises(InputError, match=r"m\.gguf is damaged"):
        rgcore.inspect("m.gguf")
