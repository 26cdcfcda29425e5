"""Codes and scales. FP8, MXFP4 and GGUF's scales are undone; no other scheme is fitted."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from rgcore import Inventory, Layout, MatrixRef, Slice, Tensors, View

from .common import Config, UnknownError, dense, leaf, owner, sibling, table, whole_numbers

SMALLEST_BLOCK = 16  # that is inferred from shapes
MXFP4_BLOCK = 32
MXFP4_ROUNDING = 0.115  # the norm of its error on Gaussian weights, as a share of theirs
_FLOAT_ROUNDING = 0.21  # the same for a floating-point type, in units of its eps
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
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
_INSIDE_WEIGHT = re.compile(r"(?:^|(?<=\.))weight\.(?=absmax|quant_|nested_|_data|_scale|_shift)")
_OF_A_PLAIN_LAYER = re.compile(r"(\w+_)?(weight|bias)(_[a-z]{2}_l\w+)?|\w+_proj")
_QUANTISER_KEYS = ("quantization_config", "compression_config", "quantization")
_DEQUANTISE = "Dequantise the model, and inspect that"
Index = tuple[int | slice, ...]


@attrs.frozen
class Scaled(View):
    """Codes times scales. Along each axis, one scale serves a block of so many codes."""

    codes: View
    scales: View
    grid: tuple[int, ...]  # the scales' shape, with as many axes as the codes
    blocks: tuple[int, ...]
    stacked: bool  # whether the stored scales, too, have one member for each of a stack

    def read(self, tensors: Tensors) -> Tensor:
        scales = dense(self.scales, tensors).reshape(self.grid)
        return _times(dense(self.codes, tensors), scales, self.blocks)

    def read_part(self, tensors: Tensors, index: Index) -> Tensor:
        if len(index) != 1 or not isinstance(first := index[0], int):
            return self.read(tensors)[index]
        at = first // self.blocks[0]
        if self.stacked:
            scales = Slice(self.scales, (at,)).read(tensors).reshape(self.grid[1:])
        else:
            scales = dense(self.scales, tensors).reshape(self.grid)[at]
        return _times(Slice(self.codes, index).read(tensors), scales, self.blocks[1:])


def _times(codes: Tensor, scales: Tensor, blocks: tuple[int, ...]) -> Tensor:
    factors = _as_floats(scales).to(codes.device)
    for axis, block in enumerate(blocks):
        if factors.shape[axis] > 1 and block > 1:  # the last block may be ragged
            places = torch.arange(codes.shape[axis], device=codes.device) // block
            factors = factors.index_select(axis, places)
    return codes.to(torch.float32, copy=True).mul_(factors)


def _as_floats(scales: Tensor) -> Tensor:
    """A byte is an E8M0 scale: a power of two, with a bias of 127."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@attrs.frozen
class Mxfp4(View):
    """Blocks [..., groups, 16] of two 4-bit floats to a byte, with a scale for each group."""

    blocks: View
    scales: View

    def read(self, tensors: Tensors) -> Tensor:
        return self.read_part(tensors, ())

    def read_part(self, tensors: Tensors, index: Index) -> Tensor:
        if len(index) > 1:
            return self.read(tensors)[index]
        blocks, scales = (Slice(view, index).read(tensors) for view in (self.blocks, self.scales))
        values = torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float32)
        pairs = torch.cartesian_prod(values, values).flip(1)  # by byte; the low half is first
        numbers = pairs.to(blocks.device)[blocks.int()].flatten(-2)
        return numbers.mul_(_as_floats(scales)[..., None]).flatten(-2)


class QuantisedLayout(Layout):
    """Looks at the tensors of one layer together, so that no scale is taken for a weight."""

    order, kinds = 10, ("fp8",)

    def apply(self, inventory: Inventory) -> None:
        if "gguf" in inventory.checkpoint.config:
            _apply_gguf_scales(inventory)
            return
        layers: dict[str, dict[str, str]] = defaultdict(dict)
        for name in inventory.checkpoint.tensors:
            inside = _INSIDE_WEIGHT.search(name)
            own = name[inside.start() :] if inside else leaf(name)
            layers[name.removesuffix(own)][own] = name
        for members in layers.values():
            scheme = packing_scheme(members)
            if scheme:
                reason = f"its layer is quantised by {scheme}, which rg cannot undo"
                _skip_all(inventory, list(members.values()), f"{reason}. {_DEQUANTISE}")
            else:
                _undo_layer(inventory, members)
        for name, layer in inventory.layers.items():
            # These keep their weights outside the module's parameters and buffers.
            if {"_packed_params", "down_proj_precision_config"} & vars(layer).keys():
                reason = f"it holds packed weights, which rg cannot undo. {_DEQUANTISE}"
                inventory.note(name or "model", reason)


