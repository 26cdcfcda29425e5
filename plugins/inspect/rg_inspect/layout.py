"""What rg asks of a way to store weights."""

from __future__ import annotations

import fnmatch
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

import attrs

from rgcore import Checkpoint, MatrixRef, Tensors, View, Whole
from rgcore.base.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from rgcore.seams.writer import Index

_IN_A_BLOCK = re.compile(r"(?:^|[./])([0-9]+)[./](.+?)(?:\.weight)?$")


@attrs.frozen
class Skipped:
    """A tensor that gives no matrix, and why."""

    name: str  # of the tensor
    reason: str  # it follows the word "because"


@attrs.frozen
class Slice(View):
    """Part of another view. Only that part is read, if the view is `Whole` or has `read_part`."""

    source: View  # the view of the whole
    index: Index  # the part

    def read(self, tensors: Tensors) -> Tensor:
        """That part of the source's weights."""
        if isinstance(self.source, Whole):
            return tensors[self.source.name].read(self.index)
        read_part = getattr(self.source, "read_part", None)
        if read_part:
            return cast("Tensor", read_part(tensors, self.index))
        return cast("Tensor", self.source.read(tensors))[self.index]

    def gradient(self, tensors: Tensors) -> Tensor | None:
        """That part of the source's gradient."""
        whole = self.source.gradient(tensors)
        return None if whole is None else whole[self.index]


class Inventory(Mapping[str, MatrixRef]):
    """A checkpoint's tensors, of any shape, as the layouts so far have understood them.

    An entry leaves only by `replace` or `skip`, so each tensor ends in a row or a reason.
    Looping over the inventory while changing it is safe: entries that have left are passed over.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: Mapping[str, nn.Module],
        statements: Sequence[tuple[str, str]] = (),
        split: bool = False,
    ) -> None:
        self.checkpoint = checkpoint  # whose tensors these are
        self.layers = layers  # the submodules by name, if the checkpoint is live
        self.split = split  # whether fused weights are wanted in parts
        self.skipped: list[Skipped] = []  # so far
        self.confirmed: set[str] = set()  # the entries whose first axis is surely the output
        self.origins: dict[str, tuple[str, ...]] = {}  # all the names that each entry came from
        self.tests: dict[str, Callable[[Tensors], str | None]] = {}  # given to `skip_if`
        self.unused = list(statements)  # (glob, kind), until a layout asks for it
        self._statements = statements
        self._entries: dict[str, MatrixRef] = {}

    def __getitem__(self, name: str) -> MatrixRef:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in list(self._entries) if name in self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: MatrixRef) -> None:
        """An entry without a `type` gets that and its `block` from its name."""
        if entry.name in self._entries:
            raise InputError(f"{self.checkpoint.label} gives two matrices named {entry.name}.")
        found = None if entry.type else _IN_A_BLOCK.search(entry.name)
        if found and found[2] != "weight":
            entry = attrs.evolve(entry, type=found[2], block=int(found[1]))
        self._entries[entry.name] = entry
        self.origins.setdefault(entry.name, (entry.name,))

    def replace(self, names: Sequence[str], *entries: MatrixRef, confirm: bool = False) -> None:
        """Replace the entries in `names` with `entries`.

        Pass `confirm` if the first axis of each new entry is known to be its outputs.
        An entry with more than two axes is analysed only if it is confirmed.
        """
        if not entries:
            raise ValueError(f"nothing replaces {', '.join(names)}; skip it, with a reason")
        origins = tuple(dict.fromkeys(old for name in names for old in self.origins[name]))
        for name in names:
            del self._entries[name]
            self.confirmed.discard(name)
        for entry in entries:
            self.add(entry)
            self.origins[entry.name] = origins if entry.name in origins else (*origins, entry.name)
            if confirm:
                self.confirmed.add(entry.name)

    def skip(self, name: str, reason: str) -> None:
        """Remove an entry, for a reason that follows the word "because"."""
        del self._entries[name]
        self.note(name, reason)

    def skip_if(self, name: str, test: Callable[[Tensors], str | None]) -> None:
        """Skip an entry by its numbers: `test` reads them later, and returns a reason or None.

        In a series, the entry is skipped only if every checkpoint gives a reason.
        """
        self.tests[name] = test

    def note(self, name: str, reason: str) -> None:
        """List it among the skipped, and leave any entry of that name in place."""
        self.skipped.append(Skipped(name, reason))

    def _matches(self, name: str, glob: str) -> bool:
        return any(old == glob or fnmatch.fnmatchcase(old, glob) for old in self.origins[name])

    def stated(self, name: str, kinds: Collection[str]) -> tuple[str, list[str]]:
        """Which of these kinds the user gave it, or "", and the words after the kind's colons."""
        given = set()
        for glob, kind in self._statements:
            if kind.partition(":")[0] in kinds and self._matches(name, glob):
                given.add(kind)
                self.unused = [each for each in self.unused if each != (glob, kind)]
        if len(given) > 1:
            raise InputError(f"{name} is stated to be {' and '.join(sorted(given))}. Keep one.")
        kind, *arguments = given.pop().split(":") if given else [""]
        return kind, arguments


class Layout(ABC):
    """Tells which matrices some stored tensors stand for."""

    # Layouts take turns by this, then by name. The bundled ones are at 10, 20, ... 70.
    order: ClassVar[int] = 0
    kinds: ClassVar[tuple[str, ...]] = ()  # that a user may state, as in --layout GLOB=KIND

    @abstractmethod
    def apply(self, inventory: Inventory) -> None:
        """Replace or skip the entries that it knows, and leave the rest.

        It goes by names, shapes and configs, and reads no weights. The `repr` of its views must
        tell how they read, in the same words in every process.
        """
