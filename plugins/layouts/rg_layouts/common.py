"""What the layouts share: names, configs, and the view that moves axes."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
from torch import Tensor, nn

from rgcore import InputError, Inventory, MatrixRef, Tensors, View

Config = Mapping[str, Any]


class UnknownError(Exception):
    """Why a tensor cannot be read rightly, in words that follow "because"."""


def dense(view: View, tensors: Tensors) -> Tensor:
    return cast(Tensor, view.read(tensors))


@attrs.frozen
class Permuted(View):
    """Another view, reshaped to `before`, with its axes in that order, and reshaped to `after`."""

    source: View
    before: tuple[int, ...]
    order: tuple[int, ...]
    after: tuple[int, ...]

    def read(self, tensors: Tensors) -> Tensor:
        return self._moved(dense(self.source, tensors))

    def gradient(self, tensors: Tensors) -> Tensor | None:
        whole = self.source.gradient(tensors)
        return None if whole is None else self._moved(whole)

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.before).permute(self.order).reshape(self.after)


def permuted(entry: MatrixRef, *order: int) -> MatrixRef:
    shape = tuple(entry.shape[axis] for axis in order)
    return attrs.evolve(entry, shape=shape, view=Permuted(entry.view, entry.shape, order, shape))


def part_name(name: str, part: object) -> str:
    """qkv.weight gives qkv.q.weight, and experts.down_proj gives experts.down_proj.3."""
    stem = name.removesuffix(".weight")
    return f"{stem}.{part}{name[len(stem) :]}"


def owner(name: str) -> str:
    """The name of the layer that holds this tensor."""
    return name.rpartition(".")[0]


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def sibling(name: str, other: str) -> str:
    return name.removesuffix(leaf(name)) + other


def live_layer(inventory: Inventory, name: str) -> nn.Module | None:
    return inventory.layers.get(owner(name))


def table(config: Config, key: str) -> Config:
    """The table under that key, or an empty one: configs are users' files."""
    value = config.get(key)
    return value if isinstance(value, Mapping) else {}


def count(config: Config, *keys: str) -> int:
    """The first of these keys that holds a positive whole number, or else 0."""
    return next((x for x in map(config.get, keys) if type(x) is int and x > 0), 0)


class ModelConfigs:
    """Finds the config of the model that a tensor belongs to."""

    def __init__(self, inventory: Inventory) -> None:
        self._layers, self._saved = (
            inventory.layers,
            table(inventory.checkpoint.config, "config.json"),
        )
        self._converted: dict[int, Config] = {}

    def of(self, name: str) -> Config:
        """The language model's settings override those of a model that contains it."""
        config = self._nearest(name) if self._layers else self._saved
        return {**config, **table(config, "text_config")}

    def model_type(self, name: str) -> str:
        return str(self.of(name).get("model_type", "")).removesuffix("_text")

    def _nearest(self, name: str) -> Config:
        while name:
            name = owner(name)
            config: Any = getattr(self._layers.get(name), "config", None)
            if hasattr(config, "to_dict") and getattr(config, "model_type", None):
                if id(config) not in self._converted:
                    self._converted[id(config)] = config.to_dict()
                return self._converted[id(config)]
        return self._saved


def whole_numbers(name: str, form: str, words: Sequence[str]) -> list[int]:
    """The numbers of a stated kind whose `form` is such as "fp8:ROWS:COLUMNS"."""
    are_numbers = all(word.isdecimal() and len(word) < 19 and int(word) for word in words)
    if not are_numbers or len(words) != form.count(":"):
        raise InputError(
            f"The layout of {name} must be written {form}, with whole numbers above 0."
        )
    return [int(word) for word in words]


def misfit(entry: MatrixRef, kind: str, need: str) -> InputError:
    shape = "x".join(map(str, entry.shape))
    return InputError(
        f'{entry.name} ({shape}) cannot have the layout "{kind}", which needs {need}.'
    )
