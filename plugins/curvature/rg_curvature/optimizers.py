"""Adam's preconditioner, and the edge of stability of the optimizers that have a known one.

On a quadratic loss, an optimizer diverges along any direction whose curvature is above its *edge*.
Full-batch training tends to rise to that edge and stay near it: see Cohen et al., arXiv 2103.00065
for gradient descent and momentum, and 2207.14484 for Adam.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from rgcore import Probe, Unavailable

# Others keep buffers of the same names and step otherwise, so these are known by their names.
SGD = ("SGD", "SgdRule")
ADAM = ("Adam", "AdamW", "AdamWRule")


def adam_scales(probe: Probe, names: Iterable[str]) -> list[Tensor] | Unavailable:
    """P^-1/2 for each parameter, where P is what Adam has divided its last update by.

    P^-1 H has the eigenvalues of P^-1/2 H P^-1/2, which is symmetric.
    """
    scales = []
    for name in names:
        settings = probe.optimizer_settings(name)
        state = probe.optimizer_state(name)
        if not settings:
            return Unavailable("degenerate", f"rg knows of no optimizer that has updated {name}")
        if settings["algorithm"] not in ADAM:
            return Unavailable("degenerate", f"{name} is not trained by Adam or AdamW")
        if "exp_avg_sq" not in state:
            return Unavailable("degenerate", f"Adam has not updated {name} yet")

        second_moment = state.get("max_exp_avg_sq", state["exp_avg_sq"])  # AMSGrad has the first
        if second_moment.itemsize < 4:
            second_moment = second_moment.float()
        bias_correction = 1 - settings["betas"][1] ** float(state["step"])
        denominator = (second_moment / bias_correction).sqrt() + settings["eps"]
        scales.append(denominator.rsqrt())
    return scales


def edge_of_stability(
    probe: Probe, names: Iterable[str], is_preconditioned: bool, tolerance: float
) -> float | None:
    """The edge at this step's rate, if it is known to within the relative tolerance.

    Parameters have different edges if, say, only the matrices decay. The whole model's edge then
    lies between theirs, at a place that depends on the top eigenvector. The lowest is the safe one.
    """
    edges = []
    for name in names:
        edge = _edge(probe.optimizer_settings(name), is_preconditioned)
        if edge is None or edge <= 0:  # in the second case, the decay alone is unstable
            return None
        edges.append(edge)
    lowest = min(edges)
    return lowest if max(edges) - lowest <= tolerance * lowest else None


def _edge(settings: Mapping[str, Any], is_preconditioned: bool) -> float | None:
    if not settings.get("lr"):
        return None
    if is_preconditioned:
        return _adam_edge(settings) if settings["algorithm"] in ADAM else None
    return _sgd_edge(settings) if settings["algorithm"] in SGD else None


def _sgd_edge(settings: Mapping[str, Any]) -> float:
    """SGD adds the weight decay to the gradient, and so to the curvature in every direction."""
    rate = settings["lr"]
    momentum = settings["momentum"]
    if settings["nesterov"]:
        rate *= 1 + 2 * momentum
    elif momentum:
        rate *= 1 - settings.get("dampening", 0)
    return float((2 + 2 * momentum) / rate - settings.get("weight_decay", 0))


def _adam_edge(settings: Mapping[str, Any]) -> float | None:
    """Decoupled decay shrinks the weights by rate * decay, which leaves less room to overshoot.

    Coupled decay adds decay * P^-1 to the matrix. The sharpness alone does not say what that does.
    """
    rate = settings["lr"]
    momentum = settings["betas"][0]
    decay = settings.get("weight_decay", 0)
    is_decoupled = settings["algorithm"] != "Adam" or settings.get("decoupled_weight_decay")
    if decay and not is_decoupled:
        return None
    # Adam's momentum is a mean, and not a sum.
    return float((2 - rate * decay) * (1 + momentum) / (rate * (1 - momentum)))
