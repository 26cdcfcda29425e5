"""What a fine-tune changed: how far the weights moved, where most, and at what rank.

Two models that are equal, unrelated or without a matrix in common have no such change. The claim
that says so has the kind `NOTHING`.
"""

from collections.abc import Sequence
from statistics import median, median_low

from ..changes import Changes, Move, intruder_panel, movement_panel
from ..wording import listed, number
from .claim import NOTHING, Claim

CHANGE = "change"
NOTABLE = 1.2  # the least factor over the median for which a matrix is named as having moved most
# Shares of the change that the error of storing the weights is expected to make up.
ALL_ROUNDING = 0.6  # the expected error is for Gaussian weights, and real ones err a little more
HIDES_THE_RANK = 0.2
_FLOATS = ("bfloat16", "float16", "float32", "float64")  # the coarsest first


def about_change(changes: Changes) -> list[Claim]:
    """The claims about the last two checkpoints of an inspection. Other runs have none."""
    if not changes.steps:
        return []
    if not changes.n_matched:
        matrix = "selected matrix" if changes.is_selection else "matrix"
        text = f"{_both(changes)} have no {matrix} in common, so no change can be measured."
        return [Claim(NOTHING, "", text)]

    moved = changes.moved
    unrelated = [move for move in moved if move.is_unrelated]
    if are_unrelated(changes):
        return [_about_unrelated(changes, unrelated)]

    related = [move for move in moved if not move.is_unrelated]
    claims: list[Claim | None] = []
    if related:
        changed, rounded = _apart_from_rounding(related)
        claims += [_about_movement(changes, changed, rounded), _about_intruders(changed)]
    elif changes.moves:
        claims.append(_about_equal(changes, len(changes.moves) - len(unrelated)))
    claims.append(_about_other_matrices(changes, unrelated))
    return [claim for claim in claims if claim is not None]


def are_unrelated(changes: Changes) -> bool:
    """Whether most matrices of the last checkpoint bear no likeness to those of the one before."""
    return 2 * sum(move.is_unrelated for move in changes.moved) > len(changes.moves)


def _apart_from_rounding(moves: list[Move]) -> tuple[list[Move], list[Move]]:
    """The matrices to describe, and those that would hide them, having only been rounded.

    When an adapter is merged and saved in 16 bits, every matrix differs, but most only by rounding.
    If no change is clearly more than rounding, then the rounding is what there is to describe.
    """
    if all(move.rounding_share > HIDES_THE_RANK for move in moves):
        return moves, []
    changed = [move for move in moves if move.rounding_share < ALL_ROUNDING]
    rounded = [move for move in moves if move.rounding_share >= ALL_ROUNDING]
    return changed, rounded


def _both(changes: Changes) -> str:
    if len(changes.steps) == 2:
        return "The two models"
    return f"The checkpoints of steps {changes.steps[-2]:,} and {changes.steps[-1]:,}"


def _shared(changes: Changes) -> str:
    """Nothing is known of the matrices that were not selected."""
    return "selected" if changes.is_selection else "shared"


def _about_equal(changes: Changes, n_equal: int) -> Claim:
    which = f"{n_equal:,} of their {changes.n_matched:,} {_shared(changes)} matrices"
    if n_equal == changes.n_matched:
        matrix = "selected matrix" if changes.is_selection else "matrix"
        which = f"every {matrix} that they share ({n_equal:,})"
    return Claim(NOTHING, "", f"{_both(changes)} are equal in {which}.")


def _about_unrelated(changes: Changes, unrelated: Sequence[Move]) -> Claim:
    cosine = median(abs(move.cosine or 0) for move in unrelated)
    figures = (
        f"The weights are uncorrelated in {len(unrelated):,} of {changes.n_matched:,} "
        f"{_shared(changes)} matrices (median cosine {cosine:.3f})"
    )
    n_related = len(changes.moves) - len(unrelated)
    if not n_related:
        text = f"{_both(changes)} appear to be unrelated. {figures}."
    else:  # as when blocks were reordered or removed, or most of a model was initialised anew
        text = f"{_both(changes)} are mostly unlike. {figures}. They are alike in {n_related:,}."
    return Claim(NOTHING, "", text)


