"""Finds and opens the weights in a folder of transformers, diffusers, PEFT or Trainer."""

import re
from pathlib import Path

import attrs

from rgcore import Checkpoint, InputError, StoredTensor

from .dcp_folders import read_dcp
from .files import SHARD, all_present, inside
from .opening import MAIN_NAME, checkpoint_of, open_file, read_shards
from .readers import SafetensorsReader, TorchReader
from .safetensors_files import RANK_FILE
from .sidecars import read_json

INDEX = ".index.json"
# In the order in which transformers looks for them, then diffusers, PEFT and Trainer.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
)
_SUFFIXES = (*SafetensorsReader.suffixes, *TorchReader.suffixes)


def main_file(folder: Path) -> Path | None:
    """The file of weights that transformers would load, or else one that is named like it."""
    # A config may be anybody's, so it is asked only where there may be a model.
    if any(folder.glob("*.safetensors")):
        configured = configured_file(folder)
        if configured:
            return configured

    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name

    named_so = filter(_is_main, folder.iterdir())
    return min(named_so, key=lambda file: (file.suffix != ".safetensors", file), default=None)


def has_numbered_series(folder: Path) -> bool:
    """Whether the folder has several numbered checkpoints, such as step100.pt, beside its model."""
    others = [file for file in folder.iterdir() if file.suffix in _SUFFIXES and not _is_main(file)]
    numbered = [file for file in others if re.search("[0-9]", file.name)]
    return len(numbered) >= 2


def configured_file(folder: Path) -> Path | None:
    """The file of weights that config.json names, if it names one."""
    path = folder / "config.json"
    config = read_json(path) if path.is_file() else None
    if not isinstance(config, dict):
        return None
    name = config.get("transformers_weights")
    if name and isinstance(name, str):
        return inside(folder, name, path)
    return None


def weight_map(index: Path) -> dict[str, str]:
    """From each tensor's name to the name of the shard that holds it."""
    table = read_json(index)
    shards = table.get("weight_map") if isinstance(table, dict) else None
    if shards and isinstance(shards, dict) and all(isinstance(x, str) for x in shards.values()):
        return shards
    raise InputError(f"{index} is not an index of shards: it needs a weight_map.")


def open_weights(path: Path) -> Checkpoint:
    """Open a file of weights, an index of shards, or the folder of a distributed checkpoint."""
    if path.is_dir():
        return checkpoint_of(read_dcp(path))
    if not path.name.lower().endswith(INDEX):
        return open_file(path)

    shard_names = weight_map(path)
    whole = path.with_name(path.name[: -len(INDEX)])
    shards = [inside(path.parent, name, path) for name in sorted(set(shard_names.values()))]
    contents = read_shards(whole, all_present(whole, shards), last_wins=True)

    absent = StoredTensor.unreadable("the index lists it, but no shard holds it")
    state = dict.fromkeys(shard_names, absent) | contents.state
    return checkpoint_of(attrs.evolve(contents, state=state, files=[path, *shards]))


def _is_main(file: Path) -> bool:
    """Whether the file is named as a model's weights, or as a shard of them."""
    if file.suffix.lower() not in _SUFFIXES:
        return False
    shard = SHARD.fullmatch(file.name)
    stem = shard[1] if shard else file.stem
    return bool(MAIN_NAME.fullmatch(stem) or RANK_FILE.fullmatch(file.name))
