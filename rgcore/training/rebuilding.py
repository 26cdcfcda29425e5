"""Builds a spec's model again with other options, for an intervention that compares the two."""

from collections.abc import Mapping
from typing import Any

import torch

from ..contracts.training import DataInfo, Model
from ..plugin.registry import Registry
from ..spec.checking import check_config
from ..spec.entries import Entry
from ..spec.storing import unstructure


def model_with_matrices(config: Any, data: DataInfo) -> Model:
    """The model that a config builds. If it lists no matrices, they are inferred."""
    model: Model = config.build(data)
    if not model.matrices:
        model.infer_matrices(data)
    return model


def rebuilt_model(config: Any, data: DataInfo, seed: int, changes: Mapping[str, Any]) -> Model:
    """The model that the seed gives with these options changed. torch's generator is left as is."""
    table = _merged(unstructure(config), changes)
    entry = Entry(table, "model", Registry.discover(), layers={}, imports=False)
    changed = check_config(type(config), entry, "[model]")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return model_with_matrices(changed, data)


def _merged(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A table within a table keeps the keys that the changes leave out."""
    merged = dict(table)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(table.get(key), Mapping):
            merged[key] = _merged(table[key], value)
        else:
            merged[key] = value
    return merged
