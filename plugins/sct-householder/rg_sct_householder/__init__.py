"""Spectral Compact Training, and the two QR retractions."""

from typing import Literal

import attrs

import rgcore
from rgcore import option

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Sct:
    """Stores linear layers as y = ((x U) * s) V^T, and keeps U and V orthonormal."""

    layers: tuple[str, ...] = option((), "Names or globs; by default every hidden matrix.")
    rank: int = option(64, "Columns of U and V.", ge=1)
    init: Literal["fresh", "dense"] = option(
        "fresh", "Random factors with s = 1, or the truncated SVD of the layer."
    )
    retraction: rgcore.Component = rgcore.component(
        "retraction", "cholesky-qr", "What makes the factors orthonormal again."
    )
    every: int | Literal["never"] = option(1, "Steps between retractions.", ge=1)
    check_every: int = option(100, "Steps between rows of retraction.csv.", ge=1)
    quantize: Literal["none", "e4m3", "int8", "ternary"] = option(
        "none", "How the forward pass rounds U and V. Gradients pass straight through."
    )
    dead_zone: float = option(0.7, "For ternary: zero below this share of mean |w|.", ge=0)
    latch: float = option(1e-3, "An error above this turns quantisation off for good.", gt=0)
    freeze: tuple[str, ...] = option((), 'Parameters that stay as they start, such as "fc1.U".')

    def build(self, model: rgcore.Model) -> rgcore.Intervention:
        from .intervention import KeepOrthonormal
        from .layer import factorise

        layers = factorise(self, model)
        return KeepOrthonormal(self, layers)


@rgcore.hookimpl
def rg_interventions() -> dict[str, type]:
    return {"sct": Sct}


@rgcore.hookimpl
def rg_retractions() -> dict[str, str]:
    return {"householder": ".qr:Householder", "cholesky-qr": ".qr:CholeskyQr"}
