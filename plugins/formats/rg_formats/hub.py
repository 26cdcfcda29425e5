"""Fetches models from the Hugging Face hub, by names such as org/model or org/model@step*."""

import contextlib
import fnmatch
import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from rgcore import Checkpoint, InputError, first_line, note, require

from .model_folders import INDEX, WEIGHT_FILES, configured_file, open_weights, weight_map
from .sidecars import CONFIGS, TRAINER_STATE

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


def fetch_models(name: str) -> Sequence[Checkpoint]:
    """A checkpoint for each revision that the name stands for, or none if it names no model."""
    match = _MODEL_ID.fullmatch(name)
    if not match:
        return ()
    model, revision = match.groups()
    if "/" in model and Path(model).parent.exists():  # it is a mistyped path in a local folder
        return ()

    if revision and glob.escape(revision) != revision:
        return [_download(model, each) for each in _matching_revisions(model, revision)]
    return [_download(model, revision)]


def _matching_revisions(model: str, pattern: str) -> list[str]:
    """The model's branches and tags that match a glob."""
    with _hub_errors(f"{model}@{pattern}"):
        refs = require("huggingface_hub", "hub").list_repo_refs(model)
    known = sorted({ref.name for ref in (*refs.branches, *refs.tags)})
    matching = [revision for revision in known if fnmatch.fnmatchcase(revision, pattern)]
    if not matching:
        raise InputError(
            f"No branch or tag of {model} matches {pattern}. It has: {', '.join(known[:20])}."
        )
    note(f"Fetching {len(matching):,} of the revisions of {model}.")
    return matching


def _download(model: str, revision: str | None) -> Checkpoint:
    """Fetch only the weights that will be read: a repository often has them in several formats."""
    label = f"{model}@{revision}" if revision else model

    def fetch(*names: str) -> Path:
        """Download those of the files that exist, and return the folder that they are in."""
        patterns = [glob.escape(name) for name in names]
        with _hub_errors(label):
            download = require("huggingface_hub", "hub").snapshot_download
            return Path(download(model, revision=revision, allow_patterns=patterns))

    # Most models have one of the first two files, so those come with the configs.
    usual_files = WEIGHT_FILES[:2]
    folder = fetch(*CONFIGS, TRAINER_STATE, *usual_files)
    candidates = list(WEIGHT_FILES[:-1])  # the last is a folder
    configured = configured_file(folder)
    if configured:
        candidates = [configured.relative_to(folder).as_posix()]

    for name in candidates:
        if name not in usual_files:
            fetch(name)
        main = folder / name
        if main.is_file():
            if name.endswith(INDEX):
                fetch(*set(weight_map(main).values()))
            return attrs.evolve(open_weights(main), label=label)
    raise InputError(
        f"The hub's {label} has no model.safetensors, pytorch_model.bin, index of shards or "
        f"adapter. Fetch the file that you want with `hf download {model} FILE`, and name it."
    )


@contextlib.contextmanager
def _hub_errors(label: str) -> Iterator[None]:
    """Turn an error of the hub library into one message for the user."""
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
    if error.__cause__:
        return _hub_cause(error.__cause__)
    return first_line(error)
