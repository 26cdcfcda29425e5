"""Finds a 16-bit parameter's master: the float32 copy that its optimizer really updates.

Libraries keep it in one of three places: on the parameter, in the optimizer's state, or in the
optimizer's groups in the parameter's stead. Whatever is found here is only a candidate, until
`rounds_to` has held it against the parameter.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from rg_inspect.shards import Piece, are_spread_alike, is_dtensor, local_values, piece_of

from .optimizers import is_trained_in_16_bits, param_groups

# Other state, such as slow weights or an average, may be as near the parameter, and be no master.
_MASTER_KEYS = ("master_param", "master_weight", "master_weights", "master", "main_param")
_PROBE_ENTRIES = 512
_ENTRIES_AT_ONCE = 2**20  # bounds the memory of a comparison


def rounds_to(master: Tensor, weights: Tensor) -> bool:
    """Whether each weight is one of its master's two neighbours, as in stochastic rounding."""
    if master.shape != weights.shape:
        return False
    limits = torch.finfo(weights.dtype)
    smallest_gap = limits.eps * limits.smallest_normal

    master_parts = master.flatten().split(_ENTRIES_AT_ONCE)
    weight_parts = weights.flatten().split(_ENTRIES_AT_ONCE)
    return all(
        torch.allclose(fine, coarse.to(fine), rtol=limits.eps, atol=smallest_gap)
        for fine, coarse in zip(master_parts, weight_parts, strict=True)
    )


