"""Products, factorisations and threads. What this module exports is part of the plugin API."""

from .devices import cpu_has_bfloat16
from .fused_attention import attention, replacing_attention
from .head import head_loss, head_scores
from .lanczos import (
    MatrixNorms,
    frobenius_norms,
    matrix_norms,
    stable_rank,
    starting_vectors,
    top_singular,
)
from .matrices import seeded_rng
from .orthogonalize import newton_schulz
from .products import Linear, gram, last_product, linear, times_transpose
from .singular import suits_float32, unit_gram
from .tail_windows import tail_excess
from .threads import core_count, map_over_cores

__all__ = [
    "Linear",
    "MatrixNorms",
    "attention",
    "core_count",
    "cpu_has_bfloat16",
    "frobenius_norms",
    "gram",
    "head_loss",
    "head_scores",
    "last_product",
    "linear",
    "map_over_cores",
    "matrix_norms",
    "newton_schulz",
    "replacing_attention",
    "seeded_rng",
    "stable_rank",
    "starting_vectors",
    "suits_float32",
    "tail_excess",
    "times_transpose",
    "top_singular",
    "unit_gram",
]
