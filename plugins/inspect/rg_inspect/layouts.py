"""Asks the installed layouts which matrices a checkpoint's tensors stand for."""

import shlex
from collections.abc import Hashable, Mapping, Sequence

from rgcore import Checkpoint, Component, MatrixRef, Whole, choose
from rgcore.base.errors import InputError, PluginError, suggest
from rgcore.seams.specs import Registry
from rgcore.seams.writer import too_large

from .found import FoundMatrices
from .layout import Inventory, Layout
from .modules import layers_of

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
VECTOR = "it is a vector or a scalar"  # the commonest reason to skip a tensor


class Layouts:
    """The installed layouts, and what the user has said: `{glob: "kind,kind"}`, and `split`."""

    def __init__(
        self, registry: Registry, stated: Mapping[str, str] | None = None, split: bool = False
    ) -> None:
        self.turns = _installed_layouts(registry)
        self._stated = _statements({} if stated is None else stated)
        if not isinstance(split, bool):
            raise InputError(f"split must be True or False, not {split!r}.")
        self._split = split

        known = [kind for _, layout in self.turns for kind in layout.kinds]
        for _, kind in self._stated:
            name = kind.partition(":")[0]
            if name not in known:
                raise InputError(f'There is no layout "{name}". {suggest(name, known)}')

    def source(self, checkpoint: Checkpoint) -> str:
        """The checkpoint's label, and the options that it was read with."""
        words = [checkpoint.label]
        if self._split:
            words.append("--split")
        for glob, kind in self._stated:
            words += ["--layout", shlex.quote(f"{glob}={kind}")]
        return " ".join(words)

    def find(self, checkpoints: Sequence[Checkpoint]) -> list[FoundMatrices]:
        """The matrices of each checkpoint. A statement that applies to none is refused."""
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
        """The checkpoint's tensors, after every layout has had its turn."""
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
                if isinstance(error.__cause__, InputError):  # the user's mistake, not the plugin's
                    raise error.__cause__ from None
                raise error from None
        return inventory


def _installed_layouts(registry: Registry) -> list[tuple[Component, Layout]]:
    """In the order of their turns: by `order`, then by name, and then by plugin."""
    turns = []
    for plugin in registry.plugins:
        for name in plugin.provides.get("layout", {}):
            chosen = choose("layout", f"{plugin.name}:{name}", registry)
            turns.append((chosen, chosen.call(chosen.build)))
    if not turns:
        unavailable = [plugin for plugin in registry.plugins if plugin.status != "ok"]
        why = "".join(f'"{plugin.name}" is {plugin.status}. ' for plugin in unavailable)
        raise InputError(f"No plugin provides layouts. {why}See rg list-plugins.")

    def place(turn: tuple[Component, Layout]) -> tuple[int, str, str]:
        chosen, layout = turn
        plugin, _, name = chosen.use.rpartition(":")
        return layout.order, name, plugin

    return sorted(turns, key=place)


def _statements(stated: Mapping[str, str]) -> list[tuple[str, str]]:
    """The pairs of a glob and one kind, from `{glob: "kind,kind"}`."""
    advice = 'layouts must map globs to kinds, as in {"*.w1": "experts"}.'
    if not isinstance(stated, Mapping):
        raise InputError(advice)
    pairs = []
    for glob, kinds in stated.items():
        if not (isinstance(glob, str) and isinstance(kinds, str)):
            raise InputError(advice)
        pairs += [(glob, kind.strip()) for kind in kinds.split(",")]
    return pairs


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
    """The entries that are matrices, in the checkpoint's order, and a reason for each other."""
    found = FoundMatrices(inventory.checkpoint, origins=inventory.origins)
    found.skipped = {each.name: each.reason for each in inventory.skipped}
    places = {name: place for place, name in enumerate(inventory.checkpoint.tensors)}
    first_with_view: dict[str, str] = {}

    for name in sorted(inventory, key=lambda name: places.get(inventory.origins[name][0], 0)):
        entry = inventory[name]
        reason = _unsuitable(entry, name in inventory.confirmed)
        if reason:
            found.skipped[name] = reason
            continue
        first = first_with_view.setdefault(repr(entry.view), name)
        if first == name:
            found.matrices[name] = entry
        else:
            found.skipped[name] = f"it is tied to {first}"
    return found


def _unsuitable(entry: MatrixRef, is_confirmed: bool) -> str | None:
    if len(entry.shape) < 2:
        return VECTOR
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
