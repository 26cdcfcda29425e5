"""The views that turn quantised codes and their scales back into weights."""

import math

import attrs
import torch
from torch import Tensor

from rgcore import MatrixRef, Slice, Tensors, View

from .common import Shape, UnreadableError, dense

DEQUANTISE = "Dequantise the model, and inspect that"
MXFP4_BLOCK = 32
MXFP4_ROUNDING = 0.115  # the norm of its error on Gaussian weights, as a share of theirs
_FLOAT_ROUNDING = 0.21  # the same for a floating-point type, in units of its eps
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the 4-bit floats; the fourth bit is the sign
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
        return _multiply(dense(self.codes, tensors), scales, self.blocks)

    def read_part(self, tensors: Tensors, index: Index) -> Tensor:
        """One member of a stack is decoded alone. Any other part is cut from the whole."""
        if len(index) != 1 or not isinstance(index[0], int):
            return self.read(tensors)[index]

        block = index[0] // self.blocks[0]
        if self.stacked:
            scales = Slice(self.scales, (block,)).read(tensors).reshape(self.grid[1:])
        else:
            scales = dense(self.scales, tensors).reshape(self.grid)[block]
        codes = Slice(self.codes, index).read(tensors)
        return _multiply(codes, scales, self.blocks[1:])


def _multiply(codes: Tensor, scales: Tensor, blocks: tuple[int, ...]) -> Tensor:
    """Each code times the scale of its block, in float32."""
    factors = _as_floats(scales).to(codes.device)
    for axis, block in enumerate(blocks):
        if factors.shape[axis] > 1 and block > 1:  # the last block may be ragged
            block_of_code = torch.arange(codes.shape[axis], device=codes.device) // block
            factors = factors.index_select(axis, block_of_code)
    return codes.to(torch.float32, copy=True).mul_(factors)


def _as_floats(scales: Tensor) -> Tensor:
    """A byte is an E8M0 scale: a power of two, with a bias of 127."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return scales.float()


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
        blocks = Slice(self.blocks, index).read(tensors)
        scales = Slice(self.scales, index).read(tensors)

        # A table of the two numbers that each byte holds. The low half of the byte comes first.
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
        by_byte = torch.cartesian_prod(values, values).flip(1).to(blocks.device)  # [256, 2]
        numbers = by_byte[blocks.int()].flatten(-2)  # [..., groups, 32]
        return numbers.mul_(_as_floats(scales)[..., None]).flatten(-2)


def mxfp4_entry(blocks: MatrixRef, beside: list[MatrixRef]) -> MatrixRef:
    """The weight that NAME_blocks holds, together with the one tensor of scales beside it."""
    *outer, groups, width = blocks.shape
    are_blocks = blocks.dtype == "uint8" and 2 * width == MXFP4_BLOCK and outer
    scales = beside[0] if len(beside) == 1 else None
    if not (are_blocks and scales and scales.dtype == "uint8" and scales.shape == (*outer, groups)):
        raise UnreadableError(f"its layer's blocks and scales are not MXFP4's. {DEQUANTISE}")

    name = blocks.name.removesuffix("_blocks")
    shape = (*outer, groups * MXFP4_BLOCK)
    view = Mxfp4(blocks.view, scales.view)
    return MatrixRef(name, shape, "float32", view, encoding="mxfp4", rounding=MXFP4_ROUNDING)


def scaled_entry(codes: MatrixRef, view: Scaled) -> MatrixRef:
    """The entry of codes times scales. It is float32, but has only the digits of the codes."""
    if codes.encoding:  # the reader has decoded it, and has said how it was rounded
        return attrs.evolve(codes, view=view)
    rounding = _FLOAT_ROUNDING * torch.finfo(getattr(torch, codes.dtype)).eps
    return attrs.evolve(codes, dtype="float32", view=view, encoding=codes.dtype, rounding=rounding)


def scale_grid(codes: Shape, scales: Shape) -> Shape:
    """The scales' shape, padded with 1s to as many axes as the codes have."""
    if math.prod(scales) == 1:
        return (1,) * len(codes)

    padded = scales + (1,) * (len(codes) - len(scales))
    if len(scales) == len(codes) or scales == codes[: len(scales)]:  # by expert, then by output
        return padded
    if scales == (*codes[:-2], codes[-1]):  # one for each column
        return (*codes[:-2], 1, codes[-1])
    if len(codes) == 3 and scales == (codes[0], 1):  # one for each expert
        return padded
    raise UnreadableError("its layer's FP8 scales have a shape that does not fit the codes")
