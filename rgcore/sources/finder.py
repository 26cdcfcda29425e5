"""The checkpoints that a path or a model id stands for, whichever plugins read them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..base.console import note
from ..base.errors import InputError, describe
from ..plugin.readers import Reader
from ..plugin.registry import Registry
from ..plugin.weights import Checkpoint
from ..store.folder import RunFolder
from .steps import known_steps, pattern

_NOT_WEIGHTS = re.compile(
    r"\.|optim|.*optim_states|scheduler|scaler|rng_state|random_states|training_args", re.I
)
_PART_OF_A_MODEL = re.compile(r"[0-9]+_[A-Z]")  # as in 2_Dense


class Finder:
    """Hands each path to the reader that claims it, and searches the folders that none does."""

    def __init__(self, registry: Registry) -> None:
        self._readers = sorted(_readers(registry), key=lambda reader: reader.rank)
        self._opened: set[Path] = set()  # the arguments so far
        self._parts: set[Path] = set()  # the files of their checkpoints

    def open(self, argument: str) -> list[Checkpoint]:
        path = Path(argument).expanduser()
        if path in self._parts and path not in self._opened:
            return []  # another shard of a checkpoint that is already there
        if os.path.isdir(path):
            found = self._folder(path)
        elif os.path.exists(path):
            found = [self._reader_of_file(path).open(path)]
        else:
            found = self._fetch(argument)
        self._opened.add(path)
        self._parts.update(file for each in found for file in each.files)
        return found

    def _claimant(self, path: Path) -> Reader | None:
        return next((reader for reader in self._readers if reader.claims(path)), None)

    def _suffixes(self) -> tuple[str, ...]:
        return tuple(suffix for reader in self._readers for suffix in reader.suffixes)

    def _known_formats(self) -> str:
        return ", ".join(self._suffixes()) or "no reader is installed; see rg list-plugins"

    def _reader_of_file(self, path: Path) -> Reader:
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the checkpoint as a file.")
        with path.open("rb") as file:
            start = file.read(64)
        recognising = (reader for reader in self._readers if reader.recognises(start))
        if reader := self._claimant(path) or next(recognising, None):
            return reader
        raise InputError(f"{path} is not a checkpoint that rg reads ({self._known_formats()}).")

    def _fetch(self, name: str) -> list[Checkpoint]:
        for reader in () if name.lower().endswith(self._suffixes()) else self._readers:
            if found := reader.fetch(name):
                return _by_step(name, found)
        raise InputError(f"{name} does not exist.")

    def _folder(self, folder: Path) -> list[Checkpoint]:
        if RunFolder(folder).exists():  # whose weight files are no series
            return self.open(str(folder / "final.safetensors"))
        numbered = [child for child in _children(folder) if child.is_dir() and _has_number(child)]
        if reader := self._claimant(folder):
            numbered = [child for child in numbered if not _PART_OF_A_MODEL.match(child.name)]
            if len(numbered) < 2:
                return [reader.open(folder)]
        series = self._own(folder)
        for child in numbered:
            if len(own := self._own(child)) > 1:
                note(f"Left out, holding several checkpoints: {child}")
            else:
                series += own
        if not series and (folder / "checkpoints").is_dir():
            return self._folder(folder / "checkpoints")
        if not series:
            raise InputError(f"{folder} holds no checkpoint ({self._known_formats()}).")
        return _by_step(folder, _one_series(folder, series))

    def _own(self, folder: Path) -> list[Checkpoint]:
        """The folder's model, or else its files; of one that is in two formats, the better."""
        if reader := self._claimant(folder):
            return [reader.open(folder)]
        files = [(x, by) for x in _children(folder) if x.is_file() and (by := self._claimant(x))]
        has_series = sum(_has_number(file) for file, _ in files) > 1
        found, parts = dict[str, Checkpoint](), set[Path]()
        for file, reader in sorted(files, key=lambda pair: pair[1].rank):
            if file in parts or file.stem in found:
                continue
            try:
                checkpoint = reader.open(file)
            except InputError as error:
                if _has_number(file) or not has_series:
                    raise
                note(f"Left out: {error}")  # a tokenizer or a data set, as a rule
                continue
            found.setdefault(Path(checkpoint.label).stem, checkpoint)
            parts.update(checkpoint.files)
        return list(found.values())


def _readers(registry: Registry) -> Iterator[Reader]:
    for plugin in registry.plugins:
        for name, config in plugin.provides.get("reader", {}).items():
            try:
                yield config().build()
            except Exception as error:  # a broken one stops only its users
                note(f'The reader "{name}" of plugin "{plugin.name}" is broken: {describe(error)}')


def _children(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not _NOT_WEIGHTS.match(child.name))


def _has_number(path: Path) -> bool:
    return bool(re.search("[0-9]", path.name))


def _one_series(folder: Path, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Those with numbers in their names, and any such as "last" that stores a step of its own."""
    patterns = {each: pattern(os.path.relpath(each.label, folder)) for each in checkpoints}
    series = [x for x in checkpoints if patterns[x] != os.path.relpath(x.label, folder)]
    if len(kinds := sorted({patterns[each] for each in series})) > 1:
        raise InputError(
            f"{folder} holds more than one series ({', '.join(kinds[:5])}). "
            "Name the files, oldest first."
        )
    if not series or (len(series) == 1 and any(each.step is None for each in checkpoints)):
        return checkpoints
    steps = {each.step for each in series}
    for each in [each for each in checkpoints if each not in series]:
        if None in steps or each.step is None or each.step in steps:
            note(f"Left out, having no step of its own to place it by: {each.label}")
        else:
            series.append(each)
            steps.add(each.step)
    return series


def _by_step(where: object, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """For checkpoints that nobody has put in order."""
    if (steps := known_steps(checkpoints)) is None:
        examples = ", ".join(each.label for each in checkpoints[:3])
        raise InputError(
            f"{where} holds several checkpoints, and neither their names nor their contents put "
            f"them in an order of steps ({examples}). Name one, or name them all, oldest first, "
            "or put the step in each name, as in step=100."
        )
    return [each for _, each in sorted(zip(steps, checkpoints, strict=True))]
