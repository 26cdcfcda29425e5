"""An intervention that reads each layer's latest fit, and edits its update."""

import attrs

import rgcore

RG_API_VERSION = 1


@attrs.frozen(kw_only=True)
class AlphaBrake:
    """Shrinks a matrix's updates while its weight-esd alpha is below a threshold."""

    matrices: tuple[str, ...] = rgcore.option(("*",), "Names or globs.")
    threshold: float = rgcore.option(2.0, "Brake below this alpha.", gt=1)
    factor: float = rgcore.option(0.5, "What is left of a braked update.", ge=0, le=1)

    def build(self, model: rgcore.Model) -> rgcore.Intervention:
        trained = [name for name in model.matrices if name in model.parameters()]
        chosen = rgcore.select(trained, self.matrices, "alpha-brake.matrices")
        return Brake(self, chosen)


class Brake(rgcore.Intervention):
    """Applies the brake after each step, and logs a row of brake.csv when it does."""

    charts = (rgcore.Chart("alpha while braking", "brake", ("alpha",), by="matrix"),)

    def __init__(self, config: AlphaBrake, matrices: list[str]) -> None:
        self.config = config
        self.matrices = matrices
        self.needs_fits = [(name, "weight-esd") for name in matrices]

    def after_step(self, step: rgcore.Step) -> None:
        for name in self.matrices:
            fit = step.latest_fit(name, "weight-esd")
            # An at-bound fit may have an alpha too, but not that of the best fit.
            if fit is None or fit.status != "ok":
                continue
            if fit.alpha < self.config.threshold:
                step.set_update(name, self.config.factor * step.update(name))
                step.log("brake", matrix=name, alpha=fit.alpha)


@rgcore.hookimpl
def rg_interventions() -> dict[str, type]:
    return {"alpha-brake": AlphaBrake}
