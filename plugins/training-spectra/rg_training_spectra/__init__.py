"""Spectra of the momentum and of activations, which only a step of training has."""

import attrs

import rgcore
from rgcore import Spectrum, option

RG_API_VERSION = (1, 2)


@attrs.frozen(kw_only=True)
class MomentumEsd:
    """Squared singular values of the optimizer's momentum, as it is after the step."""

    key: str | None = option(
        None, "Its name in the optimizer's state; by default momentum_buffer, exp_avg or momentum."
    )

    def build(self) -> Spectrum:
        from .spectra import Momentum

        return Momentum(self.key)


@attrs.frozen(kw_only=True)
class ActivationEsd:
    """Squared singular values of a linear layer's inputs, on the training probe."""

    rows: int = option(1024, "How many inputs to take; each token is one.", ge=2, le=2**20)

    def build(self) -> Spectrum:
        from .spectra import Activations

        return Activations(self.rows)


@rgcore.hookimpl
def rg_spectra() -> dict[str, type]:
    return {"momentum-esd": MomentumEsd, "activation-esd": ActivationEsd}
