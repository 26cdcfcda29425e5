"""Skips the tensors that have several axes but are no linear map, such as masks and biases."""

import functools
import re

from torch import nn

from rgcore import Inventory, Layout, MatrixRef

from . import contents, doubtful
from .axes import AxesLayout
from .common import is_stated, live_layer
from .experts import ExpertsLayout
from .lora import is_of_an_adapter
from .names import leaf, leaf_of_any_framework, owner, sibling

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
_NORM_NAME = re.compile(r"(^|[._])(layer_?norm|rms_?norm|norm|ln)[0-9]*$", re.I)
_RELATIVE = re.compile(r"(^|_)(rel(ative)?_(pos|position|attention|attn)_bias(_table)?)$")
# By a tensor's own name, which for a layer's matrix is nearly always "weight".
_BY_LEAF = {
    "a bias": r"(^|_)bias(es)?(_[uv]|_table)?(:0)?$|^rpb$",
    "a mask": r"(^|_)mask$|^tril$",
    "a table of relative positions": r"^rel_pos_[hw]$|^relative_coords_table$",
    "a fixed table of positions or frequencies": r"^(cos|sin)(_cached?)?$|freqs|^pe$|^mel_filters$",
    "a set of learned tokens": r"_tokens?$|^cls$|^latents$|^level_embed$",
    "a running statistic": r"^embed_(avg|sum)$|^running_(mean|var)$",
    "a table of decay rates": r"^A_log$|^ssm_a$",
}
_PATTERNS = {what: re.compile(pattern) for what, pattern in _BY_LEAF.items()}
_POSITIONS = re.compile(r"pos(ition(al)?)?_?(emb|enc)")


class TablesLayout(Layout):
    """Skips masks, tokens, biases and the like, which are no linear maps.

    Judges a tensor by its name, its layer or its numbers, unless its layout is stated.
    """

    order = 30
    kinds = ("skip",)

    def apply(self, inventory: Inventory) -> None:
        doubtful_tensors = doubtful.DoubtfulTensors(inventory)
        kinds_of_weights = (*AxesLayout.kinds, *ExpertsLayout.kinds)
        for name, entry in inventory.items():
            if is_stated(inventory, name, self.kinds):
                inventory.skip(name, "it is stated to be no weight")
                continue
            if len(entry.shape) < 2 or name in inventory.confirmed:
                continue
            if is_stated(inventory, name, kinds_of_weights):
                continue

            description = _describe_table(inventory, entry)
            if description:
                inventory.skip(name, f"it is {description}, not a linear map")
            elif entry in doubtful_tensors:
                inventory.skip(name, doubtful.REASON)
            elif _could_be_a_fixed_table(inventory, entry):
                _check_contents(inventory, entry)


def _describe_table(inventory: Inventory, entry: MatrixRef) -> str | None:
    """What the tensor is, if its name or its layer shows that it is no linear map."""
    own_name = leaf_of_any_framework(entry.name)
    if own_name == "weight":
        return _describe_weight(inventory, entry)

    if len(entry.shape) > 2 and _POSITIONS.search(own_name):
        return "a table that is added at each position"
    if own_name == "bias" and len(entry.shape) == 4 and entry.shape[:2] == (1, 1):
        return "a mask"  # GPT-2's causal mask has this name
    for description, pattern in _PATTERNS.items():
        if pattern.search(own_name):
            return description

    layer = live_layer(inventory, entry.name)
    is_buffer = layer is not None and leaf(entry.name) in layer._buffers
    if is_buffer and not entry.encoding:  # quantised weights are often buffers
        return "a buffer"
    return None


def _describe_weight(inventory: Inventory, entry: MatrixRef) -> str | None:
    """What a tensor named `weight` is, in the few layers where it is no linear map."""
    layer_name = owner(entry.name)
    if _RELATIVE.search(leaf(layer_name)) or layer_name.endswith("attn_rel_b"):
        return "a bias for each relative position"

    layer = live_layer(inventory, entry.name)
    is_named_as_a_norm = (
        len(entry.shape) == 2 and _NORM_NAME.search(layer_name) and not isinstance(layer, nn.Linear)
    )
    bias = inventory.checkpoint.tensors.get(sibling(entry.name, "bias"))
    has_a_bias_for_each_entry = bias is not None and bias.shape == entry.shape
    if isinstance(layer, _NORMS) or is_named_as_a_norm or has_a_bias_for_each_entry:
        return "a gain for each entry"
    return None


def _could_be_a_fixed_table(inventory: Inventory, entry: MatrixRef) -> bool:
    """Whether the tensor's numbers are worth a look."""
    if len(entry.shape) != 2 or min(entry.shape) < contents.SMALLEST_SIDE:
        return False
    if entry.encoding or "float" not in entry.dtype or is_of_an_adapter(entry.name):
        return False
    if len(inventory.checkpoint.tensors) == 1:  # a matrix on its own is what the user asks about
        return False

    layer = live_layer(inventory, entry.name)
    if layer is None:
        return True
    parameter = layer._parameters.get(leaf(entry.name))
    return parameter is None or not parameter.requires_grad


def _check_contents(inventory: Inventory, entry: MatrixRef) -> None:
    """Have the tensor skipped if its numbers are those of a fixed table."""
    rows, columns = entry.shape
    if leaf_of_any_framework(entry.name) not in ("weight", "kernel"):
        inventory.skip_if(entry.name, functools.partial(contents.table_in_a_tensor, entry.view))
    elif rows == columns:
        inventory.skip_if(entry.name, functools.partial(contents.table_in_a_weight, entry.view))
