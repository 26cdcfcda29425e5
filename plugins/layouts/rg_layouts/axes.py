"""Finds which axis of a weight holds its layer's outputs, and puts that axis first.

A live layer tells by its class. In a file, only names and shapes tell, and where they do not, the
tensor is skipped or listed with the doubt. Two axes need no such care: a transpose has the same
singular values.

Each function here that judges a tensor returns its entry with the outputs first, or None to leave
it unconfirmed. It raises `UnreadableError` to have the tensor skipped.
"""

import math
import re

from torch import nn

from rgcore import Inventory, Layout, MatrixRef

from . import convolutions
from .common import (
    Shape,
    UnreadableError,
    live_layer,
    misfit,
    permuted,
    rearranged,
    stored_shape,
    whole_numbers,
)
from .convolutions import CONV_NAME, LARGEST_KERNEL, TRANSPOSED_NAME
from .names import leaf
from .sequences import Sequences

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_FLAX_OR_KERAS_KERNEL = re.compile(
    r"(?:(?P<path>.*)[./])?(?P<leaf>(?:depthwise_|pointwise_|recurrent_)?kernel)(?P<suffix>:0)?"
)
_GPT2_WEIGHT = re.compile(
    r"(?P<block>.*?)(attn|crossattention|mlp)\.(c_attn|q_attn|c_proj|c_fc)(\.base_layer)?\.weight"
)


class AxesLayout(Layout):
    """Puts the outputs first, in convolutions, Flax and Keras kernels and GPT-2's Conv1D.

    Each kind is a way to store one layer's weight. The analysis flattens all but axis 0.
    """

    order = 50
    kinds = ("linear", "transposed", "conv", "conv-transposed", "kernel")

    def apply(self, inventory: Inventory) -> None:
        shapes = {name: entry.shape for name, entry in inventory.items()}  # before any is changed
        sequences = Sequences(inventory.checkpoint.tensors)
        for name, entry in inventory.items():
            if len(entry.shape) < 2 or name in inventory.confirmed:
                continue

            kind, words = inventory.stated(name, self.kinds)
            if kind:
                inventory.replace([name], _as_stated(entry, kind, words), confirm=True)
                continue

            try:
                inferred = _infer(inventory, entry, shapes, sequences)
            except UnreadableError as error:
                inventory.skip(name, str(error))
                continue
            if inferred:
                inventory.replace([name], inferred, confirm=True)


def _as_stated(entry: MatrixRef, kind: str, words: list[str]) -> MatrixRef:
    """Apply the kind that the user gave with --layout."""
    if kind in ("linear", "transposed") and len(entry.shape) > 2:
        raise misfit(entry, kind, "two axes")

    if kind == "conv-transposed":
        (groups,) = whole_numbers(entry.name, "conv-transposed:GROUPS", words or ["1"])
        if entry.shape[0] % groups:
            raise misfit(entry, kind, "groups that divide its first axis")
        return convolutions.from_transposed(entry, groups)

    if words:
        raise misfit(entry, kind, "nothing after it")
    if kind in ("transposed", "kernel"):
        return _from_outputs_last(entry)
    return entry


def _from_outputs_last(entry: MatrixRef) -> MatrixRef:
    """[..., in, out] as torch's [out, in, ...]."""
    last = len(entry.shape) - 1
    return permuted(entry, last, last - 1, *range(last - 1))


