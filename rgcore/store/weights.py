"""Training checkpoints and weight files."""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..base.errors import DamagedError, InputError, RgError
from ..base.files import write_bytes


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """A copy of the state dict on the CPU. A tied tensor goes under its first name only."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            unique.setdefault(id(tensor), (name, tensor))
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in unique.values()}


def save_weights(path: Path, weights: dict[str, Tensor], step: int) -> None:
    write_bytes(path, safetensors.torch.save(weights, metadata={"step": str(step)}))


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    # Through memory, because torch's own writer reports a full disk as an internal error.
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
        raise RgError(
            f"A plugin's state_dict() holds {', '.join(unsafe)}, which could not be resumed from. "
            "It may hold only tensors and plain Python values."
        )
    write_bytes(path, buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them
            if broken := archive.testzip():
                raise zipfile.BadZipFile(broken)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError, zlib.error) as error:
        raise DamagedError(
            f"{path} is damaged. Restore it from a backup, or delete it to train from step 0."
        ) from error
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} needs code to load, so rg did not write it.") from error
