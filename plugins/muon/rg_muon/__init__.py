"""Muon and Muon+, each with an auxiliary AdamW."""

from typing import ClassVar, Literal

import attrs

import rgcore
from rgcore import option

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Muon:
    """Orthogonalised momentum for hidden matrices and their factors; AdamW for the rest."""

    default_rule: ClassVar[str] = "muon"

    lr: float = option(0.02, "Peak learning rate.", gt=0)
    min_lr: float = option(0.0, "Floor of the schedule.", ge=0)
    momentum: float = option(0.95, "Decay of the gradient's running mean.", ge=0, lt=1)
    nesterov: bool | None = option(None, "By default on for Muon and off for Muon+.")
    iterations: int | None = option(
        None, "Newton-Schulz iterations; by default 5 for Muon and 8 for Muon+.", ge=1, le=100
    )
    coefficients: Literal["muon", "polar-express"] | None = option(
        None,
        "The Newton-Schulz coefficients, by default Muon's. "
        "Polar Express gives a more nearly orthogonal update.",
    )
    match_rms: float | None = option(
        None,
        "Scale each update so that its entries have about this root mean square, whatever its "
        "shape. With 0.2, use the lr that you would use for AdamW.",
        gt=0,
    )
    weight_decay: float = option(0.01, "Decoupled.", ge=0)
    precision: Literal["float32", "bfloat16"] = option(
        "float32", "The precision of the Newton-Schulz iteration. torch.optim.Muon uses bfloat16."
    )
    aux_lr: float = option(3e-4, "AdamW's peak learning rate.", gt=0)
    aux_min_lr: float = option(0.0, "AdamW's floor.", ge=0)
    aux_betas: tuple[float, float] = option((0.9, 0.95), "AdamW's betas.", ge=0, lt=1)
    aux_eps: float = option(1e-8, "Added to AdamW's denominator.", gt=0)
    aux_weight_decay: float = option(0.01, "AdamW's decay, of matrices only.", ge=0)
    to_muon: tuple[str, ...] = option((), "Parameters, or globs, for Muon whatever their role.")
    to_muon_plus: tuple[str, ...] = option((), "The same for Muon+.")
    to_adamw: tuple[str, ...] = option((), "The same for AdamW.")

    def __attrs_post_init__(self) -> None:
        rgcore.check_floor(self)
        rgcore.check_floor(self, "aux_")

    def build(self, model: rgcore.Model) -> rgcore.Optimizer:
        from .optimizer import build  # torch loads here, not at discovery

        return build(self, model)


@attrs.frozen(kw_only=True)
class MuonPlus(Muon):
    """Muon whose update has its columns, and then its rows, scaled to unit length."""

    default_rule: ClassVar[str] = "muon-plus"


@rgcore.hookimpl
def rg_optimizers() -> dict[str, type]:
    return {"muon": Muon, "muon-plus": MuonPlus}
