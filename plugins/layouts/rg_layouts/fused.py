"""Splits a weight that holds q, k and v, or gate and up, into a matrix for each."""

import attrs
from torch import Tensor

from rgcore import Inventory, Layout, MatrixRef, Slice, Tensors, View, Weights

from .arrangements import FUSED, Arrangement, Part, find_arrangement, total_rows
from .common import misfit, whole_numbers
from .configs import ModelConfigs
from .names import part_name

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
        if not self.source.factor_names:
            return ()
        return tuple(f"{self.name}:{part}" for part in ("left", "scales", "right"))

    @property
    def rank(self) -> int | None:
        return getattr(self.source, "rank", None)

    def read(self, tensors: Tensors) -> Weights:
        whole = self.source.read(tensors)
        if isinstance(whole, Tensor):
            return self._take_rows(whole)
        left, *other_factors = whole  # a product's rows are those of its left factor
        return [self._take_rows(left), *other_factors]

    def gradient(self, tensors: Tensors) -> Tensor | None:
        whole = self.source.gradient(tensors)
        return None if whole is None else self._take_rows(whole)

    def _take_rows(self, whole: Tensor) -> Tensor:
        by_period = whole.unflatten(0, (-1, self.period))  # [repeats, period, ...]
        return by_period[:, self.start : self.stop].flatten(0, 1)


class FusedLayout(Layout):
    """With --split: q, k and v, and gate and up, as their own matrices.

    A weight whose arrangement is stated is split even without --split.
    """

    order = 70
    kinds = tuple(_PARTS)

    def apply(self, inventory: Inventory) -> None:
        configs = ModelConfigs(inventory)
        for name, entry in inventory.items():
            if len(entry.shape) != 2 and name not in inventory.confirmed:
                continue
            kind, words = inventory.stated(name, self.kinds)
            if kind:
                _split(inventory, entry, _stated_arrangement(entry, kind, words))
            elif inventory.split:
                _split_if_fused(inventory, configs, entry)


def _split_if_fused(inventory: Inventory, configs: ModelConfigs, entry: MatrixRef) -> None:
    """Split a weight that is named as a fused one, or else note why it stays whole."""
    match = FUSED.search(entry.name)
    if not match or match[1] == "wi":  # T5's `wi` is one matrix, unlike ModernBERT's `Wi`
        return

    parts = []
    if len(entry.shape) == 2:
        parts = find_arrangement(inventory, configs, entry, match)
    if _fits(parts, entry):
        _split(inventory, entry, parts)
    else:
        inventory.note(entry.name, _UNKNOWN)


def _fits(parts: Arrangement, entry: MatrixRef) -> bool:
    """Whether the arrangement, repeated, uses up exactly the entry's rows."""
    if not parts or any(part.rows <= 0 for part in parts):
        return False
    return entry.shape[0] % total_rows(parts) == 0


def _stated_arrangement(entry: MatrixRef, kind: str, words: list[str]) -> Arrangement:
    """The arrangement that the user gave with --layout. With no sizes, the parts are equal."""
    labels = _PARTS[kind]
    form = ":".join([kind, *map(str.upper, labels)])
    if words:
        sizes = whole_numbers(entry.name, form, words)
    else:
        sizes = [entry.shape[0] // len(labels)] * len(labels)

    parts = [Part(label, size) for label, size in zip(labels, sizes, strict=True)]
    if not _fits(parts, entry):
        raise misfit(entry, kind, f"{form}, with sizes whose sum divides its {entry.shape[0]} rows")
    return parts


def _split(inventory: Inventory, entry: MatrixRef, parts: Arrangement) -> None:
    """Replace the entry by one for each part."""
    period = total_rows(parts)
    repeats = entry.shape[0] // period

    members = []
    start = 0
    for part in parts:
        name = part_name(entry.name, part.label)
        stop = start + part.rows
        view: View
        if repeats == 1 and not entry.is_factored:  # a slice can be read without the other rows
            view = Slice(entry.view, (slice(start, stop),))
        else:
            view = Rows(name, entry.view, start, stop, period)

        shape = (repeats * part.rows, *entry.shape[1:])
        matrix_type = f"{entry.type}.{part.label}" if entry.type else None
        members.append(attrs.evolve(entry, name=name, shape=shape, view=view, type=matrix_type))
        start = stop
    inventory.replace([entry.name], *members, confirm=True)
