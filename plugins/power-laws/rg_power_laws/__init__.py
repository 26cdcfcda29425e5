"""Power-law fitters with their bootstrap, and the command that fits the numbers in a file."""

import functools

import attrs
import click

import rgcore
from rgcore import option

from . import command

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class _RangeOptions:
    """The options of a fitter that can be held to a range of exponents."""

    alpha_min: float | None = option(
        None, "The lowest alpha allowed. If the best fit is lower, the status is at-bound.", ge=1
    )
    alpha_max: float | None = option(None, "The highest alpha allowed.", gt=1)

    def __attrs_post_init__(self) -> None:
        if self.alpha_min and self.alpha_max and self.alpha_min >= self.alpha_max:
            raise ValueError(f"alpha_min ({self.alpha_min}) must be below alpha_max.")


@attrs.frozen(kw_only=True)
class Clauset(_RangeOptions):
    """Maximum likelihood, with the xmin of least KS distance (Clauset, Shalizi and Newman)."""

    def build(self) -> rgcore.Fitter:
        from .alpha_range import AlphaRange
        from .fitter import ClausetFitter

        return ClausetFitter(AlphaRange(self.alpha_min, self.alpha_max))


@attrs.frozen(kw_only=True)
class Powerlaw(_RangeOptions):
    """The same method as the `powerlaw` library implements it. Much slower; for cross-checks."""

    def build(self) -> rgcore.Fitter:
        from .alpha_range import AlphaRange
        from .powerlaw_fitter import fit

        return functools.partial(fit, allowed=AlphaRange(self.alpha_min, self.alpha_max))


@rgcore.hookimpl
def rg_fitters() -> dict[str, type]:
    return {"clauset": Clauset, "powerlaw": Powerlaw}


@rgcore.hookimpl
def rg_commands() -> dict[str, click.Command]:
    return {"fit": command.fit}


@rgcore.hookimpl
def rg_libraries() -> list[str]:
    return ["powerlaw"]
