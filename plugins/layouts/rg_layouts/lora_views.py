"""The views that read a LoRA adapter, and a layer's weight with its adapters added."""

from typing import Any

import attrs
import torch
from torch import Tensor

from rgcore import Tensors, View

from .common import dense


@attrs.frozen
class LiveScale:
    """The scale of a live layer's adapter. It is read each time, since a loop may change it."""

    layer: Any = attrs.field(repr=False)
    adapter: str

    def value(self, tensors: Tensors) -> float:
        return float(self.layer.scaling[self.adapter])


@attrs.frozen
class StoredAlpha:
    """The scale alpha / r, where alpha is a tensor beside the halves."""

    alpha: View
    rank: int

    def value(self, tensors: Tensors) -> float:
        return float(dense(self.alpha, tensors)) / self.rank


Scale = float | LiveScale | StoredAlpha


@attrs.frozen
class LowRank(View):
    """scale B A as factors. The halves may hold one adapter for each of several experts."""

    name: str
    a: View  # [experts * rank, in, ...]
    b: View  # [out, rank * experts, 1, ...]
    rank: int
    scale: Scale
    is_embedding: bool = False  # whose table is [in, out]
    expert: int = 0
    experts: int = 1

    @property
    def factor_names(self) -> tuple[str, ...]:
        return tuple(f"{self.name}:{part}" for part in ("left", "scales", "right"))

    def read(self, tensors: Tensors) -> list[Tensor]:
        # An expert has consecutive rows of A, but interleaved columns of B.
        start = self.expert * self.rank
        right = dense(self.a, tensors).flatten(1)[start : start + self.rank].T  # [in, rank]
        left = dense(self.b, tensors).flatten(1)[:, self.expert :: self.experts]  # [out, rank]

        scale = self.scale if isinstance(self.scale, float) else self.scale.value(tensors)
        dtype = torch.promote_types(left.dtype, torch.float32)
        scales = torch.full((self.rank,), scale, dtype=dtype, device=left.device)
        if self.is_embedding:
            return [right, scales, left]
        return [left, scales, right]


@attrs.frozen
class Adapted(View):
    """A live layer's weight, plus the adapters that its forward pass would add at this moment."""

    base: View
    adapters: tuple[tuple[str, LowRank], ...]  # each with its name
    layer: Any = attrs.field(repr=False)

    def read(self, tensors: Tensors) -> Tensor:
        base = dense(self.base, tensors)
        dtype = torch.promote_types(base.dtype, torch.float32)
        total = base.to(dtype, copy=True).flatten(1)
        for name, adapter in self.adapters:
            sign = self._sign(name)
            if sign:
                left, scales, right = (factor.to(total) for factor in adapter.read(tensors))
                total.addmm_(left * scales, right.T, alpha=sign)
        return total.reshape(base.shape)

    def _sign(self, adapter: str) -> int:
        """Whether the forward pass adds the adapter (1), subtracts it (-1) or does neither (0)."""
        if self.layer.disable_adapters:  # it would first take the merged ones out again
            return -1 if adapter in self.layer.merged_adapters else 0
        if self.layer.merged:
            return 0
        return 1 if adapter in self.layer.active_adapters else 0
