"""Tensors that have several axes but are no linear map."""

import functools
import re

from torch import nn

from rgcore import Inventory, Layout, MatrixRef

from . import contents
from .axes import AxesLayout
from .common import leaf, live_layer, owner, sibling
from .experts import ExpertsLayout
from .lora import is_of_an_adapter
from .strangers import UNKNOWN, Strangers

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
    """A stated layout overrides its judgement."""

    order, kinds = 30, ("skip",)

    def apply(self, inventory: Inventory) -> None:
        strangers = Strangers(inventory)
        for name, entry in inventory.items():
            if inventory.stated(name, self.kinds)[0]:
                inventory.skip(name, "it is stated to be no weight")
                continue
            if len(entry.shape) < 2 or name in inventory.confirmed:
                continue
            if inventory.stated(name, (*AxesLayout.kinds, *ExpertsLayout.kinds))[0]:
                continue
            what = _what_it_is(inventory, entry)
            if what:
                inventory.skip(name, f"it is {what}, not a linear map")
            elif strangers.has(entry):
                inventory.skip(name, UNKNOWN)
            elif _could_be_a_fixed_table(inventory, entry):
                _check_contents(inventory, entry)


def _could_be_a_fixed_table(inventory: Inventory, entry: MatrixRef) -> bool:
    if len(entry.shape) != 2 or min(entry.shape) < contents.SMALLEST_SIDE:
        return False
    if entry.encoding or "float" not in entry.dtype or is_of_an_adapter(entry.name):
        return False
    if len(inventory.checkpoint.tensors) == 1:  # a matrix on its own is what the user asks about
        return False
    layer = live_layer(inventory, entry.name)
    parameter = None if layer is None else layer._parameters.get(leaf(entry.name))
    return parameter is None or not parameter.requires_grad


def _check_contents(inventory: Inventory, entry: MatrixRef) -> None:
    rows, columns = entry.shape
    if leaf(entry.name.replace("/", ".")) not in ("weight", "kernel"):
        inventory.skip_if(entry.name, functools.partial(contents.table_in_a_tensor, entry.view))
    elif rows == columns:
        inventory.skip_if(entry.name, functools.partial(contents.table_in_a_weight, entry.view))


def _what_it_is(inventory: Inventory, entry: MatrixRef) -> str | None:
    name, layer = entry.name, live_layer(inventory, entry.name)
    own = leaf(name.replace("/", "."))
    if own == "weight":
        if _RELATIVE.search(leaf(owner(name))) or owner(name).endswith("attn_rel_b"):
            return "a bias for each relative position"
        bias = inventory.checkpoint.tensors.get(sibling(name, "bias"))
        is_elementwise = bias is not None and bias.shape == entry.shape
        is_named_so = _NORM_NAME.search(owner(name)) and not isinstance(layer, nn.Linear)
        if isinstance(layer, _NORMS) or (len(entry.shape) == 2 and is_named_so):
            return "a gain for each entry"
        return "a gain for each entry" if is_elementwise else None
    if len(entry.shape) > 2 and _POSITIONS.search(own):
        return "a table that is added at each position"
    if len(entry.shape) == 4 and entry.shape[:2] == (1, 1) and own == "bias":
        return "a mask"
    if what := next((what for what, pattern in _PATTERNS.items() if pattern.search(own)), None):
        return what
    is_buffer = layer is not None and leaf(name) in layer._buffers
    return "a buffer" if is_buffer and not entry.encoding else None
