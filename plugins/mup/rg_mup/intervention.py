"""Rescales the weights before the first step, and the rates in every step."""

from typing import Any

import torch
from torch import Tensor

from rgcore import InputError, Intervention, Model, Optimizer, Step, select
from rgcore.optim import AdamWRule

from . import Mup
from .attention import check_head_sizes
from .growth import check_embedding_scales, grown_matrices
from .tied_head import output_gains, tied_matrix


class Scaler(Intervention):
    """Gives a model the scales that muP derives from its base model."""

    def __init__(self, config: Mup, model: Model) -> None:
        base = _base_model(config, model)
        self._grown = grown_matrices(model, base)
        if self._grown:
            check_head_sizes(model.module, base.module)
            check_embedding_scales(model, base)
        self._multipliers = self._output_multipliers(model, base)
        self._rescale_weights(model, base)

        self._trained = model.parameters()
        skipped = select(self._trained, config.skip, "mup's skip")
        scaled = self._grown.keys() | self._multipliers.keys()
        self.needs_rates = [
            name for name in self._trained if name in scaled and name not in skipped
        ]
        self.needs_updates = ()
        self._rate_factors: dict[str, float] = {}

    def see_optimizer(self, optimizer: Optimizer) -> None:
        """Work out each rate's factor, which depends on the rule that updates the parameter."""
        groups = {}
        for group in optimizer.param_groups:
            groups.update({id(parameter): group for parameter in group["params"]})

        for name in self.needs_rates:
            group = groups[id(self._trained[name])]
            factor = self._rate_factor(name, group, optimizer)
            self._rate_factors[name] = factor
            # A step decays by rate x weight_decay, and that product must not change with the width.
            if group.get("weight_decay"):
                group["weight_decay"] /= factor

    def before_step(self, step: Step) -> None:
        for name, factor in self._rate_factors.items():
            step.set_rate(name, factor * step.rate(name))

    def _output_multipliers(self, model: Model, base: Model) -> dict[str, float]:
        """The factor on each parameter of the last norm, if the head is tied and has grown."""
        tied = tied_matrix(model)
        if tied is None or tied not in self._grown:
            return {}
        growth = self._grown[tied]
        return dict.fromkeys(output_gains(base), growth.base_shape[1] / growth.shape[1])

    @torch.no_grad()
    def _rescale_weights(self, model: Model, base: Model) -> None:
        """Sizes are measured, since a model's own initialisation may already depend on width."""
        for name, growth in self._grown.items():
            weights = model.module.get_parameter(name)
            wanted = growth.initial_factor * _root_mean_square(base.module.get_parameter(name))
            actual = _root_mean_square(weights)
            weights.mul_(torch.where(actual > 0, wanted / actual, 1.0))  # some start at zero
        for name, multiplier in self._multipliers.items():
            model.module.get_parameter(name).mul_(multiplier)

    def _rate_factor(self, name: str, group: dict[str, Any], optimizer: Optimizer) -> float:
        rule = group.get("rule")
        if isinstance(rule, AdamWRule) or type(optimizer) is torch.optim.AdamW:
            if name in self._multipliers:
                return self._multipliers[name]
            return self._grown[name].adam_factor

        update_norm = getattr(rule, "update_spectral_norm", None)
        if update_norm is None or name not in self._grown:
            raise InputError(
                f"mup does not know how the rate of {name} scales under this optimizer. "
                'Use "adamw", "torch.optim.AdamW", "muon" or "muon-plus".'
            )
        return self._grown[name].spectral_factor(update_norm)


def _base_model(config: Mup, model: Model) -> Model:
    if model.rebuild is None:
        raise InputError("mup needs a model that a spec has built, to build it at the base width.")
    try:
        return model.rebuild(config.base)
    except InputError as error:
        raise InputError(f"mup cannot build its base model. {error}") from error


def _root_mean_square(weights: Tensor) -> Tensor:
    return weights.double().square().mean().sqrt()
