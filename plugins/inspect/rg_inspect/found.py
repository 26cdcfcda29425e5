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

from rgcore import Checkpoint, MatrixRef
from rgcore.base.errors import InputError

from .matching import Counterpart, Layer

_EMBEDDING = re.compile(r"emb|wte|shared", re.I)
_HEAD = re.compile(r"head|output|decoder|projector|emb", re.I)
# Other vectors, such as a history of losses or an attention mask, may rightly be non-finite.
_PARAMETER = re.compile(r"(^|[./])(weight|bias|scale|gamma|beta|running_mean|running_var)$")


@attrs.define
class FoundMatrices:
    """The matrices of one checkpoint, and why its other tensors give none."""

    checkpoint: Checkpoint
    matrices: dict[str, MatrixRef] = attrs.Factory(dict)
    skipped: dict[str, str] = attrs.Factory(dict)  # by tensor
    origins: dict[str, tuple[str, ...]] = attrs.Factory(dict)  # the names that a matrix came from
    # For a matrix that has taken an earlier checkpoint's name: the name that it is stored under.
    matches: dict[str, Counterpart] = attrs.Factory(dict)
    # If it is an adapter that was added to a base model: the matrices that rest on the base's.
    inherited: set[str] = attrs.Factory(set)

    def layers(self) -> dict[str, Layer]:
        """The matrices, as the matcher takes them."""
        return {
            name: Layer(matrix.shape, matrix.type, matrix.block)
            for name, matrix in self.matrices.items()
        }

    def keep(self, names: Sequence[str]) -> None:
        """Narrow to these, less any head that was saved as a copy of an embedding."""
        self.matrices = {name: self.matrices[name] for name in names if name in self.matrices}
        candidates = [name for name in self.matrices if self._may_be_tied(name)]
        # Shapes are compared first, so that weights are read only where a tie is possible.
        for alike in _possible_ties(candidates, self._shape_and_dtype):
            for copies in _possible_ties(alike, self._digest):
                self._skip_heads(copies)

    def non_finite_vectors(self) -> list[str]:
        """The biases, norms' scales and one-output heads that hold NaN or infinity."""
        names = []
        for name, tensor in self.checkpoint.tensors.items():
            is_vector = sum(side > 1 for side in tensor.shape) <= 1
            is_readable = "float" in tensor.dtype and not tensor.problem
            if not (name in self.skipped and is_vector and is_readable and _PARAMETER.search(name)):
                continue
            if not tensor.read(()).cpu().double().isfinite().all():
                names.append(name)
        return names

    def _may_be_tied(self, name: str) -> bool:
        matrix = self.matrices[name]
        if matrix.block is not None or matrix.is_factored:
            return False
        return bool(_EMBEDDING.search(name) or _HEAD.search(name))

    def _skip_heads(self, copies: Sequence[str]) -> None:
        embedding = next(name for name in copies if _EMBEDDING.search(name))
        for name in copies:
            if name != embedding and _HEAD.search(name):
                self.skipped[name] = f"it is tied to {embedding}"
                del self.matrices[name]

    def _shape_and_dtype(self, name: str) -> Hashable:
        return self.matrices[name].shape, self.matrices[name].dtype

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
        through_origins = []
        for origin in sorted(_matches(derived, glob)):
            through_origins += derived[origin]
        if direct:
            spelled.append(glob)
        elif not through_origins:
            _refuse_skipped(found, glob, where)
            spelled.append(glob)  # it is refused later, with a suggestion
        spelled += [row for row in through_origins if row not in direct]
    return tuple(dict.fromkeys(spelled))


def _refuse_skipped(found: Sequence[FoundMatrices], glob: str, where: str) -> None:
    """If a glob that chooses no row matches a skipped tensor, say why that was skipped."""
    for each in found:
        names = _matches(each.skipped, glob)
        if names:
            reason = each.skipped[names[0]]
            raise InputError(f'{where}: "{glob}" matches no row. {names[0]} has none: {reason}.')


def _matches(names: Collection[str], glob: str) -> list[str]:
    if not set(glob) & set("*?["):  # a plain name needs no search
        return [glob] if glob in names else []
    return [name for name in names if name == glob or fnmatch.fnmatchcase(name, glob)]
