"""The maximal update parametrisation (muP): rates and initial scales that carry across widths."""

from typing import Any

import attrs

import rgcore
from rgcore import REQUIRED, option

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Mup:
    """Scales initial weights and rates with the width, from a base model that is left as it is."""

    base: dict[str, Any] = option(
        REQUIRED, "The options of [model] at the base width, such as { width = 32, heads = 2 }."
    )
    skip: tuple[str, ...] = option((), "Parameters, or globs, whose rates are left unscaled.")

    def __attrs_post_init__(self) -> None:
        if not self.base:
            raise ValueError("base is empty. Give the options of [model] that set the base width.")

    def build(self, model: rgcore.Model) -> rgcore.Intervention:
        from .intervention import Scaler  # torch loads here, not at discovery

        return Scaler(self, model)


@rgcore.hookimpl
def rg_interventions() -> dict[str, type]:
    return {"mup": Mup}