def packing_scheme(own_names: Iterable[str]) -> str | None:
    """The scheme that names a layer's tensors so, if it is one that rg cannot undo."""
    for own in own_names:
        if own in _PACKED_MARKERS:
            return _PACKED_MARKERS[own]
        if _TORCHAO_CODES.fullmatch(own):
            return "torchao"
    return None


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
            grid = _grid(weight.shape, scale.shape)
            blocks = (1 if is_by_expert else weight.shape[0], *weight.shape[1:])
            view = Scaled(weight.view, scale.view, grid, blocks, is_by_expert)
            inventory.replace([name, scale.name], _scaled(weight, view))
        elif weight.encoding:
            reason = f"its layer has scales of a kind that rg cannot undo. {_DEQUANTISE}"
            _skip_all(inventory, [name, scale.name], reason)
        # A vector beside plain weights is a gain on the layer's input, as in Gemma's router.


def _undo_layer(inventory: Inventory, members: dict[str, str]) -> None:
    stored = inventory.checkpoint.tensors
    extras = [own for own in members if _BESIDE_CODES.search(own)]
    for own, name in members.items():
        tensor = stored[name]
        is_fp8 = tensor.dtype.startswith("float8")
        if own in extras or not (tensor.problem or len(tensor.shape) > 1):
            continue
        stem = own.removesuffix("_blocks")
        beside = [x for x in extras if x.startswith(f"{stem}_") or x == f"scale_{own}"]
        if own == "weight" and (tensor.problem or is_fp8 or "float" not in tensor.dtype):
            beside = extras
        beside = [members[x] for x in beside if not _OF_ACTIVATIONS.search(x.removeprefix(stem))]
        if not beside and not is_fp8:
            continue
        try:
            if not all(each in inventory for each in (name, *beside)):
                raise UnknownError("its layer's codes or scales cannot be read")
            entry, scales = inventory[name], [inventory[each] for each in beside]
            if own.endswith("_blocks"):
                inventory.replace([name, *beside], _mxfp4(entry, scales))
            elif is_fp8 and not beside:
                _check_plain_cast(inventory, name, members)
            elif is_fp8:
                inventory.replace([name, *beside], _fp8(inventory, entry, scales))
            elif "float" not in entry.dtype or entry.dtype.startswith("float4"):
                raise UnknownError(f"its layer holds codes that rg cannot undo. {_DEQUANTISE}")
            elif inventory.stated(name, ("linear",))[0]:
                _skip_all(inventory, beside, "it is a scale that its weight no longer needs")
            else:
                raise UnknownError(
                    "its layer has scales beside a weight that is not FP8. If they are applied "
                    "already, state --layout GLOB=linear for the weight"
                )
        except UnknownError as error:
            _skip_all(inventory, [name, *beside], str(error))


def _skip_all(inventory: Inventory, names: list[str], reason: str) -> None:
    for name in names:
        if name in inventory:
            inventory.skip(name, reason)


def _mxfp4(blocks: MatrixRef, beside: list[MatrixRef]) -> MatrixRef:
    *outer, groups, width = blocks.shape
    is_packed = blocks.dtype == "uint8" and 2 * width == MXFP4_BLOCK and outer
    if not is_packed or [(x.shape, x.dtype) for x in beside] != [((*outer, groups), "uint8")]:
        raise UnknownError(f"its layer's blocks and scales are not MXFP4's. {_DEQUANTISE}")
    name, view = blocks.name.removesuffix("_blocks"), Mxfp4(blocks.view, beside[0].view)
    shape = (*outer, groups * MXFP4_BLOCK)
    return MatrixRef(name, shape, "float32", view, encoding="mxfp4", rounding=MXFP4_ROUNDING)


def _scaled(codes: MatrixRef, view: Scaled) -> MatrixRef:
    """The product is float32, but it has only the digits of the codes."""
    if codes.encoding:
        return attrs.evolve(codes, view=view)
    rounding = _FLOAT_ROUNDING * torch.finfo(getattr(torch, codes.dtype)).eps
    return attrs.evolve(codes, dtype="float32", view=view, encoding=codes.dtype, rounding=rounding)


def has_quantiser_config(inventory: Inventory) -> bool:
    """Whether a quantiser has left its settings in config.json, or in a file of its own."""
    configs = inventory.checkpoint.config
    model = table(configs, "config.json")
    for config in (model, table(model, "text_config")):
        if any(config.get(key) for key in _QUANTISER_KEYS):
            return True
    return any("quant" in file_name for file_name in configs)


