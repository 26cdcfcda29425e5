"""The Newton-Schulz retraction, and the command that audits any retraction."""

import functools
from typing import Literal

import attrs
import click

import rgcore
from rgcore import option

from .command import audit_retraction

RG_API_VERSION = (1, 1)


@attrs.frozen(kw_only=True)
class NewtonSchulz:
    """The nearest orthonormal matrix (the polar factor), by iterating on the Gram matrix."""

    tolerance: float = option(1e-7, "Iterate until the error is below this.", ge=1e-12, le=1e-2)
    iterations: int | None = option(
        None, "A fixed count instead; the published form has 3.", ge=1, le=100
    )
    prescale: Literal["spectral", "frobenius"] | None = option(
        None,
        "If `iterations` is set, first divide the factor by 1.05 times its spectral norm "
        "(the default), or by its Frobenius norm.",
    )

    def __attrs_post_init__(self) -> None:
        if self.prescale and not self.iterations:
            raise ValueError("prescale belongs to a fixed count. Set iterations too.")

    def build(self) -> rgcore.Retraction:
        from .iteration import ToTolerance, fixed_count

        if self.iterations:
            frobenius = self.prescale == "frobenius"
            return functools.partial(fixed_count, iterations=self.iterations, frobenius=frobenius)
        return ToTolerance(self.tolerance)


@rgcore.hookimpl
def rg_retractions() -> dict[str, type]:
    return {"newton-schulz": NewtonSchulz}


@rgcore.hookimpl
def rg_commands() -> dict[str, click.Command]:
    return {"audit-retraction": audit_retraction}
