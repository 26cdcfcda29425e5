"""The checkpoints that a path or a model id stands for, whichever plugins read them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rgcore import Checkpoint, open_run
from rgcore.base.console import note
from rgcore.base.errors import InputError, describe
from rgcore.seams.runs import is_run
from rgcore.seams.specs import Registry

from .reader import Reader
from .stamps import open_watched
from .steps import known_steps, pattern

MAX_NAMED = 5  # paths in one note
# What trainers save beside the weights. Each is a whole word, so optimized_100.pt is not one.
_NOT_WEIGHTS = re.compile(
    r"(optim(izers?)?|.*optim_states|schedulers?|scaler|rng_state|random_states|training_args)"
    r"(?![a-z])",
    re.I,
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
            found = [open_watched(self._reader_of_file(path), path)]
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
        claimant = self._claimant(path)
        if claimant:
            return claimant
        for reader in self._readers:
            if reader.recognises(start):
                return reader
        raise InputError(f"{path} is not a checkpoint that rg reads ({self._known_formats()}).")

    def _fetch(self, name: str) -> list[Checkpoint]:
        """The checkpoints for a name that is no path here, such as a model's id on a hub."""
        is_file_name = name.lower().endswith(self._suffixes())
        if not is_file_name:
            for reader in self._readers:
                found = reader.fetch(name)
                if found:
                    return _by_step(name, found)
        raise InputError(f"{name} does not exist.")

    def _folder(self, folder: Path) -> list[Checkpoint]:
        """The one model that a folder is, or the series in it and in its numbered subfolders."""
        if is_run(folder):  # whose weight files are no series
            return self._final_weights(folder)
        subfolders = [child for child in _children(folder) if child.is_dir()]
        numbered = [child for child in subfolders if _has_number(child)]
        reader = self._claimant(folder)
        if reader:
            numbered = [child for child in numbered if not _PART_OF_A_MODEL.match(child.name)]
            if len(numbered) < 2:
                model = open_watched(reader, folder)
                _note_left_out(f"since {folder} is a model itself", numbered)
                return [model]
        series = self._own(folder)
        empty = []
        crowded = []
        for child in numbered:
            own = self._own(child)
            if len(own) > 1:
                note(f"Left out, holding several checkpoints: {child}")
                crowded.append(child)
            elif own:
                series += own
            else:
                empty.append(child)
        if not series and (folder / "checkpoints").is_dir():
            return self._folder(folder / "checkpoints")
        _note_left_out("holding no weights that rg reads", empty)
        if not reader:
            state = [x for x in sorted(folder.iterdir()) if _NOT_WEIGHTS.match(x.name)]
            state = [x for x in state if x.is_dir() or self._claimant(x)]
            _note_left_out("being named like a trainer's state and not like weights", state)
        unnumbered = [x for x in subfolders if not _has_number(x) and self._holds_weights(x)]
        _note_left_out("being a folder with no step in its name", unnumbered)
        if not series and crowded:
            raise InputError(f"{folder} is not one series. Name a subfolder, such as {crowded[0]}.")
        if not series:
            raise InputError(f"{folder} holds no checkpoint ({self._known_formats()}).")
        return _by_step(folder, _one_series(folder, series))

    def _final_weights(self, run_folder: Path) -> list[Checkpoint]:
        # The last finite weights of a run that diverged can look healthy by themselves.
        if open_run(run_folder).status == "diverged":
            note(f"The run in {run_folder} diverged. Use rg report to see what went wrong.")
        return self.open(str(run_folder / "final.safetensors"))

    def _holds_weights(self, folder: Path) -> bool:
        try:
            return any(self._claimant(path) for path in (folder, *_children(folder)))
        except (OSError, InputError):  # such as lost+found; it is none of the series anyway
            return False

    def _own(self, folder: Path) -> list[Checkpoint]:
        """The folder's model, or else its files; of one that is in two formats, the better."""
        folder_reader = self._claimant(folder)
        if folder_reader:
            return [open_watched(folder_reader, folder)]
        claims = [(file, self._claimant(file)) for file in _children(folder) if file.is_file()]
        files = [(file, reader) for file, reader in claims if reader]
        has_series = sum(_has_number(file) for file, _ in files) > 1
        found: dict[str, Checkpoint] = {}
        parts: set[Path] = set()
        repeated = []
        for file, reader in sorted(files, key=lambda pair: pair[1].rank):
            if file in parts:
                continue
            if file.stem in found:
                repeated.append(file)
                continue
            try:
                checkpoint = open_watched(reader, file)
            except InputError as error:
                if _has_number(file) or not has_series:
                    raise
                note(f"Left out: {error}")  # a tokenizer or a data set, as a rule
                continue
            found.setdefault(Path(checkpoint.label).stem, checkpoint)
            parts.update(checkpoint.files)
        _note_left_out("since the same name is there in a better format", repeated)
        return list(found.values())


def _note_left_out(reason: str, paths: Sequence[Path]) -> None:
    if not paths:
        return
    names = ", ".join(map(str, paths[:MAX_NAMED]))
    if len(paths) > MAX_NAMED:
        names += f" and {len(paths) - MAX_NAMED:,} more"
    note(f"Left out, {reason}: {names}")


def _readers(registry: Registry) -> Iterator[Reader]:
    for plugin in registry.plugins:
        for name, config in plugin.provides.get("reader", {}).items():
            try:
                yield config().build()
            except Exception as error:  # a broken one stops only its users
                note(f'The reader "{name}" of plugin "{plugin.name}" is broken: {describe(error)}')


def _children(folder: Path) -> list[Path]:
    visible = (child for child in folder.iterdir() if not child.name.startswith("."))
    return sorted(child for child in visible if not _NOT_WEIGHTS.match(child.name))


def _has_number(path: Path) -> bool:
    return bool(re.search("[0-9]", path.name))


def _one_series(folder: Path, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Those with numbers in their names, and any such as "last" that stores a step of its own."""
    names = {each: os.path.relpath(each.label, folder) for each in checkpoints}
    series = [each for each in checkpoints if re.search("[0-9]", names[each])]
    unnumbered = [each for each in checkpoints if each not in series]

    patterns = sorted({pattern(names[each]) for each in series})
    if len(patterns) > 1:
        raise InputError(
            f"{folder} holds more than one series ({', '.join(patterns[:MAX_NAMED])}). "
            "Name the files, oldest first."
        )
    if not series or (len(series) == 1 and any(each.step is None for each in checkpoints)):
        return checkpoints

    steps = {each.step for each in series}
    for each in unnumbered:
        if None in steps or each.step is None or each.step in steps:
            note(f"Left out, having no step of its own to place it by: {each.label}")
        else:
            series.append(each)
            steps.add(each.step)
    return series


def _by_step(where: object, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """For checkpoints that nobody has put in order."""
    steps = known_steps(checkpoints)
    if steps is None:
        examples = ", ".join(each.label for each in checkpoints[:3])
        raise InputError(
            f"{where} holds several checkpoints, and neither their names nor their contents put "
            f"them in an order of steps ({examples}). Name one, or name them all, oldest first, "
            "or put the step in each name, as in step=100."
        )
    return [each for _, each in sorted(zip(steps, checkpoints, strict=True))]
