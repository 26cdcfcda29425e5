"""How each matrix has grown from the base model's, and the scales that follow from that.

A layer learns features at any width if the spectral norm of its update goes as
sqrt(fan-out / fan-in) (Yang, Simon and Bernstein, arXiv 2310.17813). Every factor here is relative
to the base model, and so is 1 at the base width.
"""

import math
from collections.abc import Callable

import attrs

from rgcore import InputError, Model

Shape = tuple[int, int]  # (rows, columns), which is (fan-out, fan-in) unless it is an embedding


@attrs.frozen
class Growth:
    """One matrix, in this model and in the base model."""

    role: str
    shape: Shape
    base_shape: Shape

    @property
    def fan_in_ratio(self) -> float:
        """How many times as many inputs each output sums. An embedding looks up a single one."""
        if self.role == "embedding":
            return 1.0
        return self.shape[1] / self.base_shape[1]

    @property
    def initial_factor(self) -> float:
        """The size of its initial entries, over that in the base model."""
        if self.role == "head":
            # The features come to align with the head, so its terms add up and do not cancel.
            return 1 / self.fan_in_ratio
        return 1 / math.sqrt(self.fan_in_ratio)

    @property
    def adam_factor(self) -> float:
        """Adam moves each entry by about the rate, and the moves align with the layer's input."""
        return 1 / self.fan_in_ratio

    def spectral_factor(self, update_norm: Callable[[int, int], float]) -> float:
        """For a rule whose update has the spectral norm `update_norm(rows, columns)` at rate 1."""
        rate = self._wanted_norm(self.shape) / update_norm(*self.shape)
        base_rate = self._wanted_norm(self.base_shape) / update_norm(*self.base_shape)
        return rate / base_rate

    def _wanted_norm(self, shape: Shape) -> float:
        rows, columns = shape
        if self.role == "embedding":  # one input at a time, and the columns are its outputs
            return math.sqrt(columns)
        return math.sqrt(rows / columns)


def grown_matrices(model: Model, base: Model) -> dict[str, Growth]:
    """The matrices whose shapes differ from the base model's. Refuses one that it cannot scale."""
    parameters = dict(model.module.named_parameters())
    base_parameters = dict(base.module.named_parameters())
    unmatched = parameters.keys() ^ base_parameters.keys()
    if unmatched:
        raise InputError(
            f"mup: only one of the model and its base has {min(unmatched)}. They may differ in "
            "width alone, and no other intervention may replace a layer."
        )

    grown = {}
    for name, parameter in parameters.items():
        base_parameter = base_parameters[name]
        # Biases and gains need no scaling under Adam.
        if parameter.ndim < 2 or parameter.shape == base_parameter.shape:
            continue
        role = model.role(name)
        if role not in ("hidden", "head", "embedding"):
            raise InputError(
                f"mup cannot scale {name}: it grows with the width, and is not a plain matrix."
            )
        rows, columns = parameter.flatten(1).shape
        base_rows, base_columns = base_parameter.flatten(1).shape
        grown[name] = Growth(role, (rows, columns), (base_rows, base_columns))
    return grown


def check_embedding_scales(model: Model, base: Model) -> None:
    """Refuse a model that itself multiplies its embeddings by a function of the width."""
    for name, layer in model.module.named_modules():
        scale = getattr(layer, "embed_scale", None)  # as transformers calls it
        if scale is not None and scale != base.module.get_submodule(name).embed_scale:
            raise InputError(
                f"mup cannot scale this model: {name} multiplies the embeddings by a number that "
                "changes with the width."
            )
