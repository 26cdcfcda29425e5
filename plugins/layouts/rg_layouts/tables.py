"""Tensors that have several axes but are no linear map."""

import re

from torch import nn

from rgcore import Inventory, Layout, MatrixRef

from .axes import AxesLayout
from .common import leaf, live_layer, owner, sibling
from .experts import ExpertsLayout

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
        for name, entry in inventory.items():
            if inventory.stated(name, self.kinds)[0]:
                inventory.skip(name, "it is stated to be no weight")
            elif len(entry.shape) > 1 and name not in inventory.confirmed:
                what = _what_it_is(inventory, entry)
                others = (*AxesLayout.kinds, *ExpertsLayout.kinds)
                if what and not inventory.stated(name, others)[0]:
                    inventory.skip(name, f"it is {what}, not a linear map")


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
