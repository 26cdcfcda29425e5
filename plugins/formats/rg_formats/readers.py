"""A reader for each format, which says what paths it claims.

Of one model in several formats, the reader with the lowest `rank` is the one that is used.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rgcore import Checkpoint, Reader, require

from . import gguf_files, numpy_files
from .dcp_folders import read_dcp
from .opening import checkpoint_of, is_zero_3, open_file
from .safetensors_files import is_safetensors


class FileReader(Reader):
    """A format of single files, which may be numbered shards."""

    def open(self, path: Path) -> Checkpoint:
        return open_file(path)


class SafetensorsReader(FileReader):
    """.safetensors files: one, numbered shards, or the files of a distributed save's ranks.

    Of one model in several formats, this is the one to read.
    """

    suffixes = (".safetensors",)
    rank = 20

    def recognises(self, start: bytes) -> bool:
        return is_safetensors(start)

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        path = stem.with_suffix(".safetensors")
        safetensors.torch.save_file(dict(tensors), path)
        return path


class TorchReader(FileReader):
    """What torch.save wrote, Lightning's .ckpt too. No code in the file runs.

    A zip archive or a pickle under any other name is tried too.
    """

    suffixes = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
    rank = 30

    def claims(self, path: Path) -> bool:
        return super().claims(path) or is_zero_3(path)  # to say what to do with it

    def recognises(self, start: bytes) -> bool:
        return start.startswith((b"PK", b"\x80", b"version https://git-lfs"))

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        path = stem.with_suffix(".pt")
        torch.save(dict(tensors), path)
        return path


class NumpyReader(FileReader):
    """.npy and .npz files.

    The one array of a .npy file is called "matrix".
    """

    suffixes = (".npz", ".npy")
    rank = 40

    def recognises(self, start: bytes) -> bool:
        return start.startswith(numpy_files.MAGIC)

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        path = stem.with_suffix(".npz")
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        np.savez(path, **arrays)  # type: ignore[arg-type]
        return path


class GgufReader(FileReader):
    """GGUF files, whole or split, dequantised. Needs the "gguf" extra.

    rg prefers any other format of the same model, since GGUF is usually a quantised copy.
    """

    suffixes = (".gguf",)
    rank = 50

    def recognises(self, start: bytes) -> bool:
        return start.startswith(gguf_files.MAGIC)

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        path = stem.with_suffix(".gguf")
        writer = require("gguf", "gguf").GGUFWriter(path, "sample")
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


class DcpReader(Reader):
    """Folders that torch.distributed.checkpoint wrote, with the ranks' parts put together.

    The folder, or any one of its files, stands for the whole checkpoint.
    """

    suffixes = (".distcp",)
    rank = 15

    def claims(self, path: Path) -> bool:
        if path.is_dir():
            return any(path.glob("*.distcp"))
        if super().claims(path):
            return True
        return path.name.endswith(".metadata") and self.claims(path.parent)

    def open(self, path: Path) -> Checkpoint:
        return checkpoint_of(read_dcp(path if path.is_dir() else path.parent))

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        from torch.distributed.checkpoint.state_dict_saver import save

        with warnings.catch_warnings(action="ignore"):  # that it is saving from one process
            save(dict(tensors), checkpoint_id=stem, no_dist=True)
        return stem
