"""The matrices that a checkpoint gives, and the choice among them."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import cast

import attrs
import torch
import xxhash
from torch import Tensor

from rgcore.base.errors import InputError
from rgcore.plugin.weights import Checkpoint, MatrixRef

_EMBEDDING = re.compile(r"emb|wte|shared", re.I)
_HEAD = re.compile(r"head|output|decoder|projector|emb", re.I)


@attrs.define
class FoundMatrices:
    """The matrices of one checkpoint, and why its other tensors give none."""

    checkpoint: Checkpoint
    matrices: dict[str, MatrixRef] = attrs.Factory(dict)
    skipped: dict[str, str] = attrs.Factory(dict)  # by tensor
    origins: dict[str, tuple[str, ...]] = attrs.Factory(dict)  # the names that a matrix came from

    def keep(self, names: Sequence[str]) -> None:
        """Narrow to these, less any head that was saved as a copy of an embedding."""
        self.matrices = {name: self.matrices[name] for name in names if name in self.matrices}
        outside_blocks = [
            n for n, m in self.matrices.items() if m.block is None and not m.is_factored
        ]
        named = [n for n in outside_blocks if _EMBEDDING.search(n) or _HEAD.search(n)]
        for alike in _possible_ties(
            named, lambda n: (self.matrices[n].shape, self.matrices[n].dtype)
        ):
            for copies in _possible_ties(alike, self._digest):
                embedding = next(filter(_EMBEDDING.search, copies))
                for head in filter(_HEAD.search, copies):
                    if head != embedding:
                        self.skipped[head] = f"it is tied to {embedding}"
                        del self.matrices[head]

    def _digest(self, name: str) -> bytes:
        weights = cast(Tensor, self.matrices[name].view.read(self.checkpoint.tensors))
        return xxhash.xxh3_128_digest(weights.cpu().contiguous().view(torch.uint8).numpy().data)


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


def row_globs(found: Sequence[FoundMatrices], globs: Sequence[str], where: str) -> tuple[str, ...]:
    """A glob also chooses the rows that came from a tensor that it matches.

    Those are spelled out here, since a stored run knows only the names of its rows.
    """
    rows = dict.fromkeys(name for each in found for name in each.matrices)
    derived = defaultdict(list)
    for each in found:
        for name in each.matrices:
            for origin in set(each.origins[name]) - {name}:
                derived[origin].append(name)
    spelled: list[str] = []
    for glob in globs:
        direct = set(_matches(rows, glob))
        more = [row for old in sorted(_matches(derived, glob)) for row in derived[old]]
        spelled += [glob] if direct or not more else []
        spelled += [row for row in more if row not in direct]
        for each in found if not direct and not more else ():
            for name in _matches(each.skipped, glob):
                reason = each.skipped[name]
                raise InputError(f'{where}: "{glob}" matches no row. {name} has none: {reason}.')
    return tuple(dict.fromkeys(spelled))


def _matches(names: Collection[str], glob: str) -> list[str]:
    if not set(glob) & set("*?["):  # a plain name needs no search
        return [glob] if glob in names else []
    return [name for name in names if name == glob or fnmatch.fnmatchcase(name, glob)]
