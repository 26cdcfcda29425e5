"""Models in Hugging Face's layout, in a folder or on the hub."""

import contextlib
import fnmatch
import glob
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs
from torch import Tensor

from rgcore import Checkpoint, InputError, Reader, StoredTensor, first_line, note, require

from .dcp_folders import read_dcp
from .files import SHARD, all_present, inside
from .opening import MAIN_NAME, checkpoint_of, open_file, read_shards
from .readers import SafetensorsReader, TorchReader
from .safetensors_files import RANK_FILE
from .sidecars import CONFIGS, TRAINER_STATE, read_json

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
_MODEL_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([\w./*?\[\]!-]+))?")

# By the names of the hub library's errors.
_HUB_CAUSES = {
    "GatedRepoError": (
        "it is a gated model, whose access is restricted. Accept its terms on its page, and log in "
        "with `hf auth login` or set HF_TOKEN."
    ),
    "DisabledRepoError": "its repository has been disabled.",
    "RevisionNotFoundError": "revision not found. Check the branch, tag or commit after the @.",
    "RepositoryNotFoundError": (
        "model not found. Check its name; if it is private, log in with `hf auth login` or set "
        "HF_TOKEN."
    ),
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set, and the model is not in the cache.",
}


class HuggingFaceReader(Reader):
    """It reads the file that transformers would load, whatever else is in the folder."""

    rank = 10

    def claims(self, path: Path) -> bool:
        if not path.is_dir():
            return path.name.lower().endswith(INDEX) and path.is_file()
        if not (main := _main_file(path)):
            return False
        if main.name.endswith(INDEX) or any((path / name).is_file() for name in CONFIGS):
            return True
        # With nothing to say that it is one model, model.pt may be the last of a series.
        others = (x for x in path.iterdir() if x.suffix in _SUFFIXES and not _is_main(x))
        return sum(bool(re.search("[0-9]", file.name)) for file in others) < 2

    def open(self, path: Path) -> Checkpoint:
        if not path.is_dir():
            return _open_weights(path)
        main = _main_file(path)
        assert main
        if not main.name.startswith("adapter_") and any(path.glob("adapter_model.*")):
            note(f"{path} holds a model and an adapter. Read: {main.name}, without the adapter.")
        found = _open_weights(main)
        # Without a config, nothing says that the file is all that the folder stands for.
        return attrs.evolve(found, label=str(path)) if len(found.config) > 1 else found

    def fetch(self, name: str) -> Sequence[Checkpoint]:
        found = _MODEL_ID.fullmatch(name)
        if not found or ("/" in found[1] and Path(found[1]).parent.exists()):
            return ()
        model, revision = found.groups()
        if not revision or glob.escape(revision) == revision:
            return [_download(model, revision)]
        with _hub_errors(name):
            refs = require("huggingface_hub", "hub").list_repo_refs(model)
        known = sorted({ref.name for ref in (*refs.branches, *refs.tags)})
        if not (matching := [each for each in known if fnmatch.fnmatchcase(each, revision)]):
            raise InputError(
                f"No branch or tag of {model} matches {revision}. It has: {', '.join(known[:20])}."
            )
        note(f"Fetching {len(matching):,} of the revisions of {model}.")
        return [_download(model, each) for each in matching]

    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        stem.mkdir()
        shard = SafetensorsReader().write_sample(stem / "model-00001-of-00001", tensors)
        index = {"weight_map": dict.fromkeys(tensors, shard.name)}
        (stem / "model.safetensors.index.json").write_text(json.dumps(index))
        return stem


def _is_main(file: Path) -> bool:
    shard = SHARD.fullmatch(file.name)
    is_named_so = MAIN_NAME.fullmatch(shard[1] if shard else file.stem)
    return bool(is_named_so or RANK_FILE.fullmatch(file.name)) and file.suffix.lower() in _SUFFIXES


def _configured_file(folder: Path) -> Path | None:
    config = folder / "config.json"
    table = read_json(config) if config.is_file() else None
    name = table.get("transformers_weights") if isinstance(table, dict) else None
    return inside(folder, name, config) if name and isinstance(name, str) else None


def _main_file(folder: Path) -> Path | None:
    standard = [folder / name for name in WEIGHT_FILES if (folder / name).exists()]
    others = sorted(filter(_is_main, folder.iterdir()), key=lambda x: (x.suffix != _SUFFIXES[0], x))
    # A config may be anybody's, so it is asked only where there may be a model.
    configured = any(folder.glob("*.safetensors")) and _configured_file(folder)
    return configured or next(iter(standard + others), None)


def _weight_map(index: Path) -> dict[str, str]:
    table = read_json(index)
    found = table.get("weight_map") if isinstance(table, dict) else None
    if not (found and isinstance(found, dict) and all(isinstance(x, str) for x in found.values())):
        raise InputError(f"{index} is not an index of shards: it needs a weight_map.")
    return found


def _open_weights(path: Path) -> Checkpoint:
    if path.is_dir():
        return checkpoint_of(read_dcp(path))
    if not path.name.lower().endswith(INDEX):
        return open_file(path)
    places, whole = _weight_map(path), path.with_name(path.name[: -len(INDEX)])
    shards = [inside(path.parent, name, path) for name in sorted(set(places.values()))]
    contents = read_shards(whole, all_present(whole, shards), last_wins=True)
    absent = StoredTensor.unreadable("the index lists it, but no shard holds it")
    state = dict.fromkeys(places, absent) | contents.state
    return checkpoint_of(attrs.evolve(contents, state=state, files=[path, *shards]))


@contextlib.contextmanager
def _hub_errors(label: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's errors have no common base
        raise InputError(
            f"{label} is not a file or folder, and could not be fetched from the Hugging Face "
            f"hub: {_hub_cause(error)}"
        ) from error


def _hub_cause(error: BaseException) -> str:
    """The first line of such an error has only a status code, and the library often wraps it."""
    for kind in type(error).__mro__:
        if kind.__name__ in _HUB_CAUSES:
            return _HUB_CAUSES[kind.__name__]
    return _hub_cause(error.__cause__) if error.__cause__ else first_line(error)


def _download(model: str, revision: str | None) -> Checkpoint:
    """Only the weights that will be read: a repository often has them in several formats."""
    label = f"{model}@{revision}" if revision else model

    def fetch(*names: str) -> Path:
        patterns = [glob.escape(name) for name in names]
        with _hub_errors(label):
            download = require("huggingface_hub", "hub").snapshot_download
            return Path(download(model, revision=revision, allow_patterns=patterns))

    folder = fetch(*CONFIGS, TRAINER_STATE, *WEIGHT_FILES[:2])
    configured = _configured_file(folder)
    for name in [configured.relative_to(folder).as_posix()] if configured else WEIGHT_FILES[:-1]:
        if name not in WEIGHT_FILES[:2]:
            fetch(name)
        if (main := folder / name).is_file():
            if name.endswith(INDEX):
                fetch(*set(_weight_map(main).values()))
            return attrs.evolve(_open_weights(main), label=label)
    raise InputError(
        f"The hub's {label} has no model.safetensors, pytorch_model.bin, index of shards or "
        f"adapter. Fetch the file that you want with `hf download {model} FILE`, and name it."
    )
