"""Which paths each format claims."""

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
    """Of one model in several formats, this is the one to read."""

    suffixes, rank = (".safetensors",), 20

    def recognises(self, start: bytes) -> bool:
        return is_safetensors(start)

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        safetensors.torch.save_file(dict(tensors), path := stem.with_suffix(".safetensors"))
        return path


class TorchReader(FileReader):
    """A zip archive or a pickle under any other name is tried too."""

    suffixes, rank = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar"), 30

    def claims(self, path: Path) -> bool:
        return super().claims(path) or is_zero_3(path)  # to say what to do with it

    def recognises(self, start: bytes) -> bool:
        return start.startswith((b"PK", b"\x80", b"version https://git-lfs"))

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        torch.save(dict(tensors), path := stem.with_suffix(".pt"))
        return path


class NumpyReader(FileReader):
    """The one array of a .npy file is called "matrix"."""

    suffixes, rank = (".npz", ".npy"), 40

    def recognises(self, start: bytes) -> bool:
        return start.startswith(numpy_files.MAGIC)

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        np.savez(path := stem.with_suffix(".npz"), **arrays)  # type: ignore[arg-type]
        return path


class GgufReader(FileReader):
    """Last in rank, since it is as a rule a rounded copy of another file."""

    suffixes, rank = (".gguf",), 50

    def recognises(self, start: bytes) -> bool:
        return start.startswith(gguf_files.MAGIC)

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        writer = require("gguf", "gguf").GGUFWriter(path := stem.with_suffix(".gguf"), "sample")
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


class DcpReader(Reader):
    """The folder, or any one of its files, stands for the whole checkpoint."""

    suffixes, rank = (".distcp",), 15

    def claims(self, path: Path) -> bool:
        if path.is_dir():
            return any(path.glob("*.distcp"))
        return super().claims(path) or (
            path.name.endswith(".metadata") and self.claims(path.parent)
        )

    def open(self, path: Path) -> Checkpoint:
        return checkpoint_of(read_dcp(path if path.is_dir() else path.parent))

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        from torch.distributed.checkpoint.state_dict_saver import save

        with warnings.catch_warnings(action="ignore"):  # that it is saving from one process
            save(dict(tensors), checkpoint_id=stem, no_dist=True)
        return stem
