"""What the layouts share: looking tensors up, moving their axes, and refusing them."""

from collections.abc import Iterable, Sequence
from typing import cast

import attrs
from torch import Tensor, nn

from rgcore import InputError, Inventory, MatrixRef, Tensors, View

from .names import owner

Shape = tuple[int, ...]


class UnreadableError(Exception):
    """A tensor cannot be read rightly. The message says why, in words that follow "because"."""


def dense(view: View, tensors: Tensors) -> Tensor:
    """Read a view that is known to give one tensor, and not factors."""
    return cast(Tensor, view.read(tensors))


def live_layer(inventory: Inventory, name: str) -> nn.Module | None:
    """The module that holds the tensor, or None if the weights come from a file."""
    return inventory.layers.get(owner(name))


def stored_shape(inventory: Inventory, name: str) -> Shape:
    """The shape of a tensor as the checkpoint stores it, or () if there is no such tensor."""
    tensor = inventory.checkpoint.tensors.get(name)
    return tensor.shape if tensor else ()


def is_stated(inventory: Inventory, name: str, kinds: Sequence[str]) -> bool:
    """Whether the user has given the tensor one of these kinds, with --layout."""
    kind, _ = inventory.stated(name, kinds)
    return bool(kind)


def skip_all(inventory: Inventory, names: Iterable[str], reason: str) -> None:
    """Skip those of the tensors that are still listed."""
    for name in names:
        if name in inventory:
            inventory.skip(name, reason)


@attrs.frozen
class Permuted(View):
    """Another view, reshaped to `before`, with its axes put in `order`, and reshaped to `after`."""

    source: View
    before: Shape
    order: tuple[int, ...]
    after: Shape

    def read(self, tensors: Tensors) -> Tensor:
        return self._move_axes(dense(self.source, tensors))

    def gradient(self, tensors: Tensors) -> Tensor | None:
        whole = self.source.gradient(tensors)
        return None if whole is None else self._move_axes(whole)

    def _move_axes(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.before).permute(self.order).reshape(self.after)


def rearranged(entry: MatrixRef, before: Shape, order: tuple[int, ...], after: Shape) -> MatrixRef:
    """The entry, seen through a `Permuted` view."""
    return attrs.evolve(entry, shape=after, view=Permuted(entry.view, before, order, after))


def permuted(entry: MatrixRef, *order: int) -> MatrixRef:
    """The entry with its axes in another order."""
    shape = tuple(entry.shape[axis] for axis in order)
    return rearranged(entry, entry.shape, order, shape)


def whole_numbers(name: str, form: str, words: Sequence[str]) -> list[int]:
    """Parse the numbers of a stated kind, whose `form` is such as "fp8:ROWS:COLUMNS"."""
    are_numbers = all(word.isdecimal() and len(word) < 19 and int(word) > 0 for word in words)
    if not are_numbers or len(words) != form.count(":"):
        raise InputError(
            f"The layout of {name} must be written {form}, with whole numbers above 0."
        )
    return [int(word) for word in words]


def misfit(entry: MatrixRef, kind: str, need: str) -> InputError:
    """The error for a stated kind that the tensor's shape does not allow."""
    shape = "x".join(map(str, entry.shape))
    return InputError(
        f'{entry.name} ({shape}) cannot have the layout "{kind}", which needs {need}.'
    )
