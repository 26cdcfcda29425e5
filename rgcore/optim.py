"""Optimizers as update rules over groups of parameters. Part of the plugin API.

Any `torch.optim.Optimizer` works in rg too. This one lets each group have its own rule, and does
not spend a second importing the compiler.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

State = dict[str, Any]
# (parameters that have gradients, their states, learning rate, weight decay); updates in place.
Rule = Callable[[list[Tensor], list[State], float, float], None]


def groups(
    name: str,
    parameters: Iterable[Tensor],
    rule: Rule,
    *,
    lr: float,
    min_lr: float = 0.0,
    weight_decay: float = 0.0,
) -> list[dict[str, Any]]:
    """Parameter groups under one rule and schedule. Only the matrices among them decay."""
    parameters = list(parameters)
    shared = {"name": name, "rule": rule, "lr": lr, "min_lr": min_lr}
    matrices, vectors = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim < 2]
    return [
        shared | {"params": members, "weight_decay": decay}
        for members, decay in ((matrices, weight_decay), (vectors, 0.0))
        if members
    ]


class RuleOptimizer:
    def __init__(self, param_groups: Sequence[dict[str, Any]]) -> None:
        self.param_groups = list(param_groups)
        self.state: dict[Tensor, State] = defaultdict(dict)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if active := [p for p in group["params"] if p.grad is not None]:
                states = [self.state[p] for p in active]
                group["rule"](active, states, group["lr"], group["weight_decay"])

    def state_dict(self) -> dict[str, Any]:
        return {"state": [dict(self.state[p]) for p in self._parameters()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for p, saved in zip(self._parameters(), state_dict["state"], strict=True):
            self.state[p] = {
                key: value.to(p.device, copy=True) if isinstance(value, Tensor) else value
                for key, value in saved.items()
            }

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in parameters if p.grad is not None]


def buffers(parameters: list[Tensor], states: list[State], key: str) -> list[Tensor]:
    """Each parameter's buffer of that name, which starts as zeros."""
    for p, state in zip(parameters, states, strict=True):
        if key not in state:
            state[key] = torch.zeros_like(p)
    return [state[key] for state in states]


@attrs.frozen
class AdamWRule:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __call__(self, params: list[Tensor], states: list[State], lr: float, decay: float) -> None:
        for p, state in zip(params, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), device=p.device)
        adamw(
            params,
            gradients(params),
            buffers(params, states, "exp_avg"),
            buffers(params, states, "exp_avg_sq"),
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self.eps,
            maximize=False,
        )


@attrs.frozen
class SgdRule:
    momentum: float = 0.9
    nesterov: bool = True

    def __call__(self, params: list[Tensor], states: list[State], lr: float, decay: float) -> None:
        sgd(
            params,
            gradients(params),
            list(buffers(params, states, "momentum_buffer")) if self.momentum else [],
            # torch's foreach route adds the Nesterov term into .grad; these two do not.
            foreach=False,
            fused=params[0].is_cuda,
            weight_decay=decay,
            momentum=self.momentum,
            lr=lr,
            dampening=0.0,
            nesterov=self.nesterov and self.momentum > 0,
            maximize=False,
        )
