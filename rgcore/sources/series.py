"""From paths and model ids to an ordered series of checkpoints."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from ..base.console import note
from ..base.errors import InputError, first_line
from ..base.extras import require
from ..plugin.registry import Registry
from ..plugin.weights import Checkpoint, StoredTensor
from ..store.folder import RunFolder
from .formats import memory_entries, named, read_entries

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".npy")  # best first
_MAIN_FILE = re.compile(r"((diffusion_)?pytorch_|adapter_)?model", re.I)
_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(\.\w+)")
_NOT_WEIGHTS = re.compile(r"\.|optim|scheduler|scaler|rng_state|training_args", re.I)
_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")


@attrs.frozen
class Source:
    """The files of one checkpoint."""

    label: str
    files: tuple[Path, ...]  # its shards

    def open(self) -> Checkpoint:
        entries = [entry for file in self.files for entry in read_entries(file)]
        entries.sort(key=lambda entry: natural(".".join(entry.keys)))
        return Checkpoint(self.label, named(entries), self.files)


def open_checkpoints(weights: Sequence[Any], registry: Registry) -> dict[int, Checkpoint]:
    """By step, from modules, state dicts, paths and model ids."""
    checkpoints = _open(weights)
    return dict(zip(step_numbers([each.label for each in checkpoints]), checkpoints, strict=True))


def live_checkpoint(module: nn.Module) -> Checkpoint:
    """Its tensors are looked up anew at each read, since a loop may replace its parameters."""

    def live(path: str, stored: StoredTensor) -> StoredTensor:
        return attrs.evolve(
            stored,
            read=lambda index: module.get_parameter(path).detach()[index],
            gradient=lambda: module.get_parameter(path).grad,
        )

    parameters = dict(module.named_parameters(remove_duplicate=False))
    tensors = named(memory_entries(parameters))
    pairs = zip(tensors.items(), parameters, strict=True)
    return Checkpoint("model", {name: live(path, x) for (name, x), path in pairs}, module=module)


def _open(weights: Sequence[Any]) -> list[Checkpoint]:
    if not weights:
        raise InputError("inspect needs a module, a state dict, a path or a model id.")
    paths = [os.fspath(each) for each in weights if isinstance(each, str | os.PathLike)]
    if len(paths) == len(weights):
        return [source.open() for source in find_sources(paths)]
    checkpoints = []
    for index, each in enumerate(weights):
        if isinstance(each, str | os.PathLike):
            checkpoints += _open([each])
        else:
            label = type(each).__name__ + (f" {index}" if len(weights) > 1 else "")
            state = each.state_dict() if isinstance(each, nn.Module) else each
            checkpoints.append(Checkpoint(label, named(memory_entries(state))))
    return checkpoints


def natural(text: str) -> list[str | int]:
    """A sort key that puts 9 before 10."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if at % 2 else part.lower() for at, part in enumerate(parts)]


def find_sources(arguments: Sequence[str]) -> list[Source]:
    """In the order given, unless that is a shell's, which puts 10 before 9."""
    if len(set(map(_pattern, arguments))) == 1 and list(arguments) == sorted(arguments):
        arguments = sorted(arguments, key=natural)
    shards = [Path(argument) for argument in arguments if _SHARD.fullmatch(Path(argument).name)]
    if len(shards) == len(arguments) > 1:
        return list(dict.fromkeys(map(_all_shards, shards)))
    return [source for argument in arguments for source in _resolve(argument)]


def step_numbers(labels: Sequence[str]) -> list[int]:
    """The numbers in the names, if they rise from each to the next; else 0, 1, 2, ..."""
    numbers = [[part for part in natural(label) if isinstance(part, int)] for label in labels]
    if len(labels) > 1 and len(set(map(_pattern, labels))) == 1:
        columns = zip(*numbers, strict=True)
        rising = [c for c in columns if all(a < b < 2**53 for a, b in itertools.pairwise(c))]
        if rising:
            return list(max(rising, key=lambda column: column[-1]))
    return list(range(len(labels)))


def _pattern(name: str) -> str:
    return re.sub(r"[0-9]+", "N", name)


def _resolve(argument: str) -> list[Source]:
    path = Path(argument).expanduser()
    if path.is_dir():
        return _folder(path)
    if path.exists():
        return [_indexed(path) if _is_index(path) else Source(argument, (path,))]
    is_local = path.suffix.lower() in SUFFIXES or ("/" in argument and path.parent.exists())
    if is_local or not _MODEL_ID.fullmatch(argument):
        raise InputError(f"{argument} does not exist.")
    return [_download(argument)]


