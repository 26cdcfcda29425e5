"""Mixtures of experts, whose matrices are stacked in one tensor or stored one by one."""

import re

import attrs
from torch import nn

from rgcore import Inventory, Layout, MatrixRef, Slice

from .axes import AxesLayout
from .common import Shape, live_layer, misfit, permuted, whole_numbers
from .configs import ModelConfigs, positive_int, subtable
from .names import leaf, part_name, sibling

_PROJECTION = r"(gate_up|gate_and_up|gate|up|down)_projs?|w(1|2|3|13)(_weight)?|fc[12]|w[io]"
# The names of stacks with three axes, [experts, rows, columns].
_STACK = re.compile(
    rf"(experts|moe|switch_mlp)\.(base_layer\.)*({_PROJECTION})(\.weight)?$"
    r"|\.(gate_up|gate|up|down)_proj$"
    r"|(moe|mlp|experts)\.(input|output)_linear\.weight$"
    r"|_exps\.weight$"
)
_JOINED = re.compile(r"experts\.mlp\.(w1|v1|w2)$")  # DBRX's [experts * inner, hidden]
_NUMBERED = re.compile(r"(?<=experts\.)(expert_)?[0-9]+\.")  # one expert's own tensor
# The types of model that store each expert as [in, out].
_INPUTS_FIRST = ("gpt_oss", "llama4", "aria", "ergo", "openai_privacy_filter")


class ExpertsLayout(Layout):
    """One matrix for each expert of a stack.

    Gives a matrix for each expert. All of a stack's experts have its `type` and `block`.
    """

    order = 40
    kinds = ("experts", "experts-transposed")

    def apply(self, inventory: Inventory) -> None:
        configs = ModelConfigs(inventory)
        shapes = {name: entry.shape for name, entry in inventory.items()}  # before any is split
        for name, entry in inventory.items():
            if len(entry.shape) < 2 or name in inventory.confirmed:
                continue

            kind, words = inventory.stated(name, (*self.kinds, *AxesLayout.kinds))
            if kind in self.kinds:
                experts = _stated_count(entry, kind, words)
                _unstack(inventory, entry, experts, transposed=kind == "experts-transposed")
            elif _NUMBERED.search(name):
                inventory.replace([name], _without_number(entry))
            elif kind:  # it is stated to be one layer's weight
                continue
            elif _is_stack(inventory, entry):
                transposed = _has_inputs_first(inventory, configs, entry, shapes)
                _unstack(inventory, entry, entry.shape[0], transposed)
            elif len(entry.shape) == 2 and _JOINED.search(name):
                _split_joined(inventory, configs, entry)


def is_stack_of_experts(name: str) -> bool:
    """Whether the name is that of a tensor with several experts."""
    return bool(_STACK.search(name) or _JOINED.search(name))


def _is_stack(inventory: Inventory, entry: MatrixRef) -> bool:
    """Whether it has a stack's name and three axes, and is not known to be a convolution."""
    if len(entry.shape) != 3 or not _STACK.search(entry.name):
        return False
    return not isinstance(live_layer(inventory, entry.name), nn.Conv1d | nn.ConvTranspose1d)


def _split_joined(inventory: Inventory, configs: ModelConfigs, entry: MatrixRef) -> None:
    """Split DBRX's experts, whose number only its config gives."""
    settings = subtable(configs.of(entry.name), "ffn_config")
    experts = positive_int(settings, "moe_num_experts")
    if experts and entry.shape[0] % experts == 0:
        _unstack(inventory, entry, experts, transposed=leaf(entry.name) == "w2")
    else:
        advice = "State how many with --layout GLOB=experts:COUNT"
        inventory.skip(entry.name, f"it holds several experts, one below another. {advice}")


def _stated_count(entry: MatrixRef, kind: str, words: list[str]) -> int:
    """The number of experts in a tensor that the user has stated to be a stack."""
    if len(entry.shape) == 3 and not words:
        return entry.shape[0]
    if len(entry.shape) == 2 and words:
        (experts,) = whole_numbers(entry.name, f"{kind}:COUNT", words)
        if entry.shape[0] % experts == 0:
            return experts
    raise misfit(entry, kind, f"three axes, or two and a count that divides the rows: {kind}:COUNT")


def _without_number(entry: MatrixRef) -> MatrixRef:
    """Give an expert that is stored on its own the same `type` as the layer's other experts."""
    if entry.type and _NUMBERED.search(entry.type):
        return attrs.evolve(entry, type=_NUMBERED.sub("", entry.type))

    before_the_number = _NUMBERED.split(entry.name)[0]
    is_in_a_block = re.search(r"(^|\.)[0-9]+\.", before_the_number)
    if is_in_a_block:
        return entry

    # The number that was taken for a block's is the expert's.
    matrix_type = _NUMBERED.sub("", entry.name).removesuffix(".weight")
    return attrs.evolve(entry, type=matrix_type, block=None)


def _has_inputs_first(
    inventory: Inventory, configs: ModelConfigs, stack: MatrixRef, shapes: dict[str, Shape]
) -> bool:
    """Whether each expert is stored as [in, out].

    If nothing tells, an expert stays as it is stored, which has the same singular values.
    """
    # gate_up_proj has twice as many outputs as down_proj has inputs.
    up = shapes.get(sibling(stack.name, "gate_up_proj"), ())
    down = shapes.get(sibling(stack.name, "down_proj"), ())
    if len(up) == len(down) == 3:
        _, down_rows, down_columns = down
        if up[1:] == (2 * down_columns, down_rows):
            return False
        if up[1:] == (down_columns, 2 * down_rows):
            return True

    if stack.encoding == "mxfp4":  # its blocks run along the inputs, which are last
        return False
    declared = getattr(live_layer(inventory, stack.name), "is_transposed", None)
    if declared is not None:
        return bool(declared)
    return configs.model_type(stack.name) in _INPUTS_FIRST


def _unstack(inventory: Inventory, stack: MatrixRef, experts: int, transposed: bool) -> None:
    """Replace [experts, rows, columns] or [experts * rows, columns] by a matrix for each expert."""
    if not stack.entries:
        return
    has_expert_axis = len(stack.shape) == 3
    rows = stack.shape[1] if has_expert_axis else stack.shape[0] // experts
    matrix_type = stack.type or stack.name.removesuffix(".weight")

    members = []
    for expert in range(experts):
        index = expert if has_expert_axis else slice(expert * rows, (expert + 1) * rows)
        member = attrs.evolve(
            stack,
            name=part_name(stack.name, expert),
            shape=(rows, stack.shape[-1]),
            view=Slice(stack.view, (index,)),
            type=matrix_type,
        )
        if transposed:
            member = permuted(member, 1, 0)
        members.append(member)
    inventory.replace([stack.name], *members, confirm=True)
