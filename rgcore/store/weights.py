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
    """The state's tensors as `save_weights` takes them, each under its first name only."""
    untied: dict[str, Tensor] = {}
    seen: set[int] = set()
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            untied[name] = tensor

    # safetensors refuses tensors that share their memory, so those are copied in any case.
    must_copy = set(untied) if copy else _sharing_memory(untied)
    return {
        name: tensor.detach().to("cpu", copy=name in must_copy).contiguous()
        for name, tensor in untied.items()
    }


def _sharing_memory(tensors: Mapping[str, Tensor]) -> set[str]:
    addresses = {name: tensor.untyped_storage().data_ptr() for name, tensor in tensors.items()}
    users = Counter(addresses.values())
    return {name for name, address in addresses.items() if users[address] > 1}


class KeptWeights:
    """A copy of some weights: in memory or, given a folder, in a nameless file there."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._weights: dict[str, Tensor] = {}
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
    """Write a safetensors file, whole or not at all."""
    with replacing(path) as file:
        mode = os.fstat(file.fileno()).st_mode
        try:
            # By name, since going through memory would take two more copies of the weights.
            safetensors.torch.save_file(weights, file.name, metadata={"step": str(step)})
        except safetensors.SafetensorError as error:
            # The library gives the system's error, such as a full disk, only as text.
            system_error = re.search(r"os error ([0-9]+)", str(error))
            if system_error:
                number = int(system_error[1])
                raise OSError(number, os.strerror(number), str(path)) from error
            raise

        # The library has put a private file of its own in the place of ours.
        os.chmod(file.name, mode)
        with open(file.name, "rb") as written:
            os.fsync(written.fileno())


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write a checkpoint, unless loading it would have to run code."""
    with replacing(path) as file:
        _save(state, file)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file.name)
        if unsafe:
            raise RgError(
                f"A plugin's state_dict() holds {', '.join(unsafe)}, which could not be resumed "
                "from. It may hold only tensors and plain Python values."
            )


def _save(state: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch reports a full disk as its own error
            raise error.__context__ from None
        raise
    file.flush()


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU. It never runs code from the file."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them
            broken_member = archive.testzip()
        if broken_member:
            raise zipfile.BadZipFile(broken_member)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError, zlib.error) as error:
        raise DamagedError(
            f"{path} is damaged. Restore it from a backup, or pass --overwrite to train again."
        ) from error
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} needs code to load, so rg did not write it.") from error