def _check_plain_cast(inventory: Inventory, name: str, members: dict[str, str]) -> None:
    """FP8 numbers are the weights themselves only if nothing beside them could be a scale."""
    others = [
        own
        for own, other in members.items()
        if other != name
        and not _OF_A_PLAIN_LAYER.fullmatch(own)
        and not _OF_ACTIVATIONS.search(own)
    ]
    if has_quantiser_config(inventory) or (others and owner(name)):
        raise UnknownError(
            f"it holds FP8 codes of a quantised model, with no scales that rg knows. {_DEQUANTISE}"
        )


def _fp8(inventory: Inventory, codes: MatrixRef, beside: list[MatrixRef]) -> MatrixRef:
    settings = table(table(inventory.checkpoint.config, "config.json"), "quantization_config")
    own = leaf(codes.name)
    scales = beside[0]
    known = (f"{own}_scale", f"{own}_scale_inv", f"scale_{own}", "scale")  # each one multiplies
    is_number = "float" in scales.dtype or scales.dtype == "uint8"
    # FBGEMM reshapes the scales of stacked experts, so their shape does not tell their axes.
    is_reshaped = settings.get("quant_method") == "fbgemm_fp8" and len(codes.shape) > 2
    if len(beside) > 1 or leaf(scales.name) not in known or not is_number or is_reshaped:
        raise UnknownError(f"its layer has FP8 scales of a kind that rg cannot undo. {_DEQUANTISE}")
    kind, words = inventory.stated(codes.name, ("fp8",))
    wanted = whole_numbers(codes.name, "fp8:ROWS:COLUMNS", words) if kind else _block_of(settings)
    grid = _grid(codes.shape, scales.shape)
    blocks = _blocks(codes.shape, grid, wanted, is_stated=bool(kind))
    stacked = len(scales.shape) > 1 and scales.shape[0] == grid[0]
    return _scaled(codes, Scaled(codes.view, scales.view, grid, blocks, stacked))


def _block_of(settings: Config) -> list[int]:
    """As transformers or compressed-tensors records it, if at all."""
    groups = table(settings, "config_groups")
    sizes = [table(table(groups, key), "weights").get("block_structure") for key in groups]
    for size in (settings.get("weight_block_size"), *sizes):
        sides = list(size) if isinstance(size, list | tuple) else []
        if len(sides) == 2 and all(type(side) is int and side > 0 for side in sides):
            return sides
    return []


def _grid(shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...]:
    """The scales' shape, with as many axes as the codes."""
    ones = (1,) * (len(shape) - len(scales))
    if math.prod(scales) == 1:
        return (1,) * len(shape)
    if len(scales) == len(shape) or scales == shape[: len(scales)]:  # by expert, then by output
        return (*scales, *ones)
    if scales == (*shape[:-2], shape[-1]):
        return (*shape[:-2], 1, shape[-1])
    if len(shape) == 3 and scales == (shape[0], 1):
        return (*scales, *ones)
    raise UnknownError("its layer's FP8 scales have a shape that does not fit the codes")


def _blocks(
    shape: tuple[int, ...], grid: tuple[int, ...], wanted: list[int], is_stated: bool
) -> tuple[int, ...]:
    """How many codes share a scale, along each axis."""
    sides = list(zip(shape, grid, strict=True))
    if wanted:
        blocks = (*(side if count == 1 else 1 for side, count in sides[:-2]), *wanted)
        if all(math.ceil(n / block) == k for (n, k), block in zip(sides, blocks, strict=True)):
            return blocks
    choices = [_possible_blocks(side, count) for side, count in sides]
    if len(common := choices[-1] & choices[-2]) == 1 and min(grid[-2:]) > 1:
        choices[-2:] = common, common  # blocks are square, if they can be
    if is_stated or any(len(each) != 1 for each in choices):
        raise UnknownError(
            "rg cannot tell the size of its layer's FP8 blocks. State one that fits the scales, "
            "with --layout GLOB=fp8:ROWS:COLUMNS"
        )
    return tuple(min(each) for each in choices)


def _possible_blocks(side: int, count: int) -> set[int]:
    """Equal parts, or a power of two with a ragged edge."""
    if count in (1, side):
        return {side if count == 1 else 1}
    sizes = {2**power for power in range(side.bit_length())}
    sizes |= {side // count} if count and side % count == 0 else set()
    return {size for size in sizes if size >= SMALLEST_BLOCK and math.ceil(side / size) == count}
