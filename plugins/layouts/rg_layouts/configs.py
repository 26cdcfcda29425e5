"""Reads a model's settings. A config is a user's file, so a key may hold a value of any type."""

from collections.abc import Mapping
from typing import Any

from rgcore import Inventory

from .names import owner

Config = Mapping[str, Any]


def subtable(config: Config, key: str) -> Config:
    """The table under the key, or an empty table if the key holds anything else."""
    value = config.get(key)
    return value if isinstance(value, Mapping) else {}


def is_positive_int(value: object) -> bool:
    return type(value) is int and value > 0


def positive_int(config: Config, *keys: str) -> int:
    """The value of the first key that holds a positive whole number, or else 0."""
    for key in keys:
        if is_positive_int(config.get(key)):
            return config[key]
    return 0


class ModelConfigs:
    """Finds the config of the model that a tensor belongs to.

    A file has one config.json. A live module may contain several models, each with its own config.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._layers = inventory.layers
        self._saved = subtable(inventory.checkpoint.config, "config.json")
        self._as_dicts: dict[int, Config] = {}  # by the live config's id, since to_dict() is slow

    def of(self, name: str) -> Config:
        """The language model's settings override those of a model that contains it."""
        config = self._nearest(name) if self._layers else self._saved
        return {**config, **subtable(config, "text_config")}

    def model_type(self, name: str) -> str:
        return str(self.of(name).get("model_type", "")).removesuffix("_text")

    def _nearest(self, name: str) -> Config:
        """The config of the innermost live module around the tensor that has one."""
        while name:
            name = owner(name)
            config: Any = getattr(self._layers.get(name), "config", None)
            if hasattr(config, "to_dict") and getattr(config, "model_type", None):
                if id(config) not in self._as_dicts:
                    self._as_dicts[id(config)] = config.to_dict()
                return self._as_dicts[id(config)]
        return self._saved
