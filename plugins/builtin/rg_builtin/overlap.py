"""How far a matrix has moved between two steps, in size and in its leading singular vectors."""

from torch import Tensor

from rgcore import Column, Metric, Pair

from .singular_vectors import leading, on_the_long_side

TIED = 1e-4  # neighbouring eigenvalues that are nearer than this share of their size have no order


class Overlap(Metric):
    """||U0^T U1||_F^2 / k of the top k singular vectors, on each side, and the update's size."""

    spectrum = "update-esd"
    tolerates_rounding = True
    columns = (
        Column("overlap_left", "overlap of the top left singular vectors"),
        Column("overlap_right", "overlap of the top right singular vectors"),
        Column("relative_update", "norm of the update over that of the weights"),
    )

    def __init__(self, k: int) -> None:
        self.k = k

    def of_matrix(self, pair: Pair) -> dict[str, float]:
        if pair.before.norm == 0:  # as a LoRA adapter starts
            return {}
        return self._overlaps(pair) | {"relative_update": pair.update.norm / pair.before.norm}

    def _overlaps(self, pair: Pair) -> dict[str, float]:
        old_squares, old_vectors = pair.before.shared(leading, self.k)
        new_squares, new_vectors = pair.after.shared(leading, self.k)
        k = min(old_vectors.shape[1], new_vectors.shape[1])
        if k == 0 or _is_tied(old_squares, k) or _is_tied(new_squares, k):
            return {}

        old_vectors = old_vectors[:, :k]
        new_vectors = new_vectors[:, :k]
        short_side = _overlap(old_vectors, new_vectors)
        long_side = _overlap(
            on_the_long_side(pair.before, old_vectors), on_the_long_side(pair.after, new_vectors)
        )
        if pair.after.transposed:
            return {"overlap_left": long_side, "overlap_right": short_side}
        return {"overlap_left": short_side, "overlap_right": long_side}


def _is_tied(squares: Tensor, k: int) -> bool:
    """Whether the k-th eigenvalue equals the next, so that no k vectors are the top ones."""
    return bool(squares[k] > (1 - TIED) * squares[k - 1])


def _overlap(before: Tensor, after: Tensor) -> float:
    return float((before.T @ after).square().sum()) / before.shape[1]
