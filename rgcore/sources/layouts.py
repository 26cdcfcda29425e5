"""Which of a checkpoint's tensors are weight matrices, and what they are called."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch
import xxhash
from torch import Tensor

from ..analysis.analyzer import Described, check_analysis_memory
from ..kernels.matrices import too_large
from .formats import Entry

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_OPTIMIZER = re.compile(r"optim|^opts?(_|$)|^exp_avg|^momentum_buffer$", re.I)
_EMBEDDING = re.compile(r"emb|wte|shared", re.I)
_HEAD = re.compile(r"head|output|decoder|projector|emb", re.I)


def natural(text: str) -> list[str | int]:
    """A sort key that puts 9 before 10."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if at % 2 else part.lower() for at, part in enumerate(parts)]


class Checkpoint:
    def __init__(self, label: str, entries: Sequence[Entry]) -> None:
        self.label = label
        self.matrices: dict[str, Described] = {}
        self.skipped: dict[str, str] = {}  # name -> reason
        self._entries: dict[str, Entry] = {}
        owners: dict[Hashable, str] = {}
        for name, entry in zip(_names(entries), entries, strict=True):
            if reason := _unsuitable(entry):
                self.skipped[name] = reason
            elif entry.memory and owners.setdefault(entry.memory, name) != name:
                self.skipped[name] = f"it is tied to {owners[entry.memory]}"
            else:
                self._entries[name] = entry
                self.matrices[name] = _describe(name, entry)

    def read(self, name: str) -> Tensor:
        return self._entries[name].read().detach()

    def original_name(self, name: str) -> str:
        return ".".join(self._entries[name].keys)

    def keep(self, names: Sequence[str]) -> None:
        """Narrow to these, less any head that was saved as a copy of an embedding."""
        self.matrices = {name: self.matrices[name] for name in names if name in self.matrices}
        check_analysis_memory(None, self.matrices.values())
        outside_blocks = [name for name, matrix in self.matrices.items() if matrix.block is None]
        named = [n for n in outside_blocks if _EMBEDDING.search(n) or _HEAD.search(n)]
        for alike in _possible_ties(
            named, lambda n: (self._entries[n].shape, self._entries[n].dtype)
        ):
            for copies in _possible_ties(alike, self._digest):
                embedding = next(filter(_EMBEDDING.search, copies))
                for head in filter(_HEAD.search, copies):
                    if head != embedding:
                        self.skipped[head] = f"it is tied to {embedding}"
                        del self.matrices[head]

    def _digest(self, name: str) -> bytes:
        return xxhash.xxh3_128_digest(self.read(name).contiguous().view(torch.uint8).numpy().data)


def _possible_ties(names: Sequence[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """The groups with one key that have an embedding, a head, and more than one member."""
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return [
        group
        for group in groups.values()
        if len(group) > 1 and any(map(_EMBEDDING.search, group)) and any(map(_HEAD.search, group))
    ]


def _unsuitable(entry: Entry) -> str | None:
    if entry.problem:
        return entry.problem
    if len(entry.keys) > 1 and any(map(_OPTIMIZER.search, entry.keys)):
        return "it is optimizer state"
    if len(entry.shape) < 2:
        return "it is a vector or a scalar"
    rows, columns = entry.shape[0], math.prod(entry.shape[1:])
    if min(rows, columns) < 2:
        return "it flattens to a single row or column"
    if entry.dtype not in _FLOATS:
        return f"it holds {entry.dtype}, not floating-point weights"
    return too_large(rows, columns)


def _names(entries: Sequence[Entry]) -> list[str]:
    """Without wrappers' prefixes, and without the key that all the weights are nested under."""
    paths = [entry.keys[:-1] for entry in entries if not _unsuitable(entry)]
    outer = tuple(os.path.commonprefix(paths))  # noqa: RUF071
    depth = len(outer)
    inner = [
        entry.keys[depth:] if entry.keys[:-1][:depth] == outer else entry.keys for entry in entries
    ]
    short = [_WRAPPERS.sub("", ".".join(keys)) for keys in inner]
    counts = Counter(short)
    return [
        name if counts[name] == 1 else "/".join(entry.keys)
        for name, entry in zip(short, entries, strict=True)
    ]


def _describe(name: str, entry: Entry) -> Described:
    found = re.search(r"(?:^|\.)([0-9]+)\.(.+?)(?:\.weight)?$", name)
    if not found or found[2] == "weight":
        return Described(name, entry.shape, entry.dtype)
    return Described(name, entry.shape, entry.dtype, type=found[2], block=int(found[1]))
