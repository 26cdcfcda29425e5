"""How many independent matrices a matrix of noise behaves like.

The eigenvalues of one random matrix repel each other, and so their statistics scatter little. Those
of different blocks of a block-diagonal matrix do not, and with B blocks a statistic has B times the
variance. Bands, and blocks on a faint background, act likewise, in whatever order the rows come.

Two rows interact as far as their large entries share columns. In a dense matrix all pairs of rows
overlap equally, and with B blocks one pair in B has all of the overlap. So the mean square of the
overlaps, over their squared mean, is the count.
"""

import math

import numpy as np
import torch

from ..kernels.matrices import Matrix

# Times the root of the number of rows. Even in a narrow band, some tens of pairs then overlap.
SAMPLED_ROWS = 4
MIN_SAMPLED_ROWS = 64


def independent_groups(matrix: Matrix, rng: np.random.Generator) -> float:
    """About 1 for dense noise, however it is scaled or pruned, and B for B equal blocks."""
    wanted = max(MIN_SAMPLED_ROWS, int(SAMPLED_ROWS * math.sqrt(matrix.rows)))
    chosen = torch.from_numpy(rng.permutation(matrix.rows)[:wanted]).to(matrix.device)
    # The variances of the entries, [sampled rows, columns], without the scales of either side.
    variances = (matrix.stored[chosen].double() / (matrix.norm or 1)).float().square_()
    variances = variances[variances.sum(1) > 0]
    column_sums = variances.sum(0)
    # Only columns that are larger than most are scaled down: a sample says little of faint ones.
    variances /= torch.maximum(column_sums, column_sums.mean())
    variances /= variances.sum(1, keepdim=True)

    pairs = len(variances) * (len(variances) - 1)
    overlaps = (variances @ variances.T).fill_diagonal_(0).double()
    # Rows that share a single column are not coupled by it, since its signs can be divided out.
    squares = variances.square_()
    single_columns = (squares @ squares.T).fill_diagonal_(0).double()
    total = float(overlaps.sum())
    if not total > 0:
        return float(matrix.rows)
    count = pairs * float((overlaps.square() - single_columns).sum()) / total**2
    return min(max(count, 1.0), float(matrix.rows))
