"""The maths of gram-flow."""

import torch

from rgcore import Pair, Unavailable, flows


class GramFlowSpectrum(flows.Flow):
    """How a step changes W W^T, relative to what it was."""

    def compute(self, pair: Pair) -> torch.Tensor | Unavailable:
        problem = flows.rank_problem(pair.before) or flows.rank_problem(pair.after)
        if problem:
            return problem

        # In a basis where W0 = [L 0] and W1 = [L + A, C], the generalised eigenvalues are the
        # eigenvalues of F F^T, with F = L^-1 W1 = [I + X, Y].
        lower, inside, outside = pair.shared(flows.in_row_basis)
        x = torch.linalg.solve_triangular(lower, inside, upper=False)
        y = torch.linalg.solve_triangular(lower, outside, upper=False)

        # They are near to 1, so working on F F^T - I keeps their digits.
        shifts = torch.linalg.eigvalsh(x + x.T + x @ x.T + y @ y.T)
        return flows.log_deviation(pair, shifts.log1p())
