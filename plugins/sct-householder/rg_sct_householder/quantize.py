"""Rounding of a factor for the forward pass."""

import torch
from torch import Tensor

E4M3_MAX, E4M3_MIN_EXPONENT, E4M3_MANTISSA_BITS = 448, -6, 3
INT8_MAX = 127


def straight_through(factor: Tensor, kind: str, dead_zone: float) -> Tensor:
    """The rounded values, with the gradient of the identity."""
    if kind == "none":
        return factor
    values = factor.detach()
    return quantize(values, kind, dead_zone) + (factor - values)


def quantize(values: Tensor, kind: str, dead_zone: float) -> Tensor:
    sizes = values.abs()
    if kind == "ternary":
        mean = sizes.mean()
        return torch.where(sizes < dead_zone * mean, 0, values.sign() * mean)
    largest = sizes.amax(1, keepdim=True)
    scale = torch.where(largest > 0, largest / (INT8_MAX if kind == "int8" else E4M3_MAX), 1)
    scaled = values / scale
    if kind == "int8":
        return scaled.round() * scale
    # By arithmetic, since MPS has no float8.
    exponent = scaled.abs().clamp_(min=2.0**E4M3_MIN_EXPONENT).log2_().floor_()
    spacing = exponent.sub_(E4M3_MANTISSA_BITS).exp2_()
    return (scaled / spacing).round() * spacing * scale
