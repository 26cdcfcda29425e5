"""Tells an ordinary convolution from a transposed one, in a file that torch saved.

An ordinary one is stored as [out, in / groups, ...], and a transposed one as
[in, out / groups, ...]. They flatten to matrices with different singular values, and the file does
not say which of them it holds.
"""

import math
import re

from rgcore import Inventory, MatrixRef

from .common import UnreadableError, rearranged, stored_shape
from .names import leaf, owner, sibling
from .sequences import Sequences

LARGEST_KERNEL = 32  # a longer axis is taken for a kernel's only in a layer named as a convolution
CONV_NAME = re.compile(r"conv", re.I)
TRANSPOSED_NAME = re.compile(r"deconv|(?<![a-z])t_?conv|conv_?tr?(?![a-z])|transpose", re.I)
# The names of layers that enlarge an image, and are often transposed; and of those that do not.
_UPSAMPLING_NAME = re.compile(
    r"(^|[._])ups?([._0-9]|$)|upsampl|upscal|upconv|resize|fpn|decoder|generator", re.I
)
_ORDINARY_NAME = re.compile(r"conv|patch|down|stem|reduction|embed", re.I)

_ASSUMED_ORDINARY = (
    "it may be a transposed convolution, and is read as an ordinary one. Inspect the live module, "
    "or state --layout GLOB=conv or GLOB=conv-transposed"
)
_CONV_OR_TRANSPOSED = (
    "it may be a convolution or a transposed one. Inspect the live module, or state "
    "--layout GLOB=conv or GLOB=conv-transposed"
)


def from_transposed(entry: MatrixRef, groups: int) -> MatrixRef:
    """[in, out / groups, ...] as [out, in / groups, ...]."""
    inputs, group_outputs, *kernel = entry.shape
    group_inputs = inputs // groups
    by_group = (groups, group_inputs, group_outputs, math.prod(kernel))
    shape = (groups * group_outputs, group_inputs, *kernel)
    return rearranged(entry, by_group, (0, 2, 1, 3), shape)


def infer(inventory: Inventory, entry: MatrixRef, sequences: Sequences) -> MatrixRef | None:
    """The entry with its outputs first, or None if it does not seem to be a convolution.

    It goes by the best evidence there is: the number of outputs, then the neighbouring layers, and
    then the name. It raises `UnreadableError` if the evidence points both ways.
    """
    first, second, *kernel = entry.shape
    path = entry.name.removesuffix(".weight")
    bias = stored_shape(inventory, sibling(entry.name, "bias"))
    has_huge_kernel = max(kernel) > LARGEST_KERNEL
    if len(bias) > 1 or (has_huge_kernel and not _ORDINARY_NAME.search(path)):
        return None

    if bias and bias != (first,):
        return _transposed_with_outputs(entry, bias[0])
    if first == second:  # no count of outputs can tell the two axes apart
        if max(kernel) == 1:  # either way, it has the same singular values
            return entry
        return _infer_from_name(inventory, entry, has_bias=bool(bias))

    is_named_transposed = TRANSPOSED_NAME.search(path)
    outputs = bias[0] if bias else sequences.width_of_next_norm(entry.name)
    if outputs == second:
        return from_transposed(entry, groups=1)
    if outputs == first:
        could_be_transposed_in_groups = second > 1 and first % second == 0
        if is_named_transposed and could_be_transposed_in_groups:
            raise UnreadableError(_CONV_OR_TRANSPOSED)
        return entry

    if max(kernel) > 1 and second > 1 and not is_named_transposed:
        output_axes = sequences.output_axes(entry.name)
        if 1 in output_axes:
            raise UnreadableError(_CONV_OR_TRANSPOSED)
        if output_axes and not _has_even_kernel(entry) and not _UPSAMPLING_NAME.search(path):
            return entry
    return _infer_from_name(inventory, entry, has_bias=bool(bias))


def _transposed_with_outputs(entry: MatrixRef, outputs: int) -> MatrixRef | None:
    """The entry as a transposed convolution, if some number of groups gives it so many outputs."""
    inputs, group_outputs = entry.shape[:2]
    groups = outputs // max(group_outputs, 1)
    if groups and groups * group_outputs == outputs and inputs % groups == 0:
        return from_transposed(entry, groups)
    return None


def _infer_from_name(inventory: Inventory, entry: MatrixRef, has_bias: bool) -> MatrixRef | None:
    """Trust the layer's name, where the size of the kernel agrees with it."""
    _, second, *kernel = entry.shape
    path = entry.name.removesuffix(".weight")
    is_named_upsampling = _UPSAMPLING_NAME.search(path)
    is_named_ordinary = _ORDINARY_NAME.search(path)
    has_several_inputs = second > 1  # a depthwise convolution is the same either way

    if TRANSPOSED_NAME.search(path):
        if _has_even_kernel(entry):
            if has_bias or has_several_inputs:
                return from_transposed(entry, groups=1)
            return entry
    elif _has_even_kernel(entry):
        if is_named_ordinary and not is_named_upsampling:
            return entry
    elif max(kernel) == 1 or _names_a_convolution(path):
        return entry
    elif not is_named_upsampling:
        if has_several_inputs and not is_named_ordinary:
            inventory.note(entry.name, _ASSUMED_ORDINARY)
        return entry

    # The name and the kernel disagree, or neither says enough.
    could_be_stacked_matrices = len(kernel) == 1 and not has_bias and not CONV_NAME.search(path)
    if could_be_stacked_matrices:
        return None
    raise UnreadableError(_CONV_OR_TRANSPOSED)


def _has_even_kernel(entry: MatrixRef) -> bool:
    """Transposed convolutions mostly have a kernel that is a multiple of a stride of 2."""
    return any(side % 2 == 0 for side in entry.shape[2:])


def _names_a_convolution(path: str) -> bool:
    """Whether the layer's own name says so: decoder.conv1 and decoder.convs.0, but not upconv1."""
    layer_name = leaf(path)
    if layer_name.isdecimal():
        layer_name = leaf(owner(path))
    return bool(CONV_NAME.search(layer_name)) and not _UPSAMPLING_NAME.search(layer_name)
