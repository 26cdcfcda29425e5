"""Training checkpoints and weight files."""

import os
import pickle
import re
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..base.errors import DamagedError, InputError, RgError
from ..base.files import replacing


def weights_of(module: nn.Module, copy: bool = True) -> dict[str, Tensor]:
    """The state dict on the CPU. A tied tensor goes under its first name only."""
    return untied_on_cpu(module.state_dict(keep_vars=True), copy)


def untied_on_cpu(state: Mapping[str, Any], copy: bool) -> dict[str, Tensor]:
    """Its tensors as `save_weights` takes them, each under its first name only."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            unique.setdefault(id(tensor), (name, tensor))
    storages = Counter(t.untyped_storage().data_ptr() for _, t in unique.values() if not copy)
    return {  # safetensors refuses tensors that share their memory
        name: t.detach()
        .to("cpu", copy=copy or storages[t.untyped_storage().data_ptr()] > 1)
        .contiguous()
        for name, t in unique.values()
    }


class KeptWeights:
    """A copy of some weights: in memory or, given a folder, in a nameless file there."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._weights = folder, dict[str, Tensor]()
        self._file: IO[bytes] | None = None

    def keep(self, weights: dict[str, Tensor]) -> None:
        if self._folder is None:
            self._weights = {name: tensor.clone() for name, tensor in weights.items()}
        else:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            _save(weights, self._file)

    def read(self) -> dict[str, Tensor]:
        if self._file is None:
            return self._weights
        self._file.seek(0)
        return dict(torch.load(self._file, weights_only=True))


def save_weights(path: Path, weights: dict[str, Tensor], step: int) -> None:
    with replacing(path) as file:  # by name, since through memory it would take two more copies
        mode = os.fstat(file.fileno()).st_mode
        try:
            safetensors.torch.save_file(weights, file.name, metadata={"step": str(step)})
        except safetensors.SafetensorError as error:
            if found := re.search(r"os error ([0-9]+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
            raise
        os.chmod(file.name, mode)  # the library puts a private file of its own in its place
        with open(file.name, "rb") as written:
            os.fsync(written.fileno())


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as file:
        _save(state, file)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise RgError(
                f"A plugin's state_dict() holds {', '.join(unsafe)}, which could not be resumed "
                "from. It may hold only tensors and plain Python values."
            )


def _save(state: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # torch reports a full disk as an internal error
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    file.flush()


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them
            if broken := archive.testzip():
                raise zipfile.BadZipFile(broken)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError, zlib.error) as error:
        raise DamagedError(
            f"{path} is damaged. Restore it from a backup, or pass --overwrite to train again."
        ) from error
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} needs code to load, so rg did not write it.") from error
