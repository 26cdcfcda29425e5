"""Optimizers as update rules over groups of parameters. Part of the plugin API.

Any `torch.optim.Optimizer` works in rg. `RuleOptimizer` is one whose groups each have a rule.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import attrs
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from .base.errors import InputError
from .contracts.training import Model

State = dict[str, Any]  # one parameter's buffers
# (parameters that have gradients, their states, learning rate, weight decay); updates in place.
Rule = Callable[[list[Tensor], list[State], float, float], None]

# Without torch's wrappers, which only shield these from torch.compile, and import it to do so.
# That import is 15% of a short run.
_add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)
_state_dict = inspect.unwrap(torch.optim.Optimizer.state_dict)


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
    matrices = [p for p in parameters if p.ndim > 1]
    vectors = [p for p in parameters if p.ndim < 2]

    param_groups = []
    if matrices:
        param_groups.append(shared | {"params": matrices, "weight_decay": weight_decay})
    if vectors:
        param_groups.append(shared | {"params": vectors, "weight_decay": 0.0})
    return param_groups


class RuleOptimizer(torch.optim.Optimizer):
    """Applies each group's `rule`, with its `lr` and `weight_decay`.

    A group that is added later takes, unless it has its own, what the first groups have in common.
    """

    def __init__(self, param_groups: Sequence[dict[str, Any]]) -> None:
        param_groups = list(param_groups)
        defaults = {"weight_decay": 0.0}
        for key in ("rule", "lr", "min_lr", "weight_decay"):
            values = [group.get(key) for group in param_groups]
            is_shared = bool(values) and values.count(values[0]) == len(values)
            if is_shared and values[0] is not None:
                defaults[key] = values[0]
        super().__init__(param_groups, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. The group needs a "rule" and an "lr", unless the others share theirs."""
        for key in ("rule", "lr"):
            if key not in param_group and key not in self.defaults:
                raise ValueError(f'The group needs a "{key}", since the others do not share one.')
        _add_param_group(self, param_group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """One update of each parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                active = [p for p in group["params"] if p.grad is not None]
                if active:
                    states = [self.state[p] for p in active]
                    group["rule"](active, states, group["lr"], group["weight_decay"])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Without the rules, which are code: it loads with `weights_only`."""
        state_dict = _state_dict(self)
        for group in state_dict["param_groups"]:
            group.pop("rule", None)
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps the rules, and the dtype of each buffer."""
        if isinstance(state_dict["state"], list):  # rg 0.2.0 saved a state for each parameter
            state_dict = self.state_dict() | {"state": dict(enumerate(state_dict["state"]))}
        rules = [group["rule"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, rule in zip(self.param_groups, rules, strict=True):
            group["rule"] = rule
        self._restore_uncast(state_dict)

    def _restore_uncast(self, state_dict: dict[str, Any]) -> None:
        """torch casts all state to its parameter's dtype, which would spoil a count or a mask."""
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved_group["params"], strict=True):
                self._restore_buffers(parameter, state_dict["state"].get(index, {}))

    def _restore_buffers(self, parameter: Tensor, saved: State) -> None:
        for key, value in saved.items():
            if not isinstance(value, Tensor):
                self.state[parameter][key] = value
            elif value.dtype != parameter.dtype or key == "step":  # which torch leaves on the CPU
                self.state[parameter][key] = value.to(parameter.device, copy=True)


def check_real(rule: str, model: Model, parameters: Iterable[Tensor]) -> None:
    """For a rule that is written for real numbers: refuses a complex parameter, by its name."""
    complex_ids = {id(parameter) for parameter in parameters if parameter.is_complex()}
    for name, parameter in model.parameters().items():
        if id(parameter) in complex_ids:
            raise InputError(
                f"optimizer: {name} is complex, and rg's {rule} updates only real numbers. "
                'Use "torch.optim.AdamW" or "sgd", which take complex ones.'
            )


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients of those parameters that have one."""
    return [p.grad for p in parameters if p.grad is not None]


def buffers(parameters: list[Tensor], states: list[State], key: str) -> list[Tensor]:
    """Each parameter's buffer of that name, which starts as zeros."""
    for p, state in zip(parameters, states, strict=True):
        if key not in state:
            state[key] = torch.zeros_like(p)
    return [state[key] for state in states]


@attrs.frozen
class AdamWRule:
    """Adam with decoupled weight decay."""

    betas: tuple[float, float] = (0.9, 0.999)  # the decay of the two moments
    eps: float = 1e-8  # added to the denominator

    def __call__(self, params: list[Tensor], states: list[State], lr: float, decay: float) -> None:
        """Update the parameters in place, as a `Rule` does."""
        for p, state in zip(params, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), device=p.device)
        adamw(
            params,
            gradients(params),
            buffers(params, states, "exp_avg"),
            buffers(params, states, "exp_avg_sq"),
            [],  # the maxima that only AMSGrad keeps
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
    """SGD with momentum. Weight decay is added to the gradient."""

    momentum: float = 0.9  # 0 turns it off
    nesterov: bool = True  # whether it looks ahead along the momentum

    def __call__(self, params: list[Tensor], states: list[State], lr: float, decay: float) -> None:
        """Update the parameters in place, as a `Rule` does."""
        momenta: list[Tensor | None] = []
        if self.momentum:
            momenta.extend(buffers(params, states, "momentum_buffer"))
        sgd(
            params,
            gradients(params),
            momenta,
            # torch's foreach route adds the Nesterov term into .grad; these two do not.
            foreach=False,
            fused=params[0].is_cuda and not any(p.is_complex() for p in params),
            weight_decay=decay,
            momentum=self.momentum,
            lr=lr,
            dampening=0.0,
            nesterov=self.nesterov and self.momentum > 0,
            maximize=False,
        )
