"""How much heavier a matrix's tail is than its null's, measured so that its shape plays no part.

Alpha and Hill's exponent depend on the ratio of a matrix's sides: on pure noise, alpha goes from 4
to 18. So this measure reads square *windows*, which are random choices of rows and columns, all of
one size. A window's *spread* is the mean of ln(v / u) over the top quarter of its eigenvalues v,
where u is the level at which that quarter begins. This is the mean in Hill's exponent. The window's
null is the same window with random signs. The tail excess is the geometric mean of the ratio of the
two spreads, less 1, so noise has 0 whatever its shape and the scales of its rows and columns.

No decomposition of the whole matrix is needed, and the cost does not grow with its size.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .matrices import seeded_rng

WINDOW_SIDES = (128, 64, 32, 16)  # a matrix gets the largest that fits into it
MIN_WINDOWS = 8
MAX_WINDOWS = 32
ENTRIES_PER_WINDOW = 2**17  # so that the windows cost little beside the matrix's own spectrum
MIN_USABLE_WINDOWS = 4
FLOAT32_FLOOR = 1e-5  # as a share of the largest eigenvalue; smaller ones are mostly rounding


class TailExcess(NamedTuple):
    """The measure, with its 95% interval. Only measures of one `window` can be compared."""

    value: float
    low: float
    high: float
    window: int  # the side of the windows

    def columns(self) -> dict[str, float]:
        """As fits.csv names them."""
        return {
            "tail_excess": self.value,
            "tail_excess_low": self.low,
            "tail_excess_high": self.high,
            "tail_window": self.window,
        }


def tail_excess(weights: Tensor, seed: int = 0, name: str = "") -> TailExcess | None:
    """Of a 2-D tensor of any floating type, on any device, in either orientation.

    The seed and the matrix's name choose the windows, so a matrix keeps them from step to step.
    A matrix has no tail excess if it is not finite, if a side is under 16, or if its rank is too
    low to fill the top quarter of a window.
    """
    if weights.shape[0] > weights.shape[1]:
        weights = weights.T
    side = next((side for side in WINDOW_SIDES if side <= len(weights)), None)
    if side is None:
        return None

    rng = seeded_rng(seed, name, "tail-excess")
    windows = _windows(weights, side, rng)
    if not windows.sum().isfinite():
        return None
    bits = np.unpackbits(rng.integers(256, size=windows.numel() // 8, dtype=np.uint8))
    signs = torch.from_numpy(bits).view(windows.shape).float().mul_(2).sub_(1)
    real = _log_spreads(windows)
    null = _log_spreads(signs.mul_(windows))

    usable = np.isfinite(real) & np.isfinite(null)
    if usable.sum() < max(MIN_USABLE_WINDOWS, len(windows) / 2):
        return None
    differences = real[usable] - null[usable]
    centre = float(differences.mean())
    margin = _margin(differences, null[usable], overlap=side**2 / weights.numel())
    low = math.expm1(centre - margin)
    high = math.expm1(centre + margin)
    return TailExcess(math.expm1(centre), low, high, side)


def _windows(weights: Tensor, side: int, rng: np.random.Generator) -> Tensor:
    """[count, side, side], in float32 on the CPU, each scaled so that its largest entry is 1."""
    count = min(max(weights.numel() // ENTRIES_PER_WINDOW, MIN_WINDOWS), MAX_WINDOWS)
    rows = _choices(weights.shape[0], side, count, rng).to(weights.device)
    columns = _choices(weights.shape[1], side, count, rng).to(weights.device)
    # A GPU's eigensolver is slower than the CPU's for matrices this small.
    windows = weights.detach()[rows[:, :, None], columns[:, None, :]].cpu()
    if windows.dtype != torch.float64:
        windows = windows.float()
    largest = windows.abs().amax((1, 2), keepdim=True)
    return (windows / largest.where(largest != 0, 1)).float()


def _choices(length: int, side: int, count: int, rng: np.random.Generator) -> Tensor:
    """[count, side]: indices below `length`, sorted so that they are read in memory's order."""
    choices = [rng.choice(length, side, replace=False) for _ in range(count)]
    return torch.from_numpy(np.sort(choices, axis=1))


def _log_spreads(windows: Tensor) -> np.ndarray:
    """The log of each window's spread. It is NaN where rounding would decide the spread."""
    with torch.autocast("cpu", enabled=False):
        eigenvalues = torch.linalg.eigvalsh(windows @ windows.mT).double().numpy()  # ascending
    side = eigenvalues.shape[1]
    first = side - side // 4  # of the top quarter

    # One eigenvalue would be a noisy level, so the level is the geometric mean of a few around it.
    reach = side // 16
    around = eigenvalues[:, first - 1 - reach : first + reach]
    is_resolved = around[:, 0] > FLOAT32_FLOOR * eigenvalues[:, -1]
    with np.errstate(divide="ignore", invalid="ignore"):
        spreads = np.log(eigenvalues[:, first:]).mean(1) - np.log(around).mean(1)
        return np.where(is_resolved & (spreads > FLOAT32_FLOOR), np.log(spreads), np.nan)


def _margin(differences: np.ndarray, null: np.ndarray, overlap: float) -> float:
    """Half the width of the 95% interval of the mean difference.

    Windows share the part `overlap` of their entries. What chance put into those entries is common
    to the windows, and does not average out. The null's scatter shows how large it can be.
    """
    from scipy.special import stdtrit  # slow to load, so not at the top

    count = len(differences)
    variance = differences.var(ddof=1) / count + overlap * null.var(ddof=1)
    return float(stdtrit(count - 1, 0.975)) * math.sqrt(variance)
