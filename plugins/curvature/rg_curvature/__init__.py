"""Spectra of the loss's curvature: the Hessian and the Gauss-Newton matrix on a fixed batch."""

from typing import ClassVar, Literal

import attrs

import rgcore
from rgcore import Spectrum, option

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Curvature:
    """The options that all four spectra have."""

    is_gauss_newton: ClassVar[bool] = False
    is_preconditioned: ClassVar[bool] = False

    top: int = option(10, "How many of the largest eigenvalues to find.", ge=1, le=1000)
    scope: Literal["model", "matrices", "both"] = option(
        "both", 'All parameters together, as the matrix "(all)"; each analysed matrix; or both.'
    )
    examples: int | None = option(
        None,
        "Training examples in the fixed batch; by default 1,024, or enough for 1,024 tokens.",
        ge=1,
    )
    least: bool = option(True, "Also find the least eigenvalue.")
    trace_draws: int = option(16, "Random vectors that estimate the trace; 0 leaves it out.", ge=0)
    tolerance: float = option(
        1e-3,
        "The relative error allowed in a top eigenvalue. The least eigenvalue is allowed 10x this.",
        ge=1e-6,
        le=0.1,
    )
    max_products: int | None = option(
        None,
        "Give up a search after this many matrix-vector products; by default 250 + 5 x top.",
        ge=1,
    )

    def build(self) -> Spectrum:
        from .spectrum import CurvatureSpectrum  # torch loads here, not at discovery

        return CurvatureSpectrum(self)


@attrs.frozen(kw_only=True)
class Hessian(Curvature):
    """The largest eigenvalues of the loss's Hessian H, with its least one and its trace."""


@attrs.frozen(kw_only=True)
class GaussNewton(Curvature):
    """The largest eigenvalues of the Gauss-Newton approximation G to the Hessian."""

    is_gauss_newton = True


@attrs.frozen(kw_only=True)
class PreconditionedHessian(Curvature):
    """The largest eigenvalues of P^-1 H, where the diagonal matrix P has Adam's denominators."""

    is_preconditioned = True


@attrs.frozen(kw_only=True)
class PreconditionedGaussNewton(Curvature):
    """The largest eigenvalues of P^-1 G, where the diagonal matrix P has Adam's denominators."""

    is_gauss_newton = True
    is_preconditioned = True


@rgcore.hookimpl
def rg_spectra() -> dict[str, type]:
    return {
        "hessian": Hessian,
        "gauss-newton": GaussNewton,
        "preconditioned-hessian": PreconditionedHessian,
        "preconditioned-gauss-newton": PreconditionedGaussNewton,
    }
