"""What the suites share."""

from typing import Any

import torch
from torch import Tensor


class ContractError(AssertionError):
    """A component has broken a rule of its kind."""


def expect(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ContractError(otherwise)


def gaussian(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same_bits(a: Any, b: Any) -> bool:
    """Of tensors, or of lists and dicts of them."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and same_bits(list(a.values()), [b[key] for key in a])
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_bits, a, b))
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(x.detach().cpu().flatten().contiguous().view(torch.uint8) for x in (a, b)))
