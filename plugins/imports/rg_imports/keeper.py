"""The state that a plain `state_dict()` would lose, for a run's checkpoints.

An optimizer's `state_dict()` may hold objects, and often leaves things out, such as counters or an
optimizer inside it. So its attributes are saved too, and so are the model's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rgcore import Model, Optimizer
from rgcore.optim import RuleOptimizer

from .attributes import ModelAttributes
from .packing import Packer
from .unpacking import Unpacker


class WholeState:
    """Saves and restores an optimizer, and the model's attributes. Make it before any step."""

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = dict(model.module.named_parameters(remove_duplicate=False))
        self._attributes = ModelAttributes(model)

    def state_dict(self) -> dict[str, Any]:
        """Entries for the checkpoint, which load without running code."""
        state = {"model_attributes": self._attributes.state_dict()}
        return state | saved_optimizer(self._optimizer, self._parameters)

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> list[str]:
        """Take those back. Returns the names of the model's attributes that are lost."""
        lost = self._attributes.load_state_dict(checkpoint.get("model_attributes", {}))
        restore_optimizer(self._optimizer, self._parameters, checkpoint)
        return lost


def saved_optimizer(optimizer: Any, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """An optimizer's `state_dict()` and, unless that is known to be all, its attributes."""
    packer = Packer(parameters)
    saved = {"optimizer": packer.pack(optimizer.state_dict())}
    if not isinstance(optimizer, RuleOptimizer):
        saved["optimizer_object"] = packer.pack(optimizer)
    return saved


def restore_optimizer(
    optimizer: Any, parameters: Mapping[str, Tensor], saved: Mapping[str, Any]
) -> None:
    """Fill a newly built optimizer with what `saved_optimizer` gave."""
    # The live optimizer, and never the checkpoint, decides whose classes may be instantiated.
    survey = Packer(parameters)
    survey.pack(optimizer)
    packages = survey.packages()
    objects: dict[int, Any] = {}  # shared, since the attributes may refer to an object in the state

    with torch.no_grad():
        unpacker = Unpacker(parameters, packages, objects)
        optimizer.load_state_dict(unpacker.unpack(saved["optimizer"], optimizer.state_dict()))

        if "optimizer_object" in saved:  # this also undoes torch's casts of the state
            unpacker = Unpacker(parameters, packages, objects)
            unpacker.unpack(saved["optimizer_object"], optimizer)
