"""Steady statistics of a spectrum, and how far each scatters by chance.

Clauset's alpha jumps from one tail to another, so it cannot be tested. These are smooth in the
values. Their scatter needs no crowd of draws, because eigenvalues are rigid: in every ensemble of
real random matrices, the j-th largest strays from its usual place by about sqrt(log j) / pi of the
local spacing, together with its neighbours. The spacings of one draw
therefore give the scatter of any smooth statistic, whatever the scales of the rows and columns.
A matrix that falls apart into blocks scatters more, by a factor that `groups.py` finds.
"""

import math

import numpy as np

# Noise has some Hill exponent too, about 3.4 in a square matrix. But only a power law has the same
# one at every depth, so the top eighth, quarter and half are all compared.
HILL_DEPTHS = (8, 4, 2)
SHAPES = ("concentration", "peak", "scale", "spread")
# The place of each shape among the statistics, which begin with the Hill exponents.
COUNT = len(HILL_DEPTHS) + len(SHAPES)
CONCENTRATION, PEAK, SCALE, SPREAD = range(len(HILL_DEPTHS), COUNT)
MIN_VALUES = 8
EDGE_VALUES = (6, 12)  # the fewest and the most top values that show the spacing at the edge


def hill_alpha(values: np.ndarray) -> float | None:
    """The exponent of the top quarter of ascending values."""
    top = len(values) // 4
    if top == 0:
        return None
    excess = float(np.log(values[-top:] / values[-top - 1]).mean())
    return 1 + 1 / excess if excess > 0 else None


def statistics(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the logs of ascending values: the statistics [7], and their gradients [7, values].

    They are the logs of each Hill exponent less 1, and of the SHAPES: mean(v^2) / mean(v)^2;
    max v / mean v; a typical value; and the upper half over the lower half.
    """
    count = len(logs)
    found = np.empty(COUNT)
    gradients = np.zeros((COUNT, count))

    for at, depth in enumerate(HILL_DEPTHS):
        top = max(count // depth, 4)
        excess = max(float((logs[-top:] - logs[-top - 1]).mean()), 1e-12)
        found[at] = -math.log(excess)
        gradients[at, -top:] = -1 / (top * excess)
        gradients[at, -top - 1] = 1 / excess

    shares = np.exp(logs - logs[-1])  # relative to the largest, so that nothing overflows
    shares /= shares.sum()
    purity = shares @ shares
    found[CONCENTRATION] = math.log(count * purity)
    gradients[CONCENTRATION] = 2 * (shares**2 / purity - shares)
    found[PEAK] = math.log(count * shares[-1])
    gradients[PEAK] = -shares
    gradients[PEAK, -1] += 1

    # Without the outer eighths, which are wild in a flow and at the foot of a square matrix.
    eighth = count // 8
    lower = slice(eighth, count // 2)
    upper = slice(count // 2, count - eighth)
    gradients[SCALE, eighth:-eighth] = 1 / (count - 2 * eighth)
    gradients[SPREAD, lower] = -1 / len(logs[lower])
    gradients[SPREAD, upper] = 1 / len(logs[upper])
    found[SCALE:] = gradients[SCALE:] @ logs  # both are linear in the logs
    return found, gradients


def chance_scatter(logs: np.ndarray, two_sided: bool, draws: int) -> np.ndarray:
    """The standard deviation of each statistic among spectra like this mean of some `draws`.

    `two_sided` is for the absolute values of a spectrum, whose two halves stray independently.
    """
    count = len(logs)
    places = np.arange(count)
    reach = np.maximum(2, np.minimum(places, places[::-1]) // 2)
    low = np.maximum(places - reach, 0)
    high = np.minimum(places + reach, count - 1)
    spacings = (logs[high] - logs[low]) / (high - low)
    # The top values of one draw may lie close by chance, which says nothing of the next draw.
    spacings[-1] = max(spacings[-1], _edge_spacing(logs))

    _, gradients = statistics(logs)
    weights = gradients * spacings  # how far each statistic moves if a value strays by its spacing
    # In units of the spacing, the strays are a sine series whose k-th term has variance 2/(pi^2 k).
    terms = np.abs(np.fft.rfft(np.hstack([weights, -weights[:, ::-1]]))[:, 1:]) / 2
    variance = 2 / math.pi**2 * (terms**2 / (places + 1)).sum(1)

    # Rigidity is a law of the bulk. At the top edge of a Gaussian spectrum it falls short by these,
    # and more so where few draws have to show the top spacing.
    edge_factors = np.array([1.0, 1.0, 1.0, 1.1, 1.2 + 0.5 / draws, 1.0, 1.0])
    return np.sqrt(variance * (2 if two_sided else 1)) * edge_factors


def _edge_spacing(logs: np.ndarray) -> float:
    """The mean of the top two spacings of the logs, as a longer stretch of the edge predicts it.

    At the edge of a random matrix, the j-th largest singular value lies below the edge by an
    amount that goes as (j - 3/4)^(2/3).
    """
    fewest, most = EDGE_VALUES
    used = min(max(len(logs) // 2, fewest), most)
    first, third, last = ((j - 0.75) ** (2 / 3) for j in (1, 3, used))
    drop = 1 - math.exp((logs[-used] - logs[-1]) / 2)  # as a share of the top singular value
    # The logs are of squares, which doubles a small share; two spacings halve it again.
    return float(drop * (third - first) / (last - first))
