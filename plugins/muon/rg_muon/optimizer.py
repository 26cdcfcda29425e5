"""Muon's update rule, and the optimizer that joins it with AdamW.

Muon keeps a running mean of each matrix's gradient, brings the singular values of that momentum
near to 1, and steps along the result. Matrices of one shape are stacked, so that one batched
product serves them all.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.nn.functional import normalize

from rgcore import Model
from rgcore.kernels import core_count, cpu_has_bfloat16, map_over_cores, newton_schulz
from rgcore.optim import AdamWRule, RuleOptimizer, State, buffers, check_real, gradients, groups

from . import Muon
from .routing import route

# All three are numbers of entries.
SMALL = 2**15  # on the CPU, larger matrices gain nothing from being stacked
MAX_STACK = 2**27  # more would fill a GPU's memory, and not its cores
WORTH_A_CORE = 2**18  # with fewer in all, handing out the work costs more than it saves

CPU_HAS_BFLOAT16 = cpu_has_bfloat16()


class Member(NamedTuple):
    """One matrix, with the tensors that its update needs."""

    param: Tensor
    grad: Tensor
    momentum: Tensor


Stack = list[Member]  # all of one shape


@attrs.frozen
class MuonRule:
    """Updates one group of matrices along their orthogonalised momentum."""

    momentum: float
    nesterov: bool
    iterations: int
    coefficients: Literal["muon", "polar-express"]
    precision: torch.dtype
    unit_rows: bool  # Muon+ scales the update's columns, and then its rows, to unit length
    match_rms: float | None  # the root mean square of the update's entries, before the rate

    def __call__(self, params: list[Tensor], states: list[State], lr: float, decay: float) -> None:
        momenta = buffers(params, states, "momentum_buffer")
        members = map(Member._make, zip(params, gradients(params), momenta, strict=True))
        # The costliest go first, so that no core is left with a long one at the end.
        stacks = sorted(_stacks(members), key=_cost, reverse=True)

        if _gains_from_cores(params, stacks):
            map_over_cores(lambda stack: self._update(stack, lr, decay), stacks)
        else:
            for stack in stacks:
                self._update(stack, lr, decay)

    def _update(self, stack: Stack, lr: float, decay: float) -> None:
        """Take one step on the matrices of a stack, in place."""
        params = [member.param for member in stack]
        grads = [member.grad for member in stack]
        momenta = [member.momentum for member in stack]
        first = params[0]
        torch._foreach_lerp_(momenta, grads, 1 - self.momentum)

        dtype = product_dtype(self.precision, first.device)
        directions = self._directions(stack, dtype)
        # A convolution's kernel is flattened to [out, everything else].
        matrices = directions.flatten(2).squeeze(0)
        updates = newton_schulz(matrices, self.iterations, self.coefficients, dtype)
        if self.unit_rows:
            updates = normalize(updates.to(first.dtype), dim=-2)
            updates = normalize(updates, dim=-1)

        scale = self._scale(*updates.shape[-2:])
        torch._foreach_mul_(params, 1 - lr * decay)
        torch._foreach_add_(params, updates.reshape(-1, *first.shape).unbind(), alpha=-lr * scale)

    def update_spectral_norm(self, rows: int, columns: int) -> float:
        """About the spectral norm of an update of this shape, at a rate of 1."""
        scale = self._scale(rows, columns)
        if self.unit_rows:  # the squares of its singular values sum to the number of rows
            return scale * math.sqrt(rows / min(rows, columns))
        return scale

    def _scale(self, rows: int, columns: int) -> float:
        """The factor on an orthogonalised update of this shape."""
        if self.match_rms is None:
            return math.sqrt(max(1.0, rows / columns))
        # Entries have a mean square of 1 / columns in unit rows, and of 1 / the longer side in an
        # orthogonal matrix.
        side = columns if self.unit_rows else max(rows, columns)
        return self.match_rms * math.sqrt(side)

    def _directions(self, stack: Stack, dtype: torch.dtype) -> Tensor:
        """The momenta, or Nesterov's look-ahead from them, as [count, *shape].

        `dtype` is the type of the iteration's products.
        """
        first = stack[0].param
        # The direction is rounded to bfloat16 once: here, unless the iteration is to do so.
        stored_dtype = first.dtype if dtype == self.precision else self.precision
        directions = first.new_empty(len(stack), *first.shape, dtype=stored_dtype)
        for direction, member in zip(directions, stack, strict=True):
            if self.nesterov:
                torch.lerp(member.grad, member.momentum, self.momentum, out=direction)
            else:
                direction.copy_(member.momentum)
        return directions


def product_dtype(precision: torch.dtype, device: torch.device) -> torch.dtype:
    """The device's fastest type that has at least the digits of `precision`."""
    if precision == torch.float32:
        return precision
    if device.type != "cpu":
        return torch.float16  # as fast as bfloat16, and its three further bits allow stretches
    return torch.bfloat16 if CPU_HAS_BFLOAT16 else torch.float32


def _stacks(members: Iterable[Member]) -> list[Stack]:
    """Group the matrices by shape, into stacks of a size that suits their device."""
    by_shape = defaultdict(list)
    for member in members:
        by_shape[member.param.shape].append(member)

    stacks = []
    for shape, alike in by_shape.items():
        if alike[0].param.is_cpu and shape.numel() > SMALL:
            count = 1
        else:
            count = max(1, MAX_STACK // shape.numel())
        for start in range(0, len(alike), count):
            stacks.append(alike[start : start + count])
    return stacks


def _cost(stack: Stack) -> float:
    """A number in proportion to the multiply-adds of one iteration on the stack."""
    short, long = sorted(stack[0].param.flatten(1).shape)
    return len(stack) * short**2 * (long + short / 3)


def _gains_from_cores(params: list[Tensor], stacks: list[Stack]) -> bool:
    """Whether there is enough work to give each core stacks of its own."""
    cores = core_count()
    if not params[0].is_cpu or cores == 1 or len(stacks) < cores:
        return False
    return sum(param.numel() for param in params) >= WORTH_A_CORE


def build(config: Muon, model: Model) -> RuleOptimizer:
    """Make one optimizer with groups for Muon, Muon+ and AdamW, in that order."""
    parameters = model.parameters()
    check_real("Muon", model, parameters.values())

    routes = route(config, model)
    routed = defaultdict(list)
    for name, parameter in parameters.items():
        routed[routes[name]].append(parameter)

    param_groups = []
    for name in ("muon", "muon-plus"):
        param_groups += groups(
            name,
            routed[name],
            _muon_rule(config, is_plus=name == "muon-plus"),
            lr=config.lr,
            min_lr=config.min_lr,
            weight_decay=config.weight_decay,
        )
    param_groups += groups(
        "adamw",
        routed["adamw"],
        AdamWRule(config.aux_betas, config.aux_eps),
        lr=config.aux_lr,
        min_lr=config.aux_min_lr,
        weight_decay=config.aux_weight_decay,
    )
    return RuleOptimizer(param_groups)


def _muon_rule(config: Muon, is_plus: bool) -> MuonRule:
    """The rule of Muon or of Muon+, with its own defaults for what the spec leaves out."""
    nesterov = config.nesterov
    if nesterov is None:
        nesterov = not is_plus
    default_iterations = 8 if is_plus else 5
    return MuonRule(
        momentum=config.momentum,
        nesterov=nesterov,
        iterations=config.iterations or default_iterations,
        coefficients=config.coefficients or "muon",
        precision=getattr(torch, config.precision),
        unit_rows=is_plus,
        match_rms=config.match_rms,
    )
