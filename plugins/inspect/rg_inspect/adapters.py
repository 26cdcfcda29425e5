"""Adds a saved adapter to its base model, which gives the fine-tuned model's matrices.

The layouts list a LoRA adapter as factors, under the name of its layer followed by `.lora`. Its
file may also hold layers that were trained whole, such as a new head.
"""

import re
from collections.abc import Mapping
from typing import cast

import attrs
import torch
from torch import Tensor

from rgcore import InputError, MatrixRef, Tensors, View

from .found import FoundMatrices
from .matching import Counterpart, Layer, match

# After `.lora` come the adapter's name, an expert's number, or the part that --split has cut.
_PRODUCT = re.compile(r"(?P<layer>.+)\.lora(?:\.(?P<part>.+))?")
_BASE_LAYER = ".base_layer."  # PEFT's name for the layer inside its wrapper
# The reasons for skipping a tensor that leave every matrix right, such as a head with one output.
_HARMLESS = ("it is tied", "it flattens to a single")
_MERGE = "Merge it into the model, as merge_and_unload() does, and inspect that beside the base."


@attrs.frozen
class OfBase(View):
    """A matrix that is read from the base model's checkpoint, and not from the adapter's."""

    view: View
    base_tensors: Tensors = attrs.field(repr=False, eq=False)

    def read(self, tensors: Tensors) -> Tensor:
        return cast(Tensor, self.view.read(self.base_tensors))


@attrs.frozen
class WithAdapter(View):
    """A matrix plus an adapter's product, in at least float32 so that the sum is not rounded."""

    base: View
    product: View

    def read(self, tensors: Tensors) -> Tensor:
        base = cast(Tensor, self.base.read(tensors))
        dtype = torch.float64 if base.dtype == torch.float64 else torch.float32
        total = base.to(dtype, copy=True).flatten(1)
        left, scales, right = (factor.to(total) for factor in self.product.read(tensors))
        return total.addmm_(left * scales, right.T).reshape(base.shape)


def is_adapter_of(found: FoundMatrices, base: FoundMatrices) -> bool:
    """Whether `found` was saved as an adapter, and `base` is a model that it may be added to."""
    return _is_saved_adapter(found) and not _is_saved_adapter(base)


def check_base_comes_first(earlier: FoundMatrices, later: FoundMatrices) -> None:
    """Refuse an adapter that is named before its model. They would have no matrix in common."""
    if is_adapter_of(earlier, later) and not _has_products(later):
        raise InputError(
            f"{earlier.checkpoint.label} is an adapter, so it cannot be compared with the whole "
            f"model that follows it ({later.checkpoint.label}). Name the base model first: "
            "rg inspect BASE ADAPTER."
        )


def applied(adapter: FoundMatrices, base: FoundMatrices) -> FoundMatrices:
    """The base model's matrices, with all that the adapter adds to them or replaces."""
    _check_nothing_skipped(adapter)
    tuned = FoundMatrices(adapter.checkpoint, skipped=adapter.skipped, origins=dict(base.origins))
    for name, matrix in base.matrices.items():
        view = OfBase(matrix.view, base.checkpoint.tensors)
        tuned.matrices[name] = attrs.evolve(matrix, view=view)
        tuned.inherited.add(name)

    products = {name: matrix for name, matrix in adapter.matrices.items() if matrix.is_factored}
    whole = {name: matrix for name, matrix in adapter.matrices.items() if name not in products}
    _replace_layers(tuned, base, whole)
    _add_products(tuned, base, products)
    for name, counterpart in tuned.matches.items():
        tuned.origins[name] = (*tuned.origins[name], *adapter.origins[counterpart.matrix])
    return tuned


def _is_saved_adapter(found: FoundMatrices) -> bool:
    """A live model with adapters is none, since its layers are listed with those added."""
    if found.checkpoint.module is not None:
        return False
    if "adapter_config.json" in found.checkpoint.config:
        return True
    return _has_products(found)


def _has_products(found: FoundMatrices) -> bool:
    matrices = found.matrices.values()
    return any(matrix.is_factored and _PRODUCT.fullmatch(matrix.name) for matrix in matrices)


def _check_nothing_skipped(adapter: FoundMatrices) -> None:
    """With a part of the adapter left out, the sum would be a model that nobody trained."""
    tensors = adapter.checkpoint.tensors
    for name, reason in adapter.skipped.items():
        is_matrix = name in tensors and len(tensors[name].shape) > 1
        if is_matrix and not reason.startswith(_HARMLESS):
            raise InputError(
                f"{adapter.checkpoint.label} cannot be added to the base model. "
                f"{name} cannot be used, because {reason}."
            )


def _replace_layers(
    tuned: FoundMatrices, base: FoundMatrices, whole: Mapping[str, MatrixRef]
) -> None:
    """Put in the layers that the adapter's file holds whole."""
    by_layer = {name.replace(_BASE_LAYER, "."): matrix for name, matrix in whole.items()}
    counterparts = _counterparts(by_layer, base)
    for layer, matrix in by_layer.items():
        if layer not in counterparts:
            tuned.matrices[matrix.name] = matrix
            tuned.origins[matrix.name] = (matrix.name,)
            continue
        name, rule = counterparts[layer]
        old = base.matrices[name]
        tuned.matrices[name] = attrs.evolve(matrix, name=name, type=old.type, block=old.block)
        tuned.matches[name] = Counterpart(matrix.name, rule)
        tuned.inherited.discard(name)


def _add_products(
    tuned: FoundMatrices, base: FoundMatrices, products: Mapping[str, MatrixRef]
) -> None:
    by_layer = {_adapted_weight(name): product for name, product in products.items()}
    counterparts = _counterparts(by_layer, base)
    for layer, product in by_layer.items():
        counterpart = counterparts.get(layer)
        if counterpart is None or tuned.matrices[counterpart.matrix].shape != product.shape:
            shape = "x".join(map(str, product.shape))
            raise InputError(
                f"{tuned.checkpoint.label} cannot be added to {base.checkpoint.label}, which has "
                f"no matrix that {product.name} ({shape}) fits. Is that its base model? {_MERGE}"
            )
        matrix = tuned.matrices[counterpart.matrix]
        view = WithAdapter(matrix.view, product.view)
        dtype = "float64" if matrix.dtype == "float64" else "float32"
        tuned.matrices[matrix.name] = attrs.evolve(matrix, view=view, dtype=dtype)
        tuned.matches[matrix.name] = Counterpart(product.name, "adapter")


def _adapted_weight(product: str) -> str:
    """The name of the weight that a product is added to: q_proj.lora gives q_proj.weight."""
    parts = _PRODUCT.fullmatch(product)
    if parts is None:
        return product
    if parts["part"]:
        return f"{parts['layer']}.{parts['part']}.weight"
    return f"{parts['layer']}.weight"


def _counterparts(matrices: Mapping[str, MatrixRef], base: FoundMatrices) -> dict[str, Counterpart]:
    """By their names alone. An adapter has few layers, so a place in a block would be a guess."""
    ours = {name: Layer(matrix.shape) for name, matrix in matrices.items()}
    return match(ours, base.layers())
