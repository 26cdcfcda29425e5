"""Finds the quantised layers. FP8, MXFP4 and GGUF's scales are undone; other schemes are skipped.

A quantised weight is stored as *codes*, which are numbers of a few bits, with scales beside them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from rgcore import Inventory, Layout, StoredTensor

from .codes import DEQUANTISE, Scaled, mxfp4_entry, scale_grid, scaled_entry
from .common import UnreadableError, is_stated, skip_all
from .configs import subtable
from .fp8 import fp8_entry
from .names import leaf, owner, sibling

# One layer's tensors: from each one's own name within the layer to its full name.
Members = dict[str, str]

# The tensors that give away a scheme that rg cannot undo.
_PACKED_MARKERS = {
    "qweight": "GPTQ, AWQ or a like scheme",
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "weight._data": "quanto",
    "W_q": "HQQ",
    "codebooks": "AQLM",
    "q_weight": "ExLlama",
    "trellis": "ExLlama",
}
_TORCHAO_CODES = re.compile(r"_\w+_qdata")  # such as _weight_qdata, beside _weight_scale
_BESIDE_CODES = re.compile(r"scales?(_|$)|zero_?point|zeros$|g_idx|^biases$|offset", re.I)
_OF_ACTIVATIONS = re.compile(r"input|output|activation|^(act|[qkv]|kv|prob)_scale")
# bitsandbytes and quanto save the parts of a weight below its name, such as weight.absmax.
_INSIDE_WEIGHT = re.compile(r"(?:^|(?<=\.))weight\.(?=absmax|quant_|nested_|_data|_scale|_shift)")
_OF_A_PLAIN_LAYER = re.compile(r"(\w+_)?(weight|bias)(_[a-z]{2}_l\w+)?|\w+_proj")
_QUANTISER_KEYS = ("quantization_config", "compression_config", "quantization")
# A live layer with one of these keeps its weights outside its parameters and buffers.
_PACKED_ATTRIBUTES = {"_packed_params", "down_proj_precision_config"}


class QuantisedLayout(Layout):
    """FP8, MXFP4 and GGUF codes, times their scales. Other schemes are skipped whole.

    Looks at the tensors of one layer together, so that no scale is taken for a weight.
    """

    order = 10
    kinds = ("fp8",)

    def apply(self, inventory: Inventory) -> None:
        if "gguf" in inventory.checkpoint.config:
            _apply_gguf_scales(inventory)
            return

        for members in _group_by_layer(inventory.checkpoint.tensors):
            scheme = packing_scheme(members)
            if scheme:
                reason = f"its layer is quantised by {scheme}, which rg cannot undo. {DEQUANTISE}"
                skip_all(inventory, members.values(), reason)
            else:
                _undo_layer(inventory, members)

        for name, layer in inventory.layers.items():
            if _PACKED_ATTRIBUTES & vars(layer).keys():
                reason = f"it holds packed weights, which rg cannot undo. {DEQUANTISE}"
                inventory.note(name or "model", reason)


def packing_scheme(own_names: Iterable[str]) -> str | None:
    """The scheme that names a layer's tensors so, if it is one that rg cannot undo."""
    for own in own_names:
        if own in _PACKED_MARKERS:
            return _PACKED_MARKERS[own]
        if _TORCHAO_CODES.fullmatch(own):
            return "torchao"
    return None


def has_quantiser_config(inventory: Inventory) -> bool:
    """Whether a quantiser has left its settings in config.json, or in a file of its own."""
    configs = inventory.checkpoint.config
    model = subtable(configs, "config.json")
    for config in (model, subtable(model, "text_config")):
        if any(config.get(key) for key in _QUANTISER_KEYS):
            return True
    return any("quant" in file_name for file_name in configs)


def _group_by_layer(names: Iterable[str]) -> list[Members]:
    layers: dict[str, Members] = defaultdict(dict)
    for name in names:
        inside_weight = _INSIDE_WEIGHT.search(name)
        own_name = name[inside_weight.start() :] if inside_weight else leaf(name)
        layers[name.removesuffix(own_name)][own_name] = name
    return list(layers.values())


