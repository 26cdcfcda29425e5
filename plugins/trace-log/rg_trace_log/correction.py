"""T, its gradient G, and the multiple of G that is taken from an update.

Scale the eigenvalues of W W^T to mean 1. T is the mean log of the top m, and with W = U S V^T,
G = (2/m) U_m S_m^-1 V_m^T - 2W / ||W||^2. Since S_m^-1 V_m^T = S_m^-2 U_m^T W, the eigenvectors of
W W^T on its shorter side are enough, and they cost a fraction of an SVD.
"""

import math

import attrs
import torch
from torch import Tensor

from rgcore.kernels import gram, times_transpose

from . import TraceLog

# The least share of the top eigenvalue at which each precision still resolves the m-th.
FLOORS = {torch.float32: 1e-3, torch.float64: 1e-12}


@attrs.frozen
class Correction:
    """What is to be taken from one update, and the figures behind it."""

    removed: Tensor
    trace_log: float  # T before the step
    drift: float  # what the update would add to T, to first order
    corrected_drift: float
    size: float  # as a share of the update's norm
    is_capped: bool


def trace_log(weight: Tensor, modes: int) -> tuple[float, Tensor] | None:
    """T and G of a matrix, or None if its rank is below `modes`."""
    is_tall = weight.shape[0] > weight.shape[1]
    norm = float(torch.linalg.vector_norm(weight, dtype=torch.float64))
    if not 0 < norm < math.inf:
        return None
    for dtype, floor in FLOORS.items():
        if weight.dtype.itemsize > dtype.itemsize:
            continue
        unit = (weight.T if is_tall else weight).to(dtype) / norm
        values, vectors = torch.linalg.eigh(gram(unit))  # ascending, and they sum to 1
        top, basis = values[-modes:], vectors[:, -modes:]
        if top[0] > floor * top[-1]:
            projected = times_transpose(unit.T, basis.T)  # V_m S_m: [columns, modes]
            gradient = times_transpose(basis / (modes * top), projected).sub_(unit).mul_(2 / norm)
            value = float((top.double() * len(unit)).log().mean())
            return value, gradient.T if is_tall else gradient
    return None


def correction(weight: Tensor, update: Tensor, modes: int, config: TraceLog) -> Correction | None:
    """For the matrix before the step. None if its rank is below `modes`."""
    if (found := trace_log(weight, modes)) is None:
        return None
    value, gradient = found
    g, d = gradient.double().flatten(), update.double().flatten()  # whose squares cannot overflow
    drift, gradient_square, update_square = torch.stack([g @ d, g @ g, d @ d]).tolist()
    unwanted = {
        "tangent": drift,
        "one-sided": min(drift, 0.0),
        "tracking": drift + config.gain * value,
    }[config.mode]
    if gradient_square == 0 or update_square == 0:
        return Correction(torch.zeros_like(update), value, drift, drift, 0.0, is_capped=False)
    size = abs(unwanted) / math.sqrt(gradient_square * update_square)
    if is_capped := size > config.cap:
        unwanted, size = unwanted * config.cap / size, config.cap
    removed = (g * (unwanted / gradient_square)).to(update.dtype).view(update.shape)
    return Correction(removed, value, drift, drift - unwanted, size, is_capped)
