"""Mixtures of experts, whose matrices are stacked in one tensor or stored one by one."""

import re

import attrs
from torch import nn

from rgcore import Inventory, Layout, MatrixRef, Slice

from .axes import AxesLayout
from .common import (
    ModelConfigs,
    count,
    leaf,
    live_layer,
    misfit,
    part_name,
    permuted,
    table,
    whole_numbers,
)

_PROJECTION = r"(gate_up|gate_and_up|gate|up|down)_projs?|w(1|2|3|13)(_weight)?|fc[12]|w[io]"
_STACK = re.compile(
    rf"(experts|moe|switch_mlp)\.(base_layer\.)*({_PROJECTION})(\.weight)?$"
    r"|\.(gate_up|gate|up|down)_proj$"
    r"|(moe|mlp|experts)\.(input|output)_linear\.weight$"
    r"|_exps\.weight$"
)
_JOINED = re.compile(r"experts\.mlp\.(w1|v1|w2)$")  # DBRX's [experts * inner, hidden]
_NUMBERED = re.compile(r"(?<=experts\.)(expert_)?[0-9]+\.")
_INPUTS_FIRST = ("gpt_oss", "llama4", "aria", "ergo", "openai_privacy_filter")


class ExpertsLayout(Layout):
    """Each expert's rows have the stack's `type` and `block`."""

    order, kinds = 40, ("experts", "experts-transposed")

    def apply(self, inventory: Inventory) -> None:
        configs, shapes = ModelConfigs(inventory), {x: inventory[x].shape for x in inventory}
        for name, entry in inventory.items():
            if len(entry.shape) < 2 or name in inventory.confirmed:
                continue
            kind, words = inventory.stated(name, (*self.kinds, *AxesLayout.kinds))
            if kind in self.kinds:
                experts = _stated_count(entry, kind, words)
                _unstack(inventory, entry, experts, kind == "experts-transposed")
            elif _NUMBERED.search(name):
                inventory.replace([name], _without_number(entry))
            elif kind:
                continue
            elif len(entry.shape) == 3 and _STACK.search(name):
                if not isinstance(live_layer(inventory, name), nn.Conv1d | nn.ConvTranspose1d):
                    transposed = _has_inputs_first(inventory, configs, name, shapes)
                    _unstack(inventory, entry, entry.shape[0], transposed)
            elif len(entry.shape) == 2 and _JOINED.search(name):
                experts = count(table(configs.of(name), "ffn_config"), "moe_num_experts")
                if experts and entry.shape[0] % experts == 0:
                    _unstack(inventory, entry, experts, leaf(name) == "w2")
                else:
                    advice = "State how many with --layout GLOB=experts:COUNT"
                    inventory.skip(name, f"it holds several experts, one below another. {advice}")


def is_stack_of_experts(name: str) -> bool:
    """Whether it is named as one."""
    return bool(_STACK.search(name) or _JOINED.search(name))


def _stated_count(entry: MatrixRef, kind: str, words: list[str]) -> int:
    if len(entry.shape) == 3 and not words:
        return entry.shape[0]
    if len(entry.shape) == 2 and words:
        (experts,) = whole_numbers(entry.name, f"{kind}:COUNT", words)
        if entry.shape[0] % experts == 0:
            return experts
    raise misfit(entry, kind, f"three axes, or two and a count that divides the rows: {kind}:COUNT")


def _without_number(entry: MatrixRef) -> MatrixRef:
    """An expert that is stored on its own is grouped like those of a stack."""
    if entry.type and _NUMBERED.search(entry.type):
        return attrs.evolve(entry, type=_NUMBERED.sub("", entry.type))
    before = _NUMBERED.split(entry.name)[0]
    if re.search(r"(^|\.)[0-9]+\.", before):
        return entry
    # The number that was taken for a block's is the expert's.
    kind = _NUMBERED.sub("", entry.name).removesuffix(".weight")
    return attrs.evolve(entry, type=kind, block=None)


def _has_inputs_first(
    inventory: Inventory, configs: ModelConfigs, name: str, shapes: dict[str, tuple[int, ...]]
) -> bool:
    """If nothing tells, an expert stays as it is stored, which has the same singular values."""
    stem = name.removesuffix(leaf(name))
    up, down = shapes.get(f"{stem}gate_up_proj", ()), shapes.get(f"{stem}down_proj", ())
    if len(up) == len(down) == 3:
        if up[1:] == (2 * down[2], down[1]):
            return False
        if up[1:] == (down[2], 2 * down[1]):
            return True
    if inventory[name].encoding == "mxfp4":
        return False
    declared = getattr(live_layer(inventory, name), "is_transposed", None)
    return configs.model_type(name) in _INPUTS_FIRST if declared is None else bool(declared)


def _unstack(inventory: Inventory, stack: MatrixRef, experts: int, transposed: bool) -> None:
    if not stack.entries:
        return
    rows = stack.shape[1] if len(stack.shape) == 3 else stack.shape[0] // experts
    kind, members = stack.type or stack.name.removesuffix(".weight"), []
    for at in range(experts):
        index = at if len(stack.shape) == 3 else slice(at * rows, (at + 1) * rows)
        name, view = part_name(stack.name, at), Slice(stack.view, (index,))
        member = attrs.evolve(stack, name=name, shape=(rows, stack.shape[-1]), view=view, type=kind)
        members.append(permuted(member, 1, 0) if transposed else member)
    inventory.replace([stack.name], *members, confirm=True)
