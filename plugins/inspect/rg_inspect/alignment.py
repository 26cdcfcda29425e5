"""Makes each checkpoint of a series comparable with those before it.

The analysis compares matrices of one name. So a matrix that an earlier checkpoint has under another
name takes that name, an adapter is added to the model before it, and the rows that GGUF reorders
are put back.
"""

from collections.abc import Mapping, Sequence

import attrs

from rgcore import MatrixRef

from .adapters import applied, check_base_comes_first, is_adapter_of
from .found import FoundMatrices
from .matching import BY_NAME, Counterpart, match
from .rotary_rows import in_order_of


def aligned(series: Sequence[FoundMatrices]) -> list[FoundMatrices]:
    """The same checkpoints, with each matrix under the name that the first to have it gave it."""
    result = [series[0]]
    base = series[0]  # the latest that is no adapter
    for found in series[1:]:
        if is_adapter_of(found, base):
            result.append(applied(found, base))
        else:
            check_base_comes_first(base, found)
            base = in_order_of(base, _renamed(found, base))
            result.append(base)
    return result


def _renamed(found: FoundMatrices, earlier: FoundMatrices) -> FoundMatrices:
    counterparts = {}
    for name, counterpart in match(found.layers(), earlier.layers()).items():
        is_comparable = found.matrices[name].shape == earlier.matrices[counterpart.matrix].shape
        if is_comparable and counterpart.matched_by != BY_NAME:
            counterparts[name] = counterpart
    if not counterparts:
        return found
    return _with_names(found, earlier, counterparts)


def _with_names(
    found: FoundMatrices, earlier: FoundMatrices, counterparts: Mapping[str, Counterpart]
) -> FoundMatrices:
    renamed = FoundMatrices(found.checkpoint, skipped=found.skipped)
    for name, matrix in found.matrices.items():
        if name in counterparts:
            counterpart = counterparts[name]
            matrix = _named_as(matrix, earlier.matrices[counterpart.matrix])
            renamed.matches[matrix.name] = Counterpart(name, counterpart.matched_by)
        renamed.matrices[matrix.name] = matrix
        renamed.origins[matrix.name] = found.origins[name]  # so that a glob may use either name
    return renamed


def _named_as(matrix: MatrixRef, earlier: MatrixRef) -> MatrixRef:
    return attrs.evolve(matrix, name=earlier.name, type=earlier.type, block=earlier.block)
