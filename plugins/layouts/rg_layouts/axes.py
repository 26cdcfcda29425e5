"""Which axis of a weight holds its layer's outputs.

A live layer tells by its class. In a file, only names and shapes tell, and where they do not, the
tensor is skipped or listed with the doubt. Two axes need no such care: a transpose has the same
singular values.
"""

import math
import re

import attrs
from torch import nn

from rgcore import Inventory, Layout, MatrixRef

from .common import (
    Permuted,
    UnknownError,
    leaf,
    live_layer,
    misfit,
    owner,
    permuted,
    sibling,
    whole_numbers,
)
from .sequences import Sequences

LARGEST_KERNEL = 32  # a longer axis is taken for a kernel's only in a layer named as a convolution
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_KERNEL = re.compile(r"(?:(.*)[./])?((?:depthwise_|pointwise_|recurrent_)?kernel)(:0)?")
_GPT2 = re.compile(
    r"(.*?)(attn|crossattention|mlp)\.(c_attn|q_attn|c_proj|c_fc)(\.base_layer)?\.weight"
)
_CONV = re.compile(r"conv", re.I)
_TRANSPOSED = re.compile(r"deconv|(?<![a-z])t_?conv|conv_?tr?(?![a-z])|transpose", re.I)
_ENLARGING = re.compile(
    r"(^|[._])ups?([._0-9]|$)|upsampl|upscal|upconv|resize|fpn|decoder|generator", re.I
)
_SHRINKING = re.compile(r"conv|patch|down|stem|reduction|embed", re.I)
_ASSUMED_ORDINARY = (
    "it may be a transposed convolution, and is read as an ordinary one. Inspect the live module, "
    "or state --layout GLOB=conv or GLOB=conv-transposed"
)
_CONV_OR_TRANSPOSED = (
    "it may be a convolution or a transposed one. Inspect the live module, or state "
    "--layout GLOB=conv or GLOB=conv-transposed"
)


class AxesLayout(Layout):
    """Each kind is a way to store one layer's weight; the analysis flattens all but axis 0."""

    order = 50
    kinds = ("linear", "transposed", "conv", "conv-transposed", "kernel")

    def apply(self, inventory: Inventory) -> None:
        shapes = {name: entry.shape for name, entry in inventory.items()}
        sequences = Sequences(inventory.checkpoint.tensors)
        for name, entry in inventory.items():
            if len(entry.shape) < 2 or name in inventory.confirmed:
                continue
            kind, words = inventory.stated(name, self.kinds)
            try:
                if kind:
                    known: MatrixRef | None = _stated(entry, kind, words)
                else:
                    known = _inferred(inventory, entry, shapes, sequences)
            except UnknownError as error:
                inventory.skip(name, str(error))
            else:
                if known:
                    inventory.replace([name], known, confirm=True)


def _stated(entry: MatrixRef, kind: str, words: list[str]) -> MatrixRef:
    if kind in ("linear", "transposed") and len(entry.shape) > 2:
        raise misfit(entry, kind, "two axes")
    if kind == "conv-transposed":
        (groups,) = whole_numbers(entry.name, "conv-transposed:GROUPS", words or ["1"])
        if entry.shape[0] % groups:
            raise misfit(entry, kind, "groups that divide its first axis")
        return _transposed_convolution(entry, groups)
    if words:
        raise misfit(entry, kind, "nothing after it")
    return _outputs_last(entry) if kind in ("transposed", "kernel") else entry


def _outputs_last(entry: MatrixRef) -> MatrixRef:
    """[..., in, out] as torch's [out, in, ...]."""
    last = len(entry.shape) - 1
    return permuted(entry, last, last - 1, *range(last - 1))


