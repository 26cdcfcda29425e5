"""Tensors of a quantised model whose names rg does not know.

Every quantiser has its own names for scales, zero points and code books, and many of those tables
have two axes. So where there are signs of one, a tensor is a weight only if it is named as one.
"""

import re

from rgcore import Inventory, MatrixRef

from .common import leaf, owner
from .experts import is_stack_of_experts
from .lora import is_of_an_adapter
from .quantised import has_quantiser_config, packing_scheme

UNKNOWN = (
    "its model is quantised, and rg cannot tell it from a table of scales. If it is a weight, "
    "state --layout GLOB=linear"
)
_WEIGHT = re.compile(r"weight|kernel|embedding|\w+_proj_weight|weight_(ih|hh|hr)_l\w+")
_CODE_TYPES = re.compile(r"u?int(8|16|32)|float[48].*")
_INTEGER_TABLE = re.compile(r"mask|bias|index|indices|ids$")  # which plain layers have too


class Strangers:
    """Finds them, after the layouts that undo quantisation and reparametrisation."""

    def __init__(self, inventory: Inventory) -> None:
        tensors = inventory.checkpoint.tensors
        self._is_quantised = (
            has_quantiser_config(inventory)
            or any(entry.encoding for entry in inventory.values())
            or packing_scheme(map(leaf, tensors)) is not None
        )
        # Without those signs, a matrix of small integers casts doubt on its own layer alone.
        self._layers_with_codes = {
            owner(name)
            for name, tensor in tensors.items()
            if owner(name)
            and len(tensor.shape) > 1
            and _CODE_TYPES.fullmatch(tensor.dtype)
            and not _INTEGER_TABLE.search(leaf(name))
        }

    def has(self, entry: MatrixRef) -> bool:
        name = entry.name
        if not self._is_quantised and owner(name) not in self._layers_with_codes:
            return False
        if entry.encoding or "float" not in entry.dtype:
            return False  # decoded already, or skipped later for its type
        is_named_weight = _WEIGHT.fullmatch(leaf(name.replace("/", ".")))
        return not (is_named_weight or is_stack_of_experts(name) or is_of_an_adapter(name))
