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


def edge_of_stability(probe: Probe, names: Iterable[str], is_preconditioned: bool) -> float | None:
    """The edge at this step's rate, if it is known and all these parameters have the same."""
    edges = {_edge(probe.optimizer_settings(name), is_preconditioned) for name in names}
    return edges.pop() if len(edges) == 1 else None


def _edge(settings: Mapping[str, Any], is_preconditioned: bool) -> float | None:
    rate = settings.get("lr")
    if not rate:
        return None
    algorithms = ADAM if is_preconditioned else SGD
    if settings["algorithm"] not in algorithms:
        return None

    if is_preconditioned:
        momentum = settings["betas"][0]
        rate *= 1 - momentum  # Adam's momentum is a mean, and not a sum
    else:
        momentum = settings["momentum"]
        if settings["nesterov"]:
            rate *= 1 + 2 * momentum
        elif momentum:
            rate *= 1 - settings.get("dampening", 0)
    return float((2 + 2 * momentum) / rate)
