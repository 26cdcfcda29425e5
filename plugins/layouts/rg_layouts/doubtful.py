"""Tensors of a quantised model whose names rg does not know.

Every quantiser has its own names for scales, zero points and code books, and many of those tables
have two axes. So where there are signs of one, a tensor is a weight only if it is named as one.
"""

import re

from rgcore import Inventory, MatrixRef, StoredTensor

from .experts import is_stack_of_experts
from .lora import is_of_an_adapter
from .names import leaf, leaf_of_any_framework, owner
from .quantised import has_quantiser_config, packing_scheme

REASON = (
    "its model is quantised, and rg cannot tell it from a table of scales. If it is a weight, "
    "state --layout GLOB=linear"
)
_WEIGHT = re.compile(r"weight|kernel|embedding|\w+_proj_weight|weight_(ih|hh|hr)_l\w+")
_CODE_TYPES = re.compile(r"u?int(8|16|32)|float[48].*")
_INTEGER_TABLE = re.compile(r"mask|bias|index|indices|ids$")  # which plain layers have too


class DoubtfulTensors:
    """Tells which entries may be a quantiser's tables.

    Make it after the layouts that undo quantisation and reparametrisation have run.
    """

    def __init__(self, inventory: Inventory) -> None:
        tensors = inventory.checkpoint.tensors
        self._is_quantised = (
            has_quantiser_config(inventory)
            or any(entry.encoding for entry in inventory.values())
            or packing_scheme(map(leaf, tensors)) is not None
        )
        # Without those signs, a matrix of small integers casts doubt on its own layer alone.
        self._layers_with_codes = {
            owner(name) for name, tensor in tensors.items() if _holds_codes(name, tensor)
        }

    def __contains__(self, entry: MatrixRef) -> bool:
        name = entry.name
        if not self._is_quantised and owner(name) not in self._layers_with_codes:
            return False
        if entry.encoding or "float" not in entry.dtype:
            return False  # it is decoded already, or is skipped later for its type
        return not _is_named_as_a_weight(name)


def _holds_codes(name: str, tensor: StoredTensor) -> bool:
    """Whether a layer's tensor looks like quantised weights."""
    if not owner(name) or len(tensor.shape) < 2:
        return False
    return bool(_CODE_TYPES.fullmatch(tensor.dtype)) and not _INTEGER_TABLE.search(leaf(name))


def _is_named_as_a_weight(name: str) -> bool:
    if _WEIGHT.fullmatch(leaf_of_any_framework(name)):
        return True
    return is_stack_of_experts(name) or is_of_an_adapter(name)