class Masters:
    """Looks them up anew at each read, since state appears with the first step or a checkpoint."""

    def __init__(self, parameters: Callable[[], Sequence[Tensor]]) -> None:
        self.optimizers: Sequence[Any] = ()
        self.adds_kahan_compensation = True
        self._parameters = parameters
        self._pairs: dict[int, Tensor] = {}  # masters from the groups, by their parameter's id
        self._paired_among: list[int] = []  # the tensors that there were when they were paired
        self._is_pairing_due = True

    def look_in(self, optimizers: Sequence[Any]) -> None:
        """Call it before reading a step's masters."""
        self.optimizers = optimizers
        self._is_pairing_due = True

    def kahan_error(self) -> float:
        """How many times as coarse as float32 a weight plus its Kahan compensation is; else 1."""
        error = 1.0
        for group in self._groups():
            if group.get("kahan_sum", False) not in (True, None):  # None means "in 16 bits"
                continue
            for parameter in filter(is_trained_in_16_bits, group["params"]):
                # The compensation is about a fifth of eps times the weight, and is rounded in turn.
                eps = torch.finfo(parameter.dtype).eps
                error = max(error, 0.2 * eps**2 / torch.finfo(torch.float32).eps)
        return error

    def piece(self, parameter: Tensor) -> Piece | None:
        """What this rank holds of the parameter's master."""
        fragment = getattr(parameter, "_hp_mapping", None)  # DeepSpeed's
        if fragment is not None:
            place = fragment.lp_fragment_address
            index = (slice(place.start, place.start + place.numel),)
            return Piece(fragment.hp_fragment.detach(), index, is_flat=True)

        compensation = self._kahan_compensation(parameter)
        if compensation is not None:
            return piece_of(parameter, local_values(parameter).float() + local_values(compensation))

        named = self._named_master(parameter)
        if named is not None:
            return piece_of(named)

        if self._is_pairing_due:
            self._pair()
        paired = self._pairs.get(id(parameter))
        return None if paired is None else piece_of(parameter, paired)

    def _groups(self) -> Iterator[Mapping[str, Any]]:
        for optimizer in self.optimizers:
            yield from param_groups(optimizer)

    def _kahan_compensation(self, parameter: Tensor) -> Tensor | None:
        """What rounding has lost of the weight. The two names are optimi's."""
        if not self.adds_kahan_compensation:
            return None
        for optimizer in self.optimizers:
            compensation = _state_of(optimizer, parameter).get("kahan_comp")
            is_kahan = any("kahan_sum" in group for group in param_groups(optimizer))
            if is_kahan and _is_like(compensation, parameter, parameter.dtype):
                return compensation
        return None

    def _named_master(self, parameter: Tensor) -> Tensor | None:
        candidates = [getattr(parameter, "main_param", None)]  # Megatron's
        for optimizer in self.optimizers:
            state = _state_of(optimizer, parameter)
            candidates += [state.get(key) for key in _MASTER_KEYS]

        for candidate in candidates:
            if _is_like(candidate, parameter, torch.float32):
                return candidate
        return None

    def _pair(self) -> None:
        """Pair parameters with the float32 tensors in the optimizer's groups, by their values.

        A pair counts only if neither of the two has another match. It lasts while the tensors do.
        """
        self._is_pairing_due = False
        parameters = self._parameters()
        copies = self._float32_tensors_other_than(parameters)

        among = [id(parameter) for parameter in parameters]
        among += [local_values(copy).data_ptr() for copy in copies]
        if among != self._paired_among:
            self._pairs = {}
            self._paired_among = among
        if not copies:
            return

        matches = self._matches(
            [each for each in parameters if is_trained_in_16_bits(each)], copies
        )
        parameter_counts = Counter(id(parameter) for parameter, _ in matches)
        master_counts = Counter(id(master) for _, master in matches)
        for parameter, master in matches:
            if parameter_counts[id(parameter)] == 1 and master_counts[id(master)] == 1:
                self._pairs[id(parameter)] = local_values(master)

    def _float32_tensors_other_than(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        seen = {id(parameter) for parameter in parameters}
        found = []
        for group in self._groups():
            for tensor in group["params"]:
                is_float32 = isinstance(tensor, Tensor) and tensor.dtype == torch.float32
                if is_float32 and id(tensor) not in seen:
                    seen.add(id(tensor))
                    found.append(tensor)
        return found

    def _matches(
        self, trained: Sequence[Tensor], copies: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each unpaired matrix with each free candidate whose probe rounds to its own."""
        unpaired = [each for each in trained if each.ndim > 1 and id(each) not in self._pairs]
        if not unpaired:
            return []
        probes = [_probe(parameter) for parameter in unpaired]
        smallest = min(parameter.numel() for parameter in unpaired)
        taken = {master.data_ptr() for master in self._pairs.values()}

        candidates = []
        for copy in copies:
            if copy.numel() >= smallest:
                candidates += [copy, *_parts_of_flat(copy, trained)]

        matches = []
        for candidate in candidates:
            if candidate.ndim <= 1 or local_values(candidate).data_ptr() in taken:
                continue
            fine = _probe(candidate)
            for parameter, coarse in zip(unpaired, probes, strict=True):
                if _is_like(candidate, parameter, torch.float32) and rounds_to(fine, coarse):
                    matches.append((parameter, candidate))
        return matches


def _state_of(optimizer: Any, parameter: Tensor) -> Mapping[str, Any]:
    states = getattr(optimizer, "state", None)
    state = states.get(parameter) if isinstance(states, Mapping) else None
    return state if isinstance(state, Mapping) else {}


def _is_like(tensor: Any, parameter: Tensor, dtype: torch.dtype) -> TypeGuard[Tensor]:
    """Whether it is a tensor of that type, with the parameter's shape and sharding."""
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        return False
    return tensor.shape == parameter.shape and are_spread_alike(tensor, parameter)


def _probe(tensor: Tensor) -> Tensor:
    """A few entries from all over the tensor."""
    flat = local_values(tensor).flatten()
    stride = (len(flat) // _PROBE_ENTRIES) | 1  # odd, so that it does not stay in one column
    return flat[::stride].cpu()


def _parts_of_flat(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The tensor's parts, if it is some of the parameters end to end, in their order."""
    if flat.ndim != 1 or is_dtensor(flat):
        return []
    parts = []
    rest = flat.detach()
    for parameter in parameters:
        if parameter.numel() > len(rest) or is_dtensor(parameter):
            continue
        part = rest[: parameter.numel()].view(parameter.shape)
        if rounds_to(_probe(part), _probe(parameter)):
            parts.append(part)
            rest = rest[parameter.numel() :]
    return parts if len(rest) == 0 else []
