"""One optimizer for some parameters and another for the rest, as if they were one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


class _States(Mapping[Tensor, dict[str, Any]]):
    """Each parameter's live state, in the optimizer that has it."""

    def __init__(self, owners: Mapping[Tensor, Any]) -> None:
        self._owners = owners

    def __getitem__(self, parameter: Tensor) -> dict[str, Any]:
        if parameter not in self._owners:
            return {}
        return self._owners[parameter].state[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._owners)

    def __len__(self) -> int:
        return len(self._owners)

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._owners


class Joined(torch.optim.Optimizer):
    """Steps a main optimizer, and then an auxiliary one.

    It is a torch optimizer since wrappers insist on one. Checkpoints hold the names of this class,
    its module and its attributes, so those must stay.
    """

    def __init__(self, main: Any, aux: Any) -> None:
        self.main = main
        self.aux = aux
        self.defaults = {}
        self._owners = dict.fromkeys(_parameters_of(main), main)
        self._owners |= dict.fromkeys(_parameters_of(aux), aux)
        inherit_contract(self, main)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [*self.main.param_groups, *self.aux.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        """As SAM does to its base, when it loads a checkpoint."""
        count = len(self.main.param_groups)
        main_groups = groups[:count]
        aux_groups = groups[count:]
        self.main.param_groups[:] = main_groups
        self.aux.param_groups[:] = aux_groups

    @property
    def state(self) -> Any:
        return _States(self._owners)

    @state.setter
    def state(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        for parameter, state in states.items():
            self._owners[parameter].state[parameter] = state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The closure is the main optimizer's. The other steps by the gradient that it has now."""
        aux_gradients = {p: p.grad for p in _parameters_of(self.aux)}
        loss = self.main.step() if closure is None else self.main.step(closure)

        for parameter, gradient in aux_gradients.items():
            if gradient is not None:
                parameter.grad = gradient
        self.aux.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.main.zero_grad(set_to_none)
        self.aux.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"main": self.main.state_dict(), "aux": self.aux.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.main.load_state_dict(state_dict["main"])
        self.aux.load_state_dict(state_dict["aux"])


def _parameters_of(optimizer: Any) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def inherit_contract(outer: Any, inner: Any) -> None:
    """The loop must see an inner optimizer's need of a closure, and its train() and eval()."""
    for name in ("needs_closure", "train", "eval"):
        if hasattr(inner, name) and not hasattr(outer, name):
            setattr(outer, name, getattr(inner, name))
