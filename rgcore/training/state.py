"""The optimizer's part of a checkpoint.

The host saves a plain `state_dict()`. Some optimizers and models keep state outside of theirs, so
a plugin may take the job over, through the hook `rg_state_keeper`.
"""

from collections.abc import Mapping
from typing import Any, Protocol

from ..base.errors import InputError
from ..contracts.training import Model, Optimizer
from ..plugin.registry import Registry

IS_PLAIN = "optimizer_is_plain"  # the key that marks a checkpoint which needs no plugin to load


class StateKeeper(Protocol):
    """Saves and restores all that training depends on beside the module's `state_dict()`."""

    def state_dict(self) -> dict[str, Any]:
        """Entries for the checkpoint. "optimizer" is among them, and holds its `state_dict()`."""

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> list[str]:
        """Take those back. Returns the names of whatever could not be restored."""


class PlainState:
    """Keeps the optimizer's `state_dict()` as it is."""

    def __init__(self, optimizer: Optimizer, registry: Registry) -> None:
        self._optimizer = optimizer
        self._registry = registry

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), IS_PLAIN: True}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> list[str]:
        if IS_PLAIN not in checkpoint:
            raise InputError(
                "The run cannot be resumed: a plugin saved its optimizer's state, and none here "
                f"can load it.{self._registry.unavailable()}"
            )
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        return []


def state_keeper(model: Model, optimizer: Optimizer, registry: Registry) -> StateKeeper:
    """A plugin's keeper, or else the plain one. Make it before the first step."""
    keeper: StateKeeper | None = registry.first("rg_state_keeper", model=model, optimizer=optimizer)
    return keeper or PlainState(optimizer, registry)
