"""Finds a 16-bit parameter's master: the float32 copy that its optimizer really updates.

Whatever is found here is only a candidate, until `rounds_to` has held it against the parameter.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rg_inspect.shards import Piece, are_spread_alike, is_dtensor, local_values, piece_of
from rgcore.base.errors import InputError

# Other state, such as slow weights or an average, may be as near the parameter, and be no master.
_MASTER_KEYS = ("master_param", "master_weight", "master_weights", "master", "main_param")
_INNER = ("optimizer", "_optimizer", "optim", "base_optimizer", "optimizers", "chained_optimizers")
_GROUPS = ("param_groups", "param_groups_master")  # the second is apex's
_PROBE_ENTRIES = 512
_PART_ENTRIES = 2**20


def may_have_master(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16)


def rounds_to(master: Tensor, weights: Tensor) -> bool:
    """To the nearest number, or to its other neighbour, as stochastic rounding may."""
    if master.shape != weights.shape:
        return False
    limits = torch.finfo(weights.dtype)
    parts = (x.flatten().split(_PART_ENTRIES) for x in (master, weights))
    return all(
        torch.allclose(fine, coarse.to(fine), limits.eps, limits.eps * limits.smallest_normal)
        for fine, coarse in zip(*parts, strict=True)
    )


class Masters:
    """Looks them up anew at each read, since state appears with the first step or a checkpoint."""

    def __init__(self, optimizer: Any, parameters: Callable[[], Sequence[Tensor]]) -> None:
        self.optimizers = list(_nested(optimizer, set()))  # with those inside wrappers
        self._parameters = parameters
        self._pairs: dict[int, Tensor] = {}  # by the parameter's id
        self._paired_among: list[int] = []
        self._is_pairing_due = True

    def refresh(self) -> None:
        """Call it before reading a step's masters."""
        self._is_pairing_due = True

    def kahan_error(self) -> float:
        """How many times as coarse as float32 a weight plus its Kahan compensation is; else 1."""
        epsilons = [
            torch.finfo(parameter.dtype).eps
            for optimizer in self.optimizers
            for group in _groups(optimizer)
            if group.get("kahan_sum", False) in (True, None)
            for parameter in group["params"]
            if may_have_master(parameter)
        ]
        # The compensation is about a fifth of eps times the weight, and is rounded in its turn.
        return max([1.0, *(0.2 * eps**2 / torch.finfo(torch.float32).eps for eps in epsilons)])

    def piece(self, parameter: Tensor) -> Piece | None:
        """What this rank holds of the parameter's master."""
        if (fragment := getattr(parameter, "_hp_mapping", None)) is not None:  # DeepSpeed's
            place = fragment.lp_fragment_address
            index = (slice(place.start, place.start + place.numel),)
            return Piece(fragment.hp_fragment.detach(), index, is_flat=True)
        named = [getattr(parameter, "main_param", None)]  # Megatron's
        for optimizer in self.optimizers:
            states = getattr(optimizer, "state", None)
            state = states.get(parameter) if isinstance(states, Mapping) else None
            if not isinstance(state, Mapping):
                continue
            named += [state.get(key) for key in _MASTER_KEYS]
            # These two names are optimi's, whose compensation is still to be added to the weight.
            is_kahan = any("kahan_sum" in group for group in _groups(optimizer))
            if is_kahan and _is_like(lost := state.get("kahan_comp"), parameter, parameter.dtype):
                return piece_of(parameter, local_values(parameter).float() + local_values(lost))
        for master in named:
            if _is_like(master, parameter, torch.float32):
                return piece_of(master)
        if self._is_pairing_due:
            self._pair()
        values = self._pairs.get(id(parameter))
        return None if values is None else piece_of(parameter, values)

    def _pair(self) -> None:
        """Of parameters with the optimizer's own float32 tensors, by their values.

        A pair counts only if neither of the two has another match.
        """
        self._is_pairing_due, parameters = False, self._parameters()
        own = {id(parameter) for parameter in parameters}
        copies = {
            id(tensor): tensor
            for optimizer in self.optimizers
            for group in _groups(optimizer)
            for tensor in group["params"]
            if isinstance(tensor, Tensor) and tensor.dtype == torch.float32
            if id(tensor) not in own
        }
        among = [*own, *(local_values(tensor).data_ptr() for tensor in copies.values())]
        if among != self._paired_among:
            self._pairs, self._paired_among = {}, among
        trained = [x for x in parameters if may_have_master(x) and copies]
        unpaired = [(x, _probe(x)) for x in trained if x.ndim > 1 and id(x) not in self._pairs]
        taken = {values.data_ptr() for values in self._pairs.values()}
        matches, least = [], min((x.numel() for x, _ in unpaired), default=math.inf)
        for copy in (copy for copy in copies.values() if copy.numel() >= least):
            for candidate in (copy, *_parts_of_flat(copy, trained)):
                if candidate.ndim > 1 and local_values(candidate).data_ptr() not in taken:
                    probe = _probe(candidate)
                    matches += [
                        (id(parameter), candidate)
                        for parameter, coarse in unpaired
                        if _is_like(candidate, parameter, torch.float32)
                        if rounds_to(probe, coarse)
                    ]
        counts = Counter(each for key, master in matches for each in (key, id(master)))
        for key, master in matches:
            if counts[key] == counts[id(master)] == 1:
                self._pairs[key] = local_values(master)


def _nested(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    """It, and the optimizers that it wraps."""
    if isinstance(optimizer, list | tuple):
        for member in optimizer:
            yield from _nested(member, seen)
    elif callable(getattr(optimizer, "step", None)) and not isinstance(optimizer, type):
        if id(optimizer) not in seen:
            seen.add(id(optimizer))
            yield optimizer
            yield from _nested([vars(optimizer).get(name) for name in _INNER], seen)
    elif not seen:
        raise InputError(
            f"optimizer must be an optimizer or a list of them, not a {type(optimizer).__name__}."
        )


def _groups(optimizer: Any) -> list[Mapping[str, Any]]:
    return [group for name in _GROUPS for group in getattr(optimizer, name, None) or ()]


def _is_like(tensor: Any, parameter: Tensor, dtype: torch.dtype) -> bool:
    is_same_kind = isinstance(tensor, Tensor) and tensor.dtype == dtype
    return is_same_kind and tensor.shape == parameter.shape and are_spread_alike(tensor, parameter)


def _probe(tensor: Tensor) -> Tensor:
    """A few entries from all over it."""
    flat = local_values(tensor).flatten()
    return flat[:: len(flat) // _PROBE_ENTRIES | 1].cpu()


def _parts_of_flat(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Its parts, if it is some of the parameters end to end, in their order."""
    if flat.ndim != 1 or is_dtensor(flat):
        return []
    parts, rest = [], flat.detach()
    for parameter in parameters:
        if parameter.numel() <= len(rest) and not is_dtensor(parameter):
            part = rest[: parameter.numel()].view(parameter.shape)
            if rounds_to(_probe(part), _probe(parameter)):
                parts.append(part)
                rest = rest[parameter.numel() :]
    return parts if len(rest) == 0 else []
