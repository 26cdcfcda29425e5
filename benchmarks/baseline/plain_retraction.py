"""Retractions, one factor at a time, as first published: oracle and speed baseline.

Run it to print the cliff table and the time per pass over the 16-factor set. Do not tune it.
"""

import timeit

import torch

FACTOR_ROWS = [768] * 9 + [2048] * 6 + [256]
RANK = 64


def orthogonality_error(factor: torch.Tensor) -> float:
    u, rank = factor.double(), factor.shape[1]
    return (u.T @ u - torch.eye(rank)).norm().item() / rank


def householder(factor: torch.Tensor) -> torch.Tensor:
    q, r = torch.linalg.qr(factor)
    return q * torch.where(r.diagonal() < 0, -1, 1)


def top_singular_value(factor: torch.Tensor) -> torch.Tensor:
    gram = factor.T @ factor
    v = gram.sum(1)
    for _ in range(5):
        v = gram @ (v / v.norm())
    return (v @ gram @ v / (v @ v)).sqrt()


def newton_schulz(
    factor: torch.Tensor, iterations: int = 3, frobenius: bool = False
) -> torch.Tensor:
    u = factor / (factor.norm() if frobenius else 1.05 * top_singular_value(factor))
    for _ in range(iterations):
        gram = u.T @ u
        u = 15 / 8 * u + u @ (-5 / 4 * gram + 3 / 8 * gram @ gram)
    return u


if __name__ == "__main__":
    torch.manual_seed(0)
    exact = householder(torch.randn(768, RANK))
    print(f"frobenius prescale  {orthogonality_error(newton_schulz(exact, frobenius=True)):.4e}")
    for spread in (1, 2, 3, 10):
        scales = torch.tensor([1] + [1 / spread] * (RANK - 1))
        print(f"spread {spread:2}:1  {orthogonality_error(newton_schulz(exact * scales)):.3e}")
    drifted = [householder(torch.randn(n, RANK)) + 1e-4 * torch.randn(n, RANK) for n in FACTOR_ROWS]
    for retract in (newton_schulz, householder):
        times = timeit.repeat(lambda: list(map(retract, drifted)), number=1, repeat=41)  # noqa: B023
        print(f"{retract.__name__}  {sorted(times)[20] * 1e3:.2f} ms")
