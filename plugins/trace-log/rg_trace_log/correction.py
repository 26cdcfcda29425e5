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
    norm = float(torch.linalg.vector_norm(weight, dtype=torch.float64))
    if not 0 < norm < math.inf:
        return None
    is_tall = weight.shape[0] > weight.shape[1]
    wide = weight.T if is_tall else weight

    # float32 is tried first, since it is faster.
    for dtype, floor in FLOORS.items():
        if weight.dtype.itemsize > dtype.itemsize:
            continue
        unit = wide.to(dtype) / norm
        eigenvalues, eigenvectors = torch.linalg.eigh(gram(unit))  # ascending, and they sum to 1
        top = eigenvalues[-modes:]
        basis = eigenvectors[:, -modes:]  # U_m: [rows, modes]
        if top[0] > floor * top[-1]:
            value = float((top.double() * len(unit)).log().mean())
            projected = times_transpose(unit.T, basis.T)  # V_m S_m: [columns, modes]
            gradient = times_transpose(basis / (modes * top), projected)
            gradient.sub_(unit).mul_(2 / norm)
            return value, gradient.T if is_tall else gradient
    return None


def correction(weight: Tensor, update: Tensor, modes: int, config: TraceLog) -> Correction | None:
    """The correction of an update, or None if the matrix's rank is below `modes`.

    `weight` is the matrix before the step.
    """
    found = trace_log(weight, modes)
    if found is None:
        return None
    value, gradient = found

    # In float64 the squares cannot overflow. Stacked, the products leave the device together.
    g = gradient.double().flatten()
    d = update.double().flatten()
    drift, gradient_square, update_square = torch.stack([g @ d, g @ g, d @ d]).tolist()
    if gradient_square == 0 or update_square == 0:
        return Correction(torch.zeros_like(update), value, drift, drift, 0.0, is_capped=False)

    unwanted = _unwanted_drift(config, value, drift)
    size = abs(unwanted) / math.sqrt(gradient_square * update_square)
    is_capped = size > config.cap
    if is_capped:
        unwanted = unwanted * config.cap / size
        size = config.cap

    removed = g * (unwanted / gradient_square)
    return Correction(
        removed=removed.to(update.dtype).view(update.shape),
        trace_log=value,
        drift=drift,
        corrected_drift=drift - unwanted,
        size=size,
        is_capped=is_capped,
    )


def _unwanted_drift(config: TraceLog, value: float, drift: float) -> float:
    """How much of the update's change of T the mode removes. `value` is T."""
    if config.mode == "tangent":
        return drift
    if config.mode == "one-sided":
        return min(drift, 0.0)
    return drift + config.gain * value
