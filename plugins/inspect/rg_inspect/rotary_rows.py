"""Puts the rows of a GGUF file's q and k matrices into the order of the model beside it.

Rotary embeddings turn a head's rows in pairs. The transformers library pairs row i with row
i + half of the head, and llama.cpp pairs neighbours, so converting Llama reorders the rows. Other
architectures are converted as they are, and Meta's own files have llama.cpp's order already. So the
weights decide: the order is the one in which the two models' rows agree.
"""

from collections.abc import Mapping
from typing import Any, cast

import attrs
import torch
from torch import Tensor

from rgcore import Tensors, View

from .found import FoundMatrices
from .matching import BY_GGUF_NAME, Counterpart

_ROTATED = (".attn_q.", ".attn_k.")


@attrs.frozen
class ReorderedRows(View):
    """Another view, with the rows of each head taken as a grid of this shape and transposed."""

    source: View
    grid: tuple[int, int]

    def read(self, tensors: Tensors) -> Tensor:
        return _reordered(cast(Tensor, self.source.read(tensors)), self.grid)


def in_order_of(earlier: FoundMatrices, found: FoundMatrices) -> FoundMatrices:
    """`found`, with its q and k rows in the order that `earlier` has them in."""
    metadata = found.checkpoint.config.get("gguf") or earlier.checkpoint.config.get("gguf")
    names = [name for name, match in found.matches.items() if _is_rotated(name, match)]
    head_size = _head_size(metadata) if metadata and names else None
    if head_size is None:
        return found
    names = [name for name in names if found.matrices[name].shape[0] % head_size == 0]
    if not names:
        return found

    # A converter treats every block alike, so the smallest matrix settles it for all.
    sample = min(names, key=lambda name: found.matrices[name].entries)
    grid = _best_grid(_read(earlier, sample), _read(found, sample), head_size)
    if grid is None:
        return found

    matrices = dict(found.matrices)
    matches = dict(found.matches)
    for name in names:
        matrices[name] = attrs.evolve(matrices[name], view=ReorderedRows(matrices[name].view, grid))
        matches[name] = Counterpart(matches[name].matrix, f"{BY_GGUF_NAME}, rows reordered")
    return attrs.evolve(found, matrices=matrices, matches=matches)


def _is_rotated(name: str, match: Counterpart) -> bool:
    """Either model may be the GGUF file, so either name may be GGUF's."""
    return any(part in name or part in match.matrix for part in _ROTATED)


def _head_size(metadata: Mapping[str, Any]) -> int | None:
    model = metadata.get("general.architecture")
    size = metadata.get(f"{model}.attention.key_length")
    width = metadata.get(f"{model}.embedding_length")
    heads = metadata.get(f"{model}.attention.head_count")
    if size is None and isinstance(width, int) and isinstance(heads, int) and heads > 0:
        size = width // heads
    return size if isinstance(size, int) and size > 0 and size % 2 == 0 else None


def _best_grid(earlier: Tensor, later: Tensor, head_size: int) -> tuple[int, int] | None:
    """The reordering that brings `later` nearest to `earlier`, or None if it is best as it is."""
    half = head_size // 2
    distances: dict[tuple[int, int] | None, float] = {None: float(torch.dist(earlier, later))}
    for grid in ((half, 2), (2, half)):  # from llama.cpp's order, and into it
        distances[grid] = float(torch.dist(earlier, _reordered(later, grid)))
    return min(distances, key=lambda grid: distances[grid])


def _reordered(weights: Tensor, grid: tuple[int, int]) -> Tensor:
    by_head = weights.unflatten(0, (-1, *grid))  # [heads, *grid, inputs]
    return by_head.transpose(1, 2).reshape(weights.shape)


def _read(found: FoundMatrices, name: str) -> Tensor:
    weights = cast(Tensor, found.matrices[name].view.read(found.checkpoint.tensors))
    return weights.cpu().float().nan_to_num(0, 0, 0)
