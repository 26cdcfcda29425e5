"""Optimizers and models by import path or file: a config class is made from their signature."""

from collections.abc import Collection
from typing import Any

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_adapt(kind: str, target: Any, keys: Collection[str]) -> type | None:
    from .configs import config_class  # torch loads here, not at discovery

    return config_class(kind, target, frozenset(keys))
