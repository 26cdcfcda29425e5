"""Asks the installed layouts which matrices a checkpoint's tensors stand for."""

import shlex
from collections.abc import Hashable, Mapping, Sequence

from rgcore.base.errors import InputError, PluginError, suggest
from rgcore.kernels.matrices import too_large
from rgcore.plugin.options import Component
from rgcore.plugin.registry import Registry
from rgcore.plugin.weights import Checkpoint, MatrixRef, Whole
from rgcore.spec.structure import choose

from .found import FoundMatrices
from .layout import Inventory, Layout
from .modules import layers_of

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


class Layouts:
    """The installed layouts, and what the user has said: `{glob: "kind,kind"}`, and `split`."""

    def __init__(
        self, registry: Registry, stated: Mapping[str, str] | None = None, split: bool = False
    ) -> None:
        uses = [f"{p.name}:{x}" for p in registry.plugins for x in p.provides.get("layout", {})]
        if not uses:
            why = [f'"{p.name}" is {p.status}. ' for p in registry.plugins if p.status != "ok"]
            raise InputError(f"No plugin provides layouts. {''.join(why)}See rg list-plugins.")
        chosen = [choose("layout", use, registry) for use in uses]
        self.turns: list[tuple[Component, Layout]] = [(x, x.call(x.build)) for x in chosen]
        self.turns.sort(key=lambda turn: (turn[1].order, turn[0].use.split(":")[::-1]))
        stated = {} if stated is None else stated
        is_table = isinstance(stated, Mapping)
        if not is_table or not all(isinstance(x, str) for pair in stated.items() for x in pair):
            raise InputError('layouts must map globs to kinds, as in {"*.w1": "experts"}.')
        if not isinstance(split, bool):
            raise InputError(f"split must be True or False, not {split!r}.")
        self._split, known = split, [kind for _, layout in self.turns for kind in layout.kinds]
        self._stated = [(glob, x.strip()) for glob in stated for x in stated[glob].split(",")]
        for _, kind in self._stated:
            if (name := kind.partition(":")[0]) not in known:
                raise InputError(f'There is no layout "{name}". {suggest(name, known)}')

    def source(self, checkpoint: Checkpoint) -> str:
        """Its label, and how it was read."""
        options = [f"--layout {shlex.quote(f'{glob}={kind}')}" for glob, kind in self._stated]
        return " ".join([checkpoint.label, *["--split"] * self._split, *options])

    def find(self, checkpoints: Sequence[Checkpoint]) -> list[FoundMatrices]:
        inventories = [self.inventory(checkpoint) for checkpoint in checkpoints]
        for glob, kind in self._stated:
            if all((glob, kind) in inventory.unused for inventory in inventories):
                names = [x for x, tensor in checkpoints[0].tensors.items() if len(tensor.shape) > 1]
                raise InputError(
                    f'layouts: nothing that could be "{kind}" matches "{glob}". '
                    + suggest(glob, [name for name in names if name != glob])
                )
        _skip_by_contents(inventories)
        return [_found(inventory) for inventory in inventories]

    def inventory(self, checkpoint: Checkpoint) -> Inventory:
        layers = {} if checkpoint.module is None else layers_of(checkpoint.module)
        inventory = Inventory(checkpoint, layers, self._stated, self._split)
        firsts: dict[Hashable, str] = {}
        for name, tensor in checkpoint.tensors.items():
            if tensor.problem:
                inventory.note(name, tensor.problem)
                continue
            # Tied tensors get one view, so whatever layouts make of them is alike too.
            first = firsts.setdefault((tensor.memory or name, tensor.dtype), name)
            entry = MatrixRef(
                name,
                checkpoint.tensors[first].shape,
                tensor.dtype,
                Whole(first),
                encoding=tensor.encoding,
                rounding=tensor.rounding,
            )
            inventory.add(entry)
        for chosen, layout in self.turns:
            try:
                chosen.call(layout.apply, inventory)
            except PluginError as error:
                raise (
                    error.__cause__ if isinstance(error.__cause__, InputError) else error
                ) from None
        return inventory


def _skip_by_contents(inventories: Sequence[Inventory]) -> None:
    """A weight may look like a fixed table at one step. A fixed table does so at every step."""
    for name in dict.fromkeys(name for inventory in inventories for name in inventory.tests):
        holders = [inventory for inventory in inventories if name in inventory]
        reasons = []
        for inventory in holders:
            test = inventory.tests.get(name)
            reason = test(inventory.checkpoint.tensors) if test else None
            if not reason:
                break
            reasons.append(reason)
        if len(reasons) == len(holders):
            for inventory, reason in zip(holders, reasons, strict=True):
                inventory.skip(name, reason)


def _found(inventory: Inventory) -> FoundMatrices:
    found, owners = FoundMatrices(inventory.checkpoint, origins=inventory.origins), dict[str, str]()
    places = {name: at for at, name in enumerate(inventory.checkpoint.tensors)}
    for name in sorted(inventory, key=lambda name: places.get(inventory.origins[name][0], 0)):
        entry = inventory[name]
        if reason := _unsuitable(entry, name in inventory.confirmed):
            found.skipped[name] = reason
        elif (first := owners.setdefault(repr(entry.view), name)) != name:
            found.skipped[name] = f"it is tied to {first}"
        else:
            found.matrices[name] = entry
    found.skipped = {each.name: each.reason for each in inventory.skipped} | found.skipped
    return found


def _unsuitable(entry: MatrixRef, is_confirmed: bool) -> str | None:
    if len(entry.shape) < 2:
        return "it is a vector or a scalar"
    if entry.sides[0] < 2:
        return "it flattens to a single row or column"
    if entry.dtype not in _FLOATS:
        return f"it holds {entry.dtype}, not floating-point weights"
    if len(entry.shape) > 2 and not is_confirmed:
        return (
            "it has more than two axes, and nothing tells which matrices it holds. "
            "State that with --layout GLOB=KIND"
        )
    return None if entry.is_factored else too_large(*entry.sides)