def _is_index(path: Path) -> bool:
    return path.name.lower().endswith(".index.json")


def _indexed(index: Path) -> Source:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [index.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is not an index of shards: it needs a weight_map.") from error
    return _complete(str(index.parent), files)


def _all_shards(shard: Path) -> Source:
    found = _SHARD.fullmatch(shard.name)
    assert found
    stem, number, count, suffix = found.groups()

    def sibling(index: int) -> Path:
        return shard.with_name(f"{stem}-{index:0{len(number)}}-of-{count}{suffix}")

    first = 0 if sibling(0).exists() else 1
    files = [sibling(first + index) for index in range(min(int(count), 10_000))]
    return _complete(str(shard.with_name(stem + suffix)), files)


def _complete(label: str, shards: list[Path]) -> Source:
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise InputError(f"{label} lacks {len(missing)} of its shards: {', '.join(missing[:20])}.")
    return Source(label, tuple(shards))


def _files(folder: Path) -> list[Source]:
    """A folder's own checkpoints; of one that is saved in two formats, the better."""
    files = [
        file
        for file in folder.iterdir()
        if file.suffix.lower() in SUFFIXES and not _NOT_WEIGHTS.match(file.name)
    ]
    by_stem: dict[str, Source] = {}
    for file in sorted(files, key=lambda file: (SUFFIXES.index(file.suffix.lower()), file.name)):
        shard = _SHARD.fullmatch(file.name)
        if (stem := shard[1] if shard else file.stem) not in by_stem:
            by_stem[stem] = _all_shards(file) if shard else Source(str(file), (file,))
    return list(by_stem.values())


def _model(folder: Path) -> Source | None:
    """The one model of a folder in Hugging Face's layout."""
    indexes = sorted(filter(_is_index, folder.iterdir()), key=lambda f: "safetensors" not in f.name)
    if indexes and ("safetensors" in indexes[0].name or not any(folder.glob("*.safetensors"))):
        return _indexed(indexes[0])
    main = (s for s in _files(folder) if _MAIN_FILE.fullmatch(Path(s.label).stem))
    return next((attrs.evolve(source, label=str(folder)) for source in main), None)


def _folder(folder: Path) -> list[Source]:
    if RunFolder(folder).exists():  # whose weight files are no series
        return _resolve(str(folder / "final.safetensors"))
    children = (child for child in folder.iterdir() if child.is_dir() and child.name[0] != ".")
    series = [source for child in children if (source := _step_folder(child))]
    model = _model(folder)
    if model and ((folder / "config.json").exists() and len(series) < 2):
        return [model]
    series += [model] if model and any(map(_is_index, folder.iterdir())) else _files(folder)
    if not series:
        raise InputError(f"{folder} holds no checkpoint ({', '.join(SUFFIXES)}).")
    names = {source: str(Path(source.label).relative_to(folder)) for source in series}
    numbered = [source for source in series if _pattern(names[source]) != names[source]]
    if len(numbered) > 1:
        if unnumbered := [source.label for source in series if source not in numbered]:
            note(f"Left out, having no number to place them by: {', '.join(unnumbered)}")
        series = numbered
        if len(patterns := sorted({_pattern(names[source]) for source in series})) > 1:
            raise InputError(
                f"{folder} holds more than one series ({', '.join(patterns[:5])}). "
                "Name the files, in order."
            )
    return sorted(series, key=lambda source: natural(source.label))


def _step_folder(folder: Path) -> Source | None:
    if _pattern(folder.name) == folder.name:
        return None
    if model := _model(folder):
        return model
    files = _files(folder)
    return files[0] if len(files) == 1 else None


def _download(model_id: str) -> Source:
    hub = require("huggingface_hub", "hub")
    name, _, revision = model_id.partition("@")
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        patterns = [f"{stem}.{suffix}", f"{stem}.{suffix}.index.json", f"{stem}-*-of-*.{suffix}"]
        try:
            folder = Path(
                hub.snapshot_download(name, revision=revision or None, allow_patterns=patterns)
            )
        except Exception as error:  # the hub's errors have no common base
            raise InputError(
                f"{model_id} is not a file or folder, and could not be fetched from the Hugging "
                f"Face hub: {first_line(error)}"
            ) from error
        if folder.is_dir() and (model := _model(folder)):
            return attrs.evolve(model, label=model_id)
    raise InputError(f"The hub's {model_id} has neither model.safetensors nor pytorch_model.bin.")
