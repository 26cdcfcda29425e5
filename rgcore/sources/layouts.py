"""Which of a checkpoint's tensors are weight matrices, and what they are called."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import attrs
import torch
import xxhash

from ..kernels.matrices import too_large
from ..plugin.weights import Checkpoint, MatrixRef, StoredTensor, Whole

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_EMBEDDING = re.compile(r"emb|wte|shared", re.I)
_HEAD = re.compile(r"head|output|decoder|projector|emb", re.I)


@attrs.define
class FoundMatrices:
    """The matrices of one checkpoint, and why its other tensors give none."""

    checkpoint: Checkpoint
    matrices: dict[str, MatrixRef] = attrs.Factory(dict)
    skipped: dict[str, str] = attrs.Factory(dict)  # by tensor

    def keep(self, names: Sequence[str]) -> None:
        """Narrow to these, less any head that was saved as a copy of an embedding."""
        self.matrices = {name: self.matrices[name] for name in names if name in self.matrices}
        outside_blocks = [name for name, matrix in self.matrices.items() if matrix.block is None]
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
        return xxhash.xxh3_128_digest(
            self.checkpoint.tensors[name].read(()).contiguous().view(torch.uint8).numpy().data
        )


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


def find_matrices(checkpoint: Checkpoint) -> FoundMatrices:
    found, owners = FoundMatrices(checkpoint), dict[Hashable, str]()
    for name, tensor in checkpoint.tensors.items():
        if reason := unsuitable(tensor):
            found.skipped[name] = reason
        elif tensor.memory and owners.setdefault(tensor.memory, name) != name:
            found.skipped[name] = f"it is tied to {owners[tensor.memory]}"
        else:
            found.matrices[name] = _whole(name, tensor)
    return found


def unsuitable(tensor: StoredTensor) -> str | None:
    if tensor.problem:
        return tensor.problem
    if len(tensor.shape) < 2:
        return "it is a vector or a scalar"
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    if min(rows, columns) < 2:
        return "it flattens to a single row or column"
    if tensor.dtype not in _FLOATS:
        return f"it holds {tensor.dtype}, not floating-point weights"
    return too_large(rows, columns)


def _whole(name: str, tensor: StoredTensor) -> MatrixRef:
    matrix = MatrixRef(name, tensor.shape, tensor.dtype, Whole(name))
    found = re.search(r"(?:^|\.)([0-9]+)\.(.+?)(?:\.weight)?$", name)
    if not found or found[2] == "weight":
        return matrix
    return attrs.evolve(matrix, type=found[2], block=int(found[1]))