def _transposed_convolution(entry: MatrixRef, groups: int) -> MatrixRef:
    """[in, out / groups, ...] as [out, in / groups, ...]."""
    inputs, outputs, *kernel = entry.shape
    before = (groups, inputs // groups, outputs, math.prod(kernel))
    shape = (groups * outputs, inputs // groups, *kernel)
    return attrs.evolve(entry, shape=shape, view=Permuted(entry.view, before, (0, 2, 1, 3), shape))


def _inferred(
    inventory: Inventory,
    entry: MatrixRef,
    shapes: dict[str, tuple[int, ...]],
    sequences: Sequences,
) -> MatrixRef | None:
    name, layer = entry.name, live_layer(inventory, entry.name)
    if layer is not None and leaf(name) == "weight":
        if isinstance(layer, _CONVOLUTIONS):
            return entry
        if isinstance(layer, _TRANSPOSED_CONVOLUTIONS):
            return _transposed_convolution(entry, layer.groups)
        if len(entry.shape) == 2:
            is_gpt2s = type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")
            return _outputs_last(entry) if is_gpt2s else None
        if isinstance(layer, nn.Bilinear):
            raise UnknownError("it is a bilinear form, not a linear map")
    if found := _KERNEL.fullmatch(name):
        bias = name[: found.start(2)] + "bias" + (found[3] or "")
        stored = inventory.checkpoint.tensors.get(bias)
        return _flax_or_keras(entry, found[1] or "", found[2], stored.shape if stored else ())
    if len(entry.shape) == 2:
        return _outputs_last(entry) if _is_gpt2s(name, shapes) else None
    if len(entry.shape) <= 5 and (leaf(name) == "weight" or _CONV.search(leaf(name))):
        return _torch_convolution(inventory, entry, sequences)
    return None


def _is_gpt2s(name: str, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Other models have these names for nn.Linear, so the block's [d, 3d] weight must tell."""
    if not (found := _GPT2.fullmatch(name)):
        return False
    stem = f"{found[1]}attn.c_attn"
    shape = shapes.get(f"{stem}.weight") or shapes.get(f"{stem}.base_layer.weight", ())
    return len(shape) == 2 and shape[1] == 3 * shape[0]


def _torch_convolution(
    inventory: Inventory, entry: MatrixRef, sequences: Sequences
) -> MatrixRef | None:
    """Goes by the best evidence: the number of outputs, then the neighbours, then the name."""
    first, second, *kernel = entry.shape
    path = entry.name.removesuffix(".weight")
    stored = inventory.checkpoint.tensors.get(sibling(entry.name, "bias"))
    bias = stored.shape if stored else ()
    if len(bias) > 1 or (max(kernel) > LARGEST_KERNEL and not _SHRINKING.search(path)):
        return None
    if bias and bias != (first,):
        groups = bias[0] // max(second, 1)
        fits = groups and groups * second == bias[0] and first % groups == 0
        return _transposed_convolution(entry, groups) if fits else None
    if first == second and max(kernel) == 1:  # either way, it has the same singular values
        return entry
    if first != second:
        outputs = bias[0] if bias else sequences.width_of_next_norm(entry.name)
        if outputs == second:
            return _transposed_convolution(entry, 1)
        if outputs == first:
            if _TRANSPOSED.search(path) and second > 1 and first % second == 0:
                raise UnknownError(_CONV_OR_TRANSPOSED)  # transposed, in groups
            return entry
        if max(kernel) > 1 and second > 1 and not _TRANSPOSED.search(path):
            votes = sequences.output_axes(entry.name)
            if 1 in votes:
                raise UnknownError(_CONV_OR_TRANSPOSED)
            if votes and not _has_even_kernel(entry) and not _ENLARGING.search(path):
                return entry
    return _convolution_by_name(inventory, entry, has_bias=bool(bias))


def _has_even_kernel(entry: MatrixRef) -> bool:
    """Transposed convolutions mostly have a kernel that is a multiple of a stride of 2."""
    return any(side % 2 == 0 for side in entry.shape[2:])


def _convolution_by_name(
    inventory: Inventory, entry: MatrixRef, has_bias: bool
) -> MatrixRef | None:
    _, second, *kernel = entry.shape
    path = entry.name.removesuffix(".weight")
    is_enlarging = _ENLARGING.search(path)
    if _TRANSPOSED.search(path):
        if _has_even_kernel(entry):
            return _transposed_convolution(entry, 1) if has_bias or second > 1 else entry
    elif _has_even_kernel(entry):
        if _SHRINKING.search(path) and not is_enlarging:
            return entry
    elif max(kernel) == 1 or _names_a_convolution(path):
        return entry
    elif not is_enlarging:
        if second > 1 and not _SHRINKING.search(path):  # a depthwise one is the same either way
            inventory.note(entry.name, _ASSUMED_ORDINARY)
        return entry
    if len(kernel) == 1 and not has_bias and not _CONV.search(path):
        return None  # or a stack of matrices
    raise UnknownError(_CONV_OR_TRANSPOSED)


def _names_a_convolution(path: str) -> bool:
    """As decoder.conv1 and decoder.convs.0 do, and upconv1 does not."""
    last = leaf(owner(path)) if leaf(path).isdecimal() else leaf(path)
    return bool(_CONV.search(last)) and not _ENLARGING.search(last)


def _flax_or_keras(
    entry: MatrixRef, path: str, own: str, bias: tuple[int, ...]
) -> MatrixRef | None:
    shape, layer = entry.shape, re.split(r"[./]", path)[-1]
    if len(shape) == 2:
        return _outputs_last(entry)
    if len(shape) == 3 and layer in ("query", "key", "value", "out", "attention_output"):
        # [d, heads, head size] into the attention, and [heads, head size, d] out of it.
        inputs = shape[0] if layer in ("query", "key", "value") else shape[0] * shape[1]
        flat = (inputs, entry.entries // max(inputs, 1))
        view = Permuted(entry.view, flat, (1, 0), flat[::-1])
        return attrs.evolve(entry, shape=flat[::-1], view=view)
    is_square_window = len(shape) == 4 and shape[0] == shape[1] <= LARGEST_KERNEL
    if len(bias) > 1 or not (_CONV.search(layer) or own != "kernel" or is_square_window):
        return None  # such as the stacked layers of a scan
    if own == "depthwise_kernel" or (layer.startswith("depthwise_conv") and shape[-2] > 1):
        window, outputs = shape[:-2], shape[-2] * shape[-1]  # Keras's [..., in, multiplier]
        view = Permuted(entry.view, (math.prod(window), outputs), (1, 0), (outputs, 1, *window))
        return attrs.evolve(entry, shape=(outputs, 1, *window), view=view)
    last = len(shape) - 1
    if bias and bias != shape[-1:]:  # Keras's transposed convolution is [..., out, in]
        return permuted(entry, last - 1, last, *range(last - 1)) if bias == shape[-2:-1] else None
    if _TRANSPOSED.search(layer) and (not bias or shape[-1] == shape[-2]):
        raise UnknownError(
            "Flax and Keras order a transposed convolution's axes differently. If the outputs are "
            "last, as in Flax, state --layout GLOB=kernel"
        )
    return _outputs_last(entry)