def _apply_gguf_scales(inventory: Inventory) -> None:
    """llama.cpp multiplies NAME.weight by NAME.scale: one number, or one for each expert."""
    for name, weight in inventory.items():
        if leaf(name) != "weight" or len(weight.shape) < 2 or "float" not in weight.dtype:
            continue
        scale = inventory.get(sibling(name, "scale")) or inventory.get(f"{name}.scale")
        if scale is None:
            continue

        is_by_expert = len(weight.shape) == 3 and scale.shape == weight.shape[:1]
        if scale.entries == 1 or is_by_expert:
            grid = scale_grid(weight.shape, scale.shape)
            blocks = (1, *weight.shape[1:]) if is_by_expert else weight.shape
            view = Scaled(weight.view, scale.view, grid, blocks, stacked=is_by_expert)
            inventory.replace([name, scale.name], scaled_entry(weight, view))
        elif weight.encoding:
            reason = f"its layer has scales of a kind that rg cannot undo. {DEQUANTISE}"
            skip_all(inventory, [name, scale.name], reason)
        # A vector beside plain weights is a gain on the layer's input, as in Gemma's router.


def _undo_layer(inventory: Inventory, members: Members) -> None:
    """Decode each of a layer's tensors that is FP8 or has scales, or else skip it with them."""
    extras = [own_name for own_name in members if _BESIDE_CODES.search(own_name)]
    for own_name, name in members.items():
        tensor = inventory.checkpoint.tensors[name]
        could_be_a_matrix = tensor.problem or len(tensor.shape) > 1
        if own_name in extras or not could_be_a_matrix:
            continue

        beside = [members[extra] for extra in _extras_of(own_name, tensor, extras)]
        if not beside and not _is_fp8(tensor.dtype):
            continue
        try:
            _decode(inventory, name, beside, members)
        except UnreadableError as error:
            skip_all(inventory, [name, *beside], str(error))


def _is_fp8(dtype: str) -> bool:
    return dtype.startswith("float8")


def _extras_of(own_name: str, tensor: StoredTensor, extras: list[str]) -> list[str]:
    """Those of a layer's scales, zero points and the like that belong to this tensor."""
    stem = own_name.removesuffix("_blocks")
    holds_codes = tensor.problem or _is_fp8(tensor.dtype) or "float" not in tensor.dtype
    if own_name == "weight" and holds_codes:
        own_extras = extras
    else:
        own_extras = [
            extra
            for extra in extras
            if extra.startswith(f"{stem}_") or extra == f"scale_{own_name}"
        ]
    return [extra for extra in own_extras if not _OF_ACTIVATIONS.search(extra.removeprefix(stem))]


def _decode(inventory: Inventory, name: str, beside: list[str], members: Members) -> None:
    """Replace the tensor and those beside it by their weight, or raise `UnreadableError`."""
    parts = [name, *beside]
    if not all(part in inventory for part in parts):
        raise UnreadableError("its layer's codes or scales cannot be read")
    codes = inventory[name]
    scales = [inventory[part] for part in beside]

    if name.endswith("_blocks"):
        inventory.replace(parts, mxfp4_entry(codes, scales))
    elif _is_fp8(codes.dtype) and scales:
        inventory.replace(parts, fp8_entry(inventory, codes, scales))
    elif _is_fp8(codes.dtype):
        _check_plain_cast(inventory, name, members)
    elif "float" not in codes.dtype or codes.dtype.startswith("float4"):
        raise UnreadableError(f"its layer holds codes that rg cannot undo. {DEQUANTISE}")
    elif is_stated(inventory, name, ("linear",)):
        skip_all(inventory, beside, "it is a scale that its weight no longer needs")
    else:
        raise UnreadableError(
            "its layer has scales beside a weight that is not FP8. If they are applied "
            "already, state --layout GLOB=linear for the weight"
        )


def _check_plain_cast(inventory: Inventory, name: str, members: Members) -> None:
    """FP8 numbers are the weights themselves only if nothing beside them could be a scale."""
    others = [own_name for own_name, other in members.items() if other != name]
    all_are_known = all(
        _OF_A_PLAIN_LAYER.fullmatch(other) or _OF_ACTIVATIONS.search(other) for other in others
    )
    is_in_a_layer = bool(owner(name))  # tensors at the top need have nothing to do with each other
    if has_quantiser_config(inventory) or (is_in_a_layer and not all_are_known):
        raise UnreadableError(
            f"it holds FP8 codes of a quantised model, with no scales that rg knows. {DEQUANTISE}"
        )