def _about_movement(changes: Changes, moves: Sequence[Move], rounded: Sequence[Move]) -> Claim:
    """`moves` has the largest first. The `rounded` matrices differ only by the error of storage."""
    most = moves[0]
    typical = median(move.ratio for move in moves)
    total = len(changes.moves)
    matrices = "selected matrices" if changes.is_selection else "matrices"
    if total < changes.n_matched:
        matrices += " whose change can be measured"

    if len(moves) == 1:
        text = f"{most.matrix} moved by {_percent(typical)} of its norm"
        if total > 1:
            text = f"Of {total:,} {matrices}, {text}"
    else:
        count = f"All {total:,}" if len(moves) == total else f"{len(moves):,} of {total:,}"
        text = f"{count} {matrices} moved, by a median of {_percent(typical)} of their norm"
        if most.ratio >= NOTABLE * typical:
            text += f", and most in {most.matrix} ({_percent(most.ratio)})"
        else:
            text += f" and by at most {_percent(most.ratio)}"
    if len(changes.steps) > 2:
        text += f", between steps {changes.steps[-2]:,} and {changes.steps[-1]:,}"

    where = most.matrix if len(moves) == 1 or most.ratio >= NOTABLE * typical else ""
    text = f"{text}. {_kind_of_change(moves)}".strip()
    if rounded:
        text += f" {_storage_error(rounded)} explains the difference in {len(rounded):,} more."
    return Claim(CHANGE, where, text, movement_panel(moves))


def _kind_of_change(moves: Sequence[Move]) -> str:
    """That it is only the error of storage, or else its rank, if that is known."""
    rounding_share = _rounding_share(moves)
    if rounding_share >= ALL_ROUNDING:
        n_explained = sum(move.rounding_share >= ALL_ROUNDING for move in moves)
        explained = "the change"
        if n_explained < len(moves):
            explained += f" in {n_explained:,} of them"
        return f"{_storage_error(moves)} is enough to explain {explained}."
    ranked = [move for move in moves if move.rank_90 is not None]
    if not ranked:
        return ""
    if rounding_share > HIDES_THE_RANK:
        return f"{_storage_error(moves)} is too large a part of the change to tell its rank."

    rank = median_low(move.rank_90 or 0 for move in ranked)
    noise_rank = median_low(move.noise_rank for move in ranked)
    figure = "rank" if len(ranked) == 1 else "median rank"
    text = (
        f"The change has a {figure} of {rank:,}, against {noise_rank:,} for random noise. This "
        "rank counts the directions that hold 90% of the change."
    )
    if all(move.intruders == 0 for move in ranked):
        text += " No intruder direction has appeared."
    return text


def _rounding_share(moves: Sequence[Move]) -> float:
    return median(move.rounding_share for move in moves)


def _storage_error(moves: Sequence[Move]) -> str:
    """Such as "The error of quantising to Q4_K and Q6_K"."""
    dtypes = {dtype for move in moves for dtype in move.dtypes}
    encodings = sorted(dtypes - set(_FLOATS))
    if encodings:
        return f"The error of quantising to {listed(encodings)}"
    coarsest = min(dtypes, key=_FLOATS.index)
    if coarsest in ("bfloat16", "float16"):
        return f"The error of rounding to {coarsest}"
    return "The rounding of the stored numbers"  # which may have fewer bits than their type


def _about_intruders(moves: Sequence[Move]) -> Claim | None:
    """Noise too mixes singular vectors of close values, so only a change of low rank counts."""
    if _rounding_share(moves) > HIDES_THE_RANK:
        return None
    gained = [
        move for move in moves if move.intruders and 2 * (move.rank_90 or 0) < move.noise_rank
    ]
    if not gained:
        return None

    most = max(gained, key=lambda move: move.intruders or 0)
    count = f"{most.intruders} of its top {min(10, most.sides[0])}"
    if len(gained) == 1:
        text = f"{most.matrix} gained intruder directions ({count})."
    else:
        text = (
            f"{len(gained):,} matrices gained intruder directions, and {most.matrix} gained the "
            f"most ({count})."
        )
    text += " An intruder is a top singular vector that is unlike all those of the earlier matrix."
    return Claim(CHANGE, most.matrix, text, intruder_panel(moves))


def _about_other_matrices(changes: Changes, unrelated: Sequence[Move]) -> Claim | None:
    """Those that did not merely move, such as a task's head."""
    names_by_event = {
        "adds": changes.added,
        "drops": changes.removed,
        "resizes": changes.reshaped,
        "has weights in place of the zeros of": changes.were_zero,
        "has no NaN or infinity left in": changes.were_not_finite,
        "has unrelated weights in": [move.matrix for move in unrelated],
    }
    clauses = [f"{event} {listed(names)}" for event, names in names_by_event.items() if names]
    if not clauses:
        return None
    subject = "The second model" if len(changes.steps) == 2 else "The last checkpoint"
    return Claim(CHANGE, "", f"{subject} {'; it '.join(clauses)}.")


def _percent(share: float) -> str:
    return f"{number(100 * share, digits=2)}%"
