"""Other people's optimizers and models, by import path or file.

A config class is made from their signature, and checkpoints hold the state that they keep outside
their `state_dict()`.
"""

from collections.abc import Collection
from typing import Any

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_adapt(kind: str, target: Any, keys: Collection[str]) -> type | None:
    from .configs import config_class  # torch loads here, not at discovery

    return config_class(kind, target, frozenset(keys))


@rgcore.hookimpl
def rg_state_keeper(model: rgcore.Model, optimizer: rgcore.Optimizer) -> Any:
    from .keeper import WholeState

    return WholeState(model, optimizer)