def _infer(
    inventory: Inventory, entry: MatrixRef, shapes: dict[str, Shape], sequences: Sequences
) -> MatrixRef | None:
    """Judge a tensor by its live layer's class if that tells, and otherwise by its name."""
    name = entry.name
    is_weight = leaf(name) == "weight"
    layer = live_layer(inventory, name)
    if layer is not None and is_weight:
        if isinstance(layer, _CONVOLUTIONS):
            return entry
        if isinstance(layer, _TRANSPOSED_CONVOLUTIONS):
            return convolutions.from_transposed(entry, layer.groups)
        if len(entry.shape) == 2:
            is_gpt2_conv1d = type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")
            return _from_outputs_last(entry) if is_gpt2_conv1d else None
        if isinstance(layer, nn.Bilinear):
            raise UnreadableError("it is a bilinear form, not a linear map")

    kernel = _FLAX_OR_KERAS_KERNEL.fullmatch(name)
    if kernel:
        return _flax_or_keras(inventory, entry, kernel)
    if len(entry.shape) == 2:
        return _from_outputs_last(entry) if _is_saved_gpt2_conv1d(name, shapes) else None
    if len(entry.shape) <= 5 and (is_weight or CONV_NAME.search(leaf(name))):
        return convolutions.infer(inventory, entry, sequences)
    return None


def _is_saved_gpt2_conv1d(name: str, shapes: dict[str, Shape]) -> bool:
    """Other models have GPT-2's names for nn.Linear, so the block's [d, 3d] weight must tell."""
    match = _GPT2_WEIGHT.fullmatch(name)
    if not match:
        return False
    qkv = f"{match['block']}attn.c_attn"
    shape = shapes.get(f"{qkv}.weight") or shapes.get(f"{qkv}.base_layer.weight", ())
    return len(shape) == 2 and shape[1] == 3 * shape[0]


def _flax_or_keras(
    inventory: Inventory, entry: MatrixRef, match: re.Match[str]
) -> MatrixRef | None:
    """Judge a tensor that is named `kernel`. Its outputs are last, with a few exceptions."""
    shape = entry.shape
    if len(shape) == 2:
        return _from_outputs_last(entry)

    layer_name = re.split(r"[./]", match["path"] or "")[-1]
    if len(shape) == 3 and layer_name in ("query", "key", "value"):  # [d, heads, head size]
        return _as_linear(entry, inputs=shape[0])
    if len(shape) == 3 and layer_name in ("out", "attention_output"):  # [heads, head size, d]
        return _as_linear(entry, inputs=shape[0] * shape[1])

    bias_name = entry.name[: match.start("leaf")] + "bias" + (match["suffix"] or "")
    bias = stored_shape(inventory, bias_name)
    has_square_window = len(shape) == 4 and shape[0] == shape[1] <= LARGEST_KERNEL
    is_named_so = CONV_NAME.search(layer_name) or match["leaf"] != "kernel"
    if len(bias) > 1 or not (is_named_so or has_square_window):
        return None  # it is no convolution, but perhaps the stacked layers of a scan

    is_depthwise_layer = layer_name.startswith("depthwise_conv") and shape[-2] > 1
    if match["leaf"] == "depthwise_kernel" or is_depthwise_layer:
        return _from_keras_depthwise(entry)

    if bias and bias != shape[-1:]:
        if bias != shape[-2:-1]:
            return None
        last = len(shape) - 1  # Keras's transposed convolution is [..., out, in]
        return permuted(entry, last - 1, last, *range(last - 1))

    bias_shows_the_outputs = bias and shape[-1] != shape[-2]
    if TRANSPOSED_NAME.search(layer_name) and not bias_shows_the_outputs:
        raise UnreadableError(
            "Flax and Keras order a transposed convolution's axes differently. If the outputs are "
            "last, as in Flax, state --layout GLOB=kernel"
        )
    return _from_outputs_last(entry)


def _as_linear(entry: MatrixRef, inputs: int) -> MatrixRef:
    """A kernel whose first axes hold so many inputs, as [out, in]."""
    outputs = entry.entries // max(inputs, 1)
    return rearranged(entry, (inputs, outputs), (1, 0), (outputs, inputs))


def _from_keras_depthwise(entry: MatrixRef) -> MatrixRef:
    """[..., in, multiplier] as torch's [in * multiplier, 1, ...]."""
    *window, inputs, multiplier = entry.shape
    outputs = inputs * multiplier
    return rearranged(entry, (math.prod(window), outputs), (1, 0), (outputs, 1, *window))
