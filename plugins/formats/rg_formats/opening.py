"""From a file to the whole checkpoint: its format, its other shards, and what lies beside it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from rgcore import Checkpoint, InputError

from . import gguf_files, numpy_files
from .files import Contents, all_shards, check_one_save, first_bytes
from .safetensors_files import RANK_FILE, is_safetensors, read_ranks, read_safetensors
from .sidecars import TRAINER_STATE, configs_in, trainer_progress
from .torch_files import read_torch

MAIN_NAME = re.compile(r"((diffusion_)?pytorch_|adapter_)?model(_fsdp(_0)?)?", re.I)
_ZERO_3_FILE = "zero_pp_rank_*_model_states.pt"


def is_zero_3(path: Path) -> bool:
    """Whether it is one of DeepSpeed's ZeRO-3 files, their folder, or the folder above that."""
    if not path.is_dir():
        return path.match(_ZERO_3_FILE)
    return any(path.glob(_ZERO_3_FILE)) or any(path.glob(f"global_step*/{_ZERO_3_FILE}"))


def open_file(path: Path) -> Checkpoint:
    """The checkpoint that the file holds, or of which it is one shard."""
    if is_zero_3(path):
        raise InputError(
            f"{path} holds DeepSpeed's ZeRO-3 shards, which rg does not put together. Merge them "
            "with the zero_to_fp32.py that DeepSpeed saved with them, and inspect its output."
        )
    if RANK_FILE.fullmatch(path.name):
        return checkpoint_of(read_ranks(path.parent))

    whole, shards = all_shards(path)
    if whole == path:
        return checkpoint_of(read_file(path))
    return checkpoint_of(read_shards(whole, shards))


def read_file(path: Path) -> Contents:
    """Read a file by its first bytes, since names such as .bin and .ckpt go to any format."""
    start = first_bytes(path)
    suffix = path.suffix.lower()
    if start.startswith(gguf_files.MAGIC) or suffix == ".gguf":
        return gguf_files.read_gguf(path)
    if is_safetensors(start) or suffix == ".safetensors":
        return read_safetensors(path)
    if start.startswith(numpy_files.MAGIC) or suffix in (".npy", ".npz"):
        return numpy_files.read_numpy(path, start)
    return read_torch(path, start)


def read_shards(whole: Path, shards: Sequence[Path], last_wins: bool = False) -> Contents:
    """Merge the shards' states. A matrix that two of them hold is refused, unless `last_wins`."""
    parts = [read_file(shard) for shard in shards]
    check_one_save({part.path: _step_of(part) for part in parts})

    state: dict[Any, Any] = {}
    for part in parts:
        if not isinstance(part.state, dict):
            raise InputError(f"{part.path} is not a shard: its tensors have no names.")
        _merge(state, part.state, part.path, last_wins)
    return attrs.evolve(parts[0], path=whole, state=state, files=shards)


def _step_of(shard: Contents) -> int | None:
    stored = Checkpoint.of(str(shard.path), shard.state).step
    return shard.step if stored is None else stored


def _merge(state: dict[Any, Any], more: dict[Any, Any], shard: Path, last_wins: bool) -> None:
    """Add a shard's nested dicts to the state. Shards may repeat numbers and vectors."""
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(state.get(key), dict):
            _merge(state[key], value, shard, last_wins)
        elif key in state and not last_wins and len(getattr(value, "shape", ())) > 1:
            raise InputError(
                f"{shard} repeats {key} from another shard, and no index says which one counts. "
                "If each holds a slice of it, merge them with the library that saved them."
            )
        else:
            state[key] = value


def checkpoint_of(contents: Contents) -> Checkpoint:
    """Name the tensors, and add the configs and Trainer's state that lie beside the files."""
    path = contents.path
    # Trainer saves a distributed checkpoint as a folder inside its own.
    is_own_folder = path.is_dir() and not path.name.endswith("_fsdp_0")
    folder = path if is_own_folder else path.parent
    configs = configs_in(folder)
    files = [*contents.files, *(folder / name for name in configs)]

    checkpoint = Checkpoint.of(str(path), contents.state)
    step = contents.step if checkpoint.step is None else checkpoint.step

    # Trainer's state describes the folder's model, and not any other file that is in there.
    metrics: list[dict[str, Any]] = []
    is_the_model = MAIN_NAME.fullmatch(path.stem) or folder == path
    if is_the_model and (folder / TRAINER_STATE).is_file():
        step, metrics = trainer_progress(folder / TRAINER_STATE)
        files.append(folder / TRAINER_STATE)

    names = sorted(checkpoint.tensors, key=_natural_order)
    return attrs.evolve(
        checkpoint,
        tensors={name: checkpoint.tensors[name] for name in names},
        files=tuple(files),
        step=step,
        config=configs | contents.config | {"format": contents.format},
        metrics=metrics,
    )


def _natural_order(text: str) -> list[Any]:
    """A sort key that puts 9 before 10."""
    parts = re.split(r"([0-9]+)", text)  # text and digits in turn
    return [(len(part), part) if index % 2 else part.lower() for index, part in enumerate(parts)]
