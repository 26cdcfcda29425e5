"""The core and angular spectra."""

from torch import Tensor

from rgcore import Column, Pair, Unavailable, flows

from .alignment import align


def _core_log_squares(pair: Pair) -> Tensor:
    if pair.before.rows == pair.before.columns:
        return pair.shared(flows.relative_log_squares)
    lower = pair.shared(flows.in_row_basis)[0]
    return flows.log_squares_near_identity(flows.divide(pair.shared(align).core_change, lower))


def _rank_problem(pair: Pair) -> Unavailable | None:
    return flows.rank_problem(pair.before) or flows.rank_problem_after(
        pair, pair.shared(_core_log_squares)
    )


class CoreFlow(flows.LogDeviation):
    """The flow within the row space, once the two row spaces are aligned."""

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        return _rank_problem(pair) or flows.log_deviation(pair, pair.shared(_core_log_squares))


class GrassmannAngles(flows.Flow):
    """How far the row space has turned."""

    columns = (Column("max_angle", "largest angle, radians"),)

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        if pair.before.rows == pair.before.columns:
            return Unavailable("few-values", "the row space of a square matrix cannot turn")
        if problem := _rank_problem(pair):
            return problem
        angles = pair.shared(align).angles
        # An update of rank r turns at most r directions; the rest is rounding.
        squares = angles.flip(0)[: pair.update_rank(at_most=len(angles))] ** 2
        return squares[squares > flows.IDENTITY_MODE]

    def describe(self, pair: Pair) -> dict[str, float]:
        if pair.before.rows == pair.before.columns or _rank_problem(pair):
            return {}
        return super().describe(pair) | {"max_angle": float(pair.shared(align).angles[-1])}
