"""Rounds a factor for the forward pass."""

import torch
from torch import Tensor

INT8_MAX = 127
# e4m3 is the 8-bit float with four bits of exponent and three of mantissa.
E4M3_MAX = 448
E4M3_MIN_EXPONENT = -6
E4M3_MANTISSA_BITS = 3


def straight_through(factor: Tensor, kind: str, dead_zone: float) -> Tensor:
    """The rounded values, with the gradient of the identity."""
    if kind == "none":
        return factor
    values = factor.detach()
    # The second term is zero, and carries the gradient.
    return quantize(values, kind, dead_zone) + (factor - values)


def quantize(values: Tensor, kind: str, dead_zone: float) -> Tensor:
    """Round a matrix to "ternary", "int8" or "e4m3". The result keeps the matrix's dtype."""
    if kind == "ternary":
        return _ternary(values, dead_zone)
    if kind == "int8":
        return _int8(values)
    return _e4m3(values)


def _ternary(values: Tensor, dead_zone: float) -> Tensor:
    """Each entry becomes zero, or plus or minus the matrix's mean magnitude."""
    magnitudes = values.abs()
    mean = magnitudes.mean()
    return torch.where(magnitudes < dead_zone * mean, 0, values.sign() * mean)


def _int8(values: Tensor) -> Tensor:
    scale = _row_scales(values, INT8_MAX)
    return (values / scale).round() * scale


def _e4m3(values: Tensor) -> Tensor:
    """Rounds by arithmetic and not by a cast, since MPS has no float8."""
    scale = _row_scales(values, E4M3_MAX)
    scaled = values / scale
    magnitudes = scaled.abs().clamp_(min=2.0**E4M3_MIN_EXPONENT)
    exponent = magnitudes.log2_().floor_()
    spacing = exponent.sub_(E4M3_MANTISSA_BITS).exp2_()
    return (scaled / spacing).round() * spacing * scale


def _row_scales(values: Tensor, largest_code: int) -> Tensor:
    """The divisors, [rows, 1], that take each row's largest magnitude to `largest_code`."""
    largest = values.abs().amax(1, keepdim=True)
    return torch.where(largest > 0, largest / largest_code, 1)
