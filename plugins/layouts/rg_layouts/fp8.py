"""FP8 weights with scales, and the size of the blocks that share a scale.

A file records the shape of the scales, but not always the size of a block. The last block along an
axis may be ragged, so several sizes can fit, and then the weight is not read.
"""

import math

from rgcore import Inventory, MatrixRef

from .codes import DEQUANTISE, Scaled, scale_grid, scaled_entry
from .common import Shape, UnreadableError, whole_numbers
from .configs import Config, is_positive_int, subtable
from .names import leaf

SMALLEST_BLOCK = 16  # that is inferred from shapes
_UNKNOWN_BLOCKS = (
    "rg cannot tell the size of its layer's FP8 blocks. State one that fits the scales, "
    "with --layout GLOB=fp8:ROWS:COLUMNS"
)


def fp8_entry(inventory: Inventory, codes: MatrixRef, beside: list[MatrixRef]) -> MatrixRef:
    """The weight that the codes hold, together with the one tensor of scales beside them."""
    model_config = subtable(inventory.checkpoint.config, "config.json")
    settings = subtable(model_config, "quantization_config")
    scales = beside[0]
    if len(beside) > 1 or not _are_plain_multipliers(codes, scales, settings):
        raise UnreadableError(
            f"its layer has FP8 scales of a kind that rg cannot undo. {DEQUANTISE}"
        )

    kind, words = inventory.stated(codes.name, ("fp8",))
    if kind:
        block = whole_numbers(codes.name, "fp8:ROWS:COLUMNS", words)
    else:
        block = _configured_block(settings)

    grid = scale_grid(codes.shape, scales.shape)
    blocks = _blocks_if_they_fit(codes.shape, grid, block)
    if blocks is None:
        if kind:
            raise UnreadableError(_UNKNOWN_BLOCKS)
        blocks = _infer_blocks(codes.shape, grid)

    stacked = len(scales.shape) > 1 and scales.shape[0] == grid[0]
    return scaled_entry(codes, Scaled(codes.view, scales.view, grid, blocks, stacked))


def _are_plain_multipliers(codes: MatrixRef, scales: MatrixRef, settings: Config) -> bool:
    """Whether the weight is known to be the codes times these scales."""
    own = leaf(codes.name)
    known_names = (f"{own}_scale", f"{own}_scale_inv", f"scale_{own}", "scale")  # each multiplies
    are_numbers = "float" in scales.dtype or scales.dtype == "uint8"
    # FBGEMM reshapes the scales of stacked experts, so their shape does not tell their axes.
    are_reshaped = settings.get("quant_method") == "fbgemm_fp8" and len(codes.shape) > 2
    return leaf(scales.name) in known_names and are_numbers and not are_reshaped


def _configured_block(settings: Config) -> list[int]:
    """[rows, columns] as transformers or compressed-tensors records them, or else nothing."""
    sizes = [settings.get("weight_block_size")]
    groups = subtable(settings, "config_groups")
    for key in groups:
        weights = subtable(subtable(groups, key), "weights")
        sizes.append(weights.get("block_structure"))

    for size in sizes:
        if isinstance(size, list | tuple) and len(size) == 2 and all(map(is_positive_int, size)):
            return list(size)
    return []


def _blocks_if_they_fit(shape: Shape, grid: Shape, block: list[int]) -> Shape | None:
    """How many codes share a scale along each axis, if this block of a matrix gives the grid."""
    if not block:
        return None
    # Along the axes of a stack, there is one scale for all members or one for each.
    leading = zip(shape[:-2], grid[:-2], strict=True)
    blocks = [side if count == 1 else 1 for side, count in leading] + block
    counts = tuple(math.ceil(side / size) for side, size in zip(shape, blocks, strict=True))
    return tuple(blocks) if counts == grid else None


def _infer_blocks(shape: Shape, grid: Shape) -> Shape:
    """How many codes share a scale along each axis, where the shapes allow only one answer."""
    choices = [_possible_sizes(side, count) for side, count in zip(shape, grid, strict=True)]

    square_sizes = choices[-1] & choices[-2]
    if len(square_sizes) == 1 and min(grid[-2:]) > 1:  # blocks are square, if they can be
        choices[-2] = choices[-1] = square_sizes

    if any(len(sizes) != 1 for sizes in choices):
        raise UnreadableError(_UNKNOWN_BLOCKS)
    return tuple(min(sizes) for sizes in choices)


def _possible_sizes(side: int, count: int) -> set[int]:
    """The sizes that cut a side into `count` blocks: equal parts, or a power of two."""
    if count == 1:
        return {side}
    if count == side:
        return {1}

    sizes = {2**power for power in range(side.bit_length())}
    if count and side % count == 0:
        sizes.add(side // count)
    return {size for size in sizes if size >= SMALLEST_BLOCK and math.ceil(side / size) == count}
