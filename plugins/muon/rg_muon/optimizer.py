"""The update rule, and which parameters get it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import attrs
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rgcore import InputError, Model, select
from rgcore.kernels import core_count, map_over_cores
from rgcore.optim import AdamWRule, RuleOptimizer, State, buffers, check_real, gradients, groups

from . import Muon
from .orthogonalize import Quintic, orthogonalize, product_dtype, quintics

SMALL = 2**15  # entries; on the CPU, larger matrices gain nothing from being stacked
MAX_STACK = 2**27  # entries; more would fill a GPU's memory, and not its cores
WORTH_A_CORE = 2**18  # entries in all
Stack = list[tuple[Tensor, Tensor, Tensor]]  # parameters of one shape, with gradient and momentum


def _stacks(members: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Iterator[Stack]:
    alike = defaultdict(list)
    for member in members:
        alike[member[0].shape].append(member)
    for shape, same in alike.items():
        alone = same[0][0].is_cpu and shape.numel() > SMALL
        count = 1 if alone else max(1, MAX_STACK // shape.numel())
        yield from (same[at : at + count] for at in range(0, len(same), count))


def _cost(stack: Stack) -> float:
    """In proportion to an iteration's multiply-adds."""
    short, long = sorted(stack[0][0].flatten(1).shape)
    return len(stack) * short**2 * (long + short / 3)


@attrs.frozen
class MuonRule:
    """Momentum, orthogonalised, for one group of matrices."""

    momentum: float
    nesterov: bool
    steps: tuple[Quintic, ...]
    precision: torch.dtype
    unit_rows: bool

    def __call__(self, params: list[Tensor], states: list[State], lr: float, decay: float) -> None:
        momenta = buffers(params, states, "momentum_buffer")
        members = zip(params, gradients(params), momenta, strict=True)
        work = sorted(_stacks(members), key=_cost, reverse=True)
        plenty = len(work) >= core_count() > 1
        if params[0].is_cpu and plenty and sum(p.numel() for p in params) >= WORTH_A_CORE:
            map_over_cores(lambda stack: self._update(stack, lr, decay), work)
        else:
            for stack in work:
                self._update(stack, lr, decay)

    def _update(self, stack: Stack, lr: float, decay: float) -> None:
        params, grads, momenta = map(list, zip(*stack, strict=True))
        torch._foreach_lerp_(momenta, grads, 1 - self.momentum)
        dtype = product_dtype(self.precision, params[0].device)
        # The direction is rounded to bfloat16 once: here, unless the iteration is to do that.
        stored = params[0].dtype if dtype == self.precision else self.precision
        directions = params[0].new_empty(len(params), *params[0].shape, dtype=stored)
        for direction, grad, momentum in zip(directions, grads, momenta, strict=True):
            if self.nesterov:
                torch.lerp(grad, momentum, self.momentum, out=direction)
            else:
                direction.copy_(momentum)
        # Kernels are flattened to [out, everything else].
        x = orthogonalize(directions.flatten(2).squeeze(0), self.steps, dtype)
        if self.unit_rows:
            x = normalize(normalize(x.to(params[0].dtype), dim=-2), dim=-1)
        scale = math.sqrt(max(1.0, x.shape[-2] / x.shape[-1]))
        torch._foreach_mul_(params, 1 - lr * decay)
        torch._foreach_add_(params, x.reshape(-1, *params[0].shape).unbind(), alpha=-lr * scale)


def build(config: Muon, model: Model) -> RuleOptimizer:
    parameters = model.parameters()
    check_real("Muon", model, parameters.values())
    routes = route(config, model)

    def sent_to(rule: str) -> list[Tensor]:
        return [parameters[name] for name in parameters if routes[name] == rule]

    chosen = []
    for name, plus in (("muon", False), ("muon-plus", True)):
        rule = MuonRule(
            config.momentum,
            not plus if config.nesterov is None else config.nesterov,
            quintics(config.coefficients or "muon", config.iterations or (8 if plus else 5)),
            getattr(torch, config.precision),
            unit_rows=plus,
        )
        rates = {"lr": config.lr, "min_lr": config.min_lr, "weight_decay": config.weight_decay}
        chosen += groups(name, sent_to(name), rule, **rates)
    chosen += groups(
        "adamw",
        sent_to("adamw"),
        AdamWRule(config.aux_betas, config.aux_eps),
        lr=config.aux_lr,
        min_lr=config.aux_min_lr,
        weight_decay=config.aux_weight_decay,
    )
    return RuleOptimizer(chosen)


def route(config: Muon, model: Model) -> dict[str, str]:
    """The rule of each trainable parameter."""
    parameters, routes = model.parameters(), dict[str, str]()
    for rule in ("muon", "muon-plus", "adamw"):
        key = f"to_{rule.replace('-', '_')}"
        for name in select(parameters, getattr(config, key), f"optimizer.{key}"):
            if name in routes:
                raise InputError(f"optimizer: {name} is sent to both {routes[name]} and {rule}.")
            if rule != "adamw" and parameters[name].ndim < 2:
                raise InputError(f"optimizer.{key} matches {name}, which is not a matrix.")
            routes[name] = rule
    for name in parameters:
        role = model.owner(name).role if model.role(name) == "factor" else model.role(name)
        routes.setdefault(name, config.default_rule if role == "hidden" else "adamw")
    return routes
