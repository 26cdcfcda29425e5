"""From a probe of the model to the values and columns of one row."""

from rgcore import WHOLE_MODEL, Column, ModelSpectrum, Probe, Unavailable, Values

from . import Curvature
from .lanczos import Lanczos, NotFiniteError
from .optimizers import adam_scales, edge_of_stability
from .products import CurvatureMatrix, gauss_newton_product, hessian_product

BASE_PRODUCTS = 250
PRODUCTS_PER_VALUE = 5


class CurvatureSpectrum(ModelSpectrum):
    """The top of a curvature matrix's spectrum. No null is known for it, so it has none."""

    min_values = 50  # a few top values are no tail
    columns = (
        Column("sharpness", "sharpness"),
        Column("sharpness_over_edge", "sharpness / edge of stability", level=1),
        Column("least_eigenvalue", "least eigenvalue"),
        Column("trace", "trace"),
    )

    def __init__(self, config: Curvature) -> None:
        self.scope = config.scope
        self.needs_optimizer_state = config.is_preconditioned
        self._config = config

    def measure(self, probe: Probe, matrix: str) -> Values | Unavailable:
        config = self._config
        parameters = probe.parameters(matrix)
        scales = adam_scales(probe, parameters) if config.is_preconditioned else None
        if isinstance(scales, Unavailable):
            return scales

        build = gauss_newton_product if config.is_gauss_newton else hessian_product
        curvature = CurvatureMatrix(
            probe, list(parameters.values()), build, config.examples, scales
        )
        max_products = config.max_products or BASE_PRODUCTS + PRODUCTS_PER_VALUE * config.top
        solver = Lanczos(curvature, config.top, config.tolerance, max_products, probe.rng(matrix))
        try:
            ends = solver.ends(config.least, is_semidefinite=config.is_gauss_newton)
        except NotFiniteError:
            return Unavailable("non-finite", "a second derivative is NaN or infinite")

        columns: dict[str, float] = {}
        if len(ends.top):
            columns["sharpness"] = ends.top[0]
        if len(ends.top) and matrix == WHOLE_MODEL:  # stability is a matter of the whole model
            edge = edge_of_stability(probe, parameters, config.is_preconditioned, config.tolerance)
            if edge is not None:
                columns["edge"] = edge
                columns["sharpness_over_edge"] = ends.top[0] / edge
        if ends.least is not None:
            columns["least_eigenvalue"] = ends.least
        if config.trace_draws:
            columns["trace"], columns["trace_error"] = solver.trace(config.trace_draws)

        missing_top = solver.count - len(ends.top)
        lacks_least = config.least and ends.least is None
        columns["unconverged"] = missing_top + int(lacks_least)
        columns["resolution"] = solver.resolution
        columns["products"] = solver.products
        if missing_top:
            reason = (
                f"only {len(ends.top)} of the top {solver.count} values have converged in "
                f"{max_products} products; raise max_products"
            )
            return Values(Unavailable("unconverged", reason), columns)
        return Values(ends.top, columns)
