"""How far a matrix has moved between two steps, in size and in its leading singular vectors."""

import torch
from torch import Tensor

from rgcore import Column, Metric
from rgcore.kernels.matrices import Matrix, Pair
from rgcore.kernels.singular import suits_float32, unit_gram

# Shares of an eigenvalue of W W^T.
TIED = 1e-4  # neighbours nearer than this share of their own size have no order
BLURRED = {torch.float32: 1e-4, torch.float64: 1e-13}  # of the largest; smaller ones are not exact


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
        columns = {"relative_update": pair.update.norm / pair.before.norm}
        both = [matrix.shared(_leading, self.k) for matrix in (pair.before, pair.after)]
        k = min(len(squares) - 1 for squares, _ in both)
        if k == 0 or any(squares[k] > (1 - TIED) * squares[k - 1] for squares, _ in both):
            return columns  # no k vectors are the top ones
        short = [vectors[:, :k] for _, vectors in both]
        long = map(_on_the_long_side, (pair.before, pair.after), short)
        sides = [_overlap(*short), _overlap(*long)]
        left, right = reversed(sides) if pair.after.transposed else sides
        return {"overlap_left": left, "overlap_right": right} | columns


def _leading(matrix: Matrix, k: int) -> tuple[Tensor, Tensor]:
    """The top k eigenvalues of W W^T / ||W||^2 and the next, and the k eigenvectors.

    There are fewer if the matrix has a lower rank.
    """
    for dtype in BLURRED if suits_float32(matrix) else [torch.float64]:
        squares, vectors = torch.linalg.eigh(unit_gram(matrix, dtype))
        squares = torch.nn.functional.pad(squares.flip(0), (0, 1))[: k + 1]
        exact = squares[:-1] > BLURRED[dtype] * squares[0]
        if exact.all():
            break
    count = int((exact & (squares[:-1].double().sqrt() * matrix.norm > matrix.resolution)).sum())
    return squares[: count + 1], vectors[:, matrix.rows - count :].flip(1).double()


def _on_the_long_side(matrix: Matrix, vectors: Tensor) -> Tensor:
    """V = W^T U / sigma"""
    scaled = torch.cat([part.double().T @ vectors for part in matrix.parts()])
    return scaled / scaled.square().sum(0).sqrt()


def _overlap(before: Tensor, after: Tensor) -> float:
    return float((before.T @ after).square().sum()) / before.shape[1]
