import torch

from rgcore import Pair, Unavailable, flows


class GramFlowSpectrum(flows.Flow):
    def compute(self, pair: Pair) -> torch.Tensor | Unavailable:
        if problem := flows.rank_problem(pair.before) or flows.rank_problem(pair.after):
            return problem
        # In a basis where W0 = [L 0] and W1 = [L + A, C], the pencil has the eigenvalues of
        # F F^T with F = L^-1 W1 = [I + X, Y]. Working on F F^T - I loses no digits to the 1.
        lower, inside, outside = pair.shared(flows.in_row_basis)
        x, y = (torch.linalg.solve_triangular(lower, z, upper=False) for z in (inside, outside))
        shifts = torch.linalg.eigvalsh(x + x.T + x @ x.T + y @ y.T)
        return flows.log_deviation(pair, shifts.log1p())
