"""GGUF files. A quantised tensor is dequantised by the gguf library, one part at a time."""

import functools
import struct
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rgcore import InputError, StoredTensor, require

from .files import SHARD, Contents, explained
from .regions import Index, Region, Stretch

MAGIC = b"GGUF"
MAX_ARRAY = 4096  # longer arrays in the metadata are a tokenizer's, and are left out
_PLAIN = {
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_UPGRADE = "Run: pip install --upgrade gguf"


def read_gguf(path: Path) -> Contents:
    """One file's tensors, with its metadata as the config "gguf"."""
    gguf = require("gguf", "gguf")
    if not hasattr(gguf.ReaderField, "contents"):
        raise InputError(f"Reading {path} needs gguf 0.16 or later. {_UPGRADE}")

    with explained(path), np.errstate(over="raise"):
        file = _open(path)
        if file.endianess != gguf.GGUFEndian.LITTLE:
            raise InputError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
        metadata = {name: field.contents() for name, field in file.fields.items() if field.data}
        state = {listed.name: _tensor(path, listed) for listed in file.tensors}

        count = metadata.get("split.count", 1)
        if count > 1 and not SHARD.fullmatch(path.name):
            raise InputError(
                f"{path} is one of {count} parts. Name them as NAME-00001-of-{count:05}.gguf "
                "and so on, in one folder."
            )
    return Contents("gguf", path, state, [path], {"gguf": metadata})


def _open(path: Path) -> Any:
    try:
        return _reader_class()(path)
    except ValueError as error:
        if "GGMLQuantizationType" not in str(error):
            raise
        raise InputError(
            f"{path} has a type of tensor that the installed gguf library does not know. {_UPGRADE}"
        ) from error


def _tensor(path: Path, listed: Any) -> StoredTensor:
    """A tensor that the library's reader has listed. None of its data is read yet."""
    kind = listed.tensor_type
    stretch = Stretch(path, listed.data_offset, listed.n_bytes)
    shape = tuple(reversed(listed.shape.tolist()))  # GGUF lists the fastest axis first
    if kind.name in _PLAIN:
        return Region.packed(stretch, _PLAIN[kind.name], shape).stored()
    if not _can_dequantise(kind):
        problem = f"the gguf library cannot dequantise {kind.name}"
        return attrs.evolve(StoredTensor.unreadable(problem, shape), encoding=kind.name)

    codes = Region.packed(stretch, torch.uint8, listed.data.shape)  # each row is whole blocks

    def read(index: Index) -> Tensor:
        # Whole rows are dequantised, and the wanted columns are then cut from them.
        rows = index[: len(shape) - 1]
        columns = index[len(shape) - 1 :]
        part = codes.read(rows).contiguous().numpy()
        if not part.size:
            return torch.empty(*part.shape[:-1], shape[-1])[..., *columns]
        with np.errstate(all="ignore"):  # a scale that is not finite is the analysis's to report
            weights = torch.from_numpy(require("gguf", "gguf").dequantize(part, kind))
        return weights[..., *columns].clone() if columns else weights

    return StoredTensor(shape, "float32", read, encoding=kind.name, rounding=_rounding(kind))


def _rounding(kind: Any) -> float:
    """The type's relative error on Gaussian weights.

    No code of b bits errs by less than 2^-b, and these err by about twice as much.
    """
    weights_in_block, bytes_in_block = require("gguf", "gguf").GGML_QUANT_SIZES[kind]
    bits = 8 * bytes_in_block / weights_in_block
    return float(2 * 2**-bits)


@functools.cache
def _can_dequantise(kind: Any) -> bool:
    """Whether the library can dequantise one block of this type."""
    gguf = require("gguf", "gguf")
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


@functools.cache
def _reader_class() -> Any:
    """The class is made here because its base comes from an optional library."""
    gguf = require("gguf", "gguf")
    types = gguf.GGUFValueType

    class BoundedReader(gguf.GGUFReader):  # type: ignore[name-defined,misc]
        """The library's reader runs on past the end of a cut file, and is slow on a vocabulary."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise EOFError("it ends too soon")
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Step over a long array, instead of parsing each of its members."""
            order = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">"
            data = self.data.data
            count = 0
            if int(kind) == types.ARRAY:
                member, count = struct.unpack_from(f"{order}IQ", data, start)
            if count <= MAX_ARRAY:
                return super()._get_field_parts(start, kind)

            end = start + 12  # past the members' type and their count
            if member == types.STRING:
                for _ in range(count):  # each is its length, and then its bytes
                    end += 8 + struct.unpack_from(f"{order}Q", data, end)[0]
            else:
                end += count * np.dtype(self.gguf_scalar_to_np[member]).itemsize
            return end - start, [], [], [types.ARRAY]

    return BoundedReader
