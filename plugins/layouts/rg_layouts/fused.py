"""One weight that holds q, k and v, or gate and up, as a matrix for each."""

import attrs
from torch import Tensor

from rgcore import Inventory, Layout, MatrixRef, Slice, Tensors, View, Weights

from .arrangements import FUSED, Arrangement, arrangement
from .common import ModelConfigs, misfit, part_name, whole_numbers

_PARTS = {"qkv": ("q", "k", "v"), "gate-up": ("gate", "up"), "up-gate": ("up", "gate")}
_UNKNOWN = (
    "it stays whole, since rg cannot tell how its parts are arranged. State that with "
    "--layout GLOB=qkv:Q:K:V or GLOB=gate-up"
)


@attrs.frozen
class Rows(View):
    """Of each `period` rows of another view, those from `start` to `stop`."""

    name: str
    source: View
    start: int
    stop: int
    period: int

    @property
    def factor_names(self) -> tuple[str, ...]:
        parts = ("left", "scales", "right") if self.source.factor_names else ()
        return tuple(f"{self.name}:{part}" for part in parts)

    @property
    def rank(self) -> int | None:
        return getattr(self.source, "rank", None)

    def read(self, tensors: Tensors) -> Weights:
        whole = self.source.read(tensors)
        return self._of(whole) if isinstance(whole, Tensor) else [self._of(whole[0]), *whole[1:]]

    def gradient(self, tensors: Tensors) -> Tensor | None:
        whole = self.source.gradient(tensors)
        return None if whole is None else self._of(whole)

    def _of(self, whole: Tensor) -> Tensor:
        return whole.unflatten(0, (-1, self.period))[:, self.start : self.stop].flatten(0, 1)


class FusedLayout(Layout):
    """A weight whose arrangement is stated is split even if the others are not."""

    order, kinds = 70, tuple(_PARTS)

    def apply(self, inventory: Inventory) -> None:
        configs = ModelConfigs(inventory)
        for name, entry in inventory.items():
            if len(entry.shape) != 2 and name not in inventory.confirmed:
                continue
            kind, words = inventory.stated(name, self.kinds)
            if kind:
                _split(inventory, entry, _stated(entry, kind, words))
            elif inventory.split and (found := FUSED.search(name)) and found[1] != "wi":  # T5's
                is_plain = len(entry.shape) == 2
                parts = arrangement(inventory, configs, entry, found) if is_plain else []
                if _fits(parts, entry):
                    _split(inventory, entry, parts)
                else:
                    inventory.note(name, _UNKNOWN)


def _fits(parts: Arrangement, entry: MatrixRef) -> bool:
    sizes = [size for _, size in parts]
    return min(sizes, default=0) > 0 and entry.shape[0] % sum(sizes) == 0


def _stated(entry: MatrixRef, kind: str, words: list[str]) -> Arrangement:
    labels = _PARTS[kind]
    form = ":".join([kind, *map(str.upper, labels)])
    equal = [entry.shape[0] // len(labels)] * len(labels)
    sizes = whole_numbers(entry.name, form, words) if words else equal
    if not _fits(parts := list(zip(labels, sizes, strict=True)), entry):
        raise misfit(entry, kind, f"{form}, with sizes whose sum divides its {entry.shape[0]} rows")
    return parts


def _split(inventory: Inventory, entry: MatrixRef, parts: Arrangement) -> None:
    period, start, members = sum(size for _, size in parts), 0, []
    for label, size in parts:
        name = part_name(entry.name, label)
        view: View = Rows(name, entry.view, start, start + size, period)
        if period == entry.shape[0] and not entry.is_factored:
            view = Slice(entry.view, (slice(start, start + size),))
        shape = (entry.shape[0] // period * size, *entry.shape[1:])
        kind = f"{entry.type}.{label}" if entry.type else None
        members.append(attrs.evolve(entry, name=name, shape=shape, view=view, type=kind))
        start += size
    inventory.replace([entry.name], *members, confirm=True)
