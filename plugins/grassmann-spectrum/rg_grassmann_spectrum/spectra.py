"""The core and angular spectra."""

from torch import Tensor

from rgcore import Column, Pair, Unavailable, flows

from .alignment import align


class CoreFlow(flows.LogDeviation):
    """The flow within the row space, once the two row spaces are aligned."""

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        problem = _rank_problem(pair)
        if problem:
            return problem
        return flows.log_deviation(pair, pair.shared(_core_log_squares))


class GrassmannAngles(flows.Flow):
    """The squared principal angles by which the row space has turned."""

    columns = (Column("max_angle", "largest angle, radians"),)

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        if _is_square(pair):
            return Unavailable("few-values", "the row space of a square matrix cannot turn")
        problem = _rank_problem(pair)
        if problem:
            return problem

        descending = pair.shared(align).angles.flip(0)
        # An update of rank r turns at most r directions; the rest is rounding.
        turned = pair.update_rank(at_most=len(descending))
        squares = descending[:turned] ** 2
        return squares[squares > flows.IDENTITY_MODE]

    def describe(self, pair: Pair) -> dict[str, float]:
        if _is_square(pair) or _rank_problem(pair):
            return {}
        columns = super().describe(pair)
        max_angle = float(pair.shared(align).angles[-1])
        return columns | {"max_angle": max_angle}


def _is_square(pair: Pair) -> bool:
    return pair.before.rows == pair.before.columns


def _core_log_squares(pair: Pair) -> Tensor:
    """The logs of the squared singular values of the flow from the old core to the new one."""
    if _is_square(pair):  # its row space is the whole space, so there is nothing to align
        return pair.shared(flows.relative_log_squares)
    lower, _, _ = pair.shared(flows.in_row_basis)
    relative_change = flows.divide(pair.shared(align).core_change, lower)
    return flows.log_squares_near_identity(relative_change)


def _rank_problem(pair: Pair) -> Unavailable | None:
    """Why the pair has no flow, if the matrix lacks full rank before or after the step."""
    problem = flows.rank_problem(pair.before)
    if problem:
        return problem
    return flows.rank_problem_after(pair, pair.shared(_core_log_squares))
