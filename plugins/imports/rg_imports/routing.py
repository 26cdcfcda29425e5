"""Which parameters an imported optimizer gets, and which go to AdamW."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rgcore import InputError, Model, select

Constructor = Callable[[list[Tensor]], Any]


def route(
    model: Model, options: Mapping[str, Any], name: str, construct: Constructor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Its parameters, and AdamW's. Without `construct` to try it out, it is known to be a Muon."""
    parameters = model.parameters()
    to_it, to_adamw = (
        set(select(parameters, options.get(key, ()), f"optimizer.{key}"))
        for key in ("to_optimizer", "to_adamw")
    )
    for both in sorted(to_it & to_adamw):
        raise InputError(f"optimizer: {both} is sent to both {name} and adamw.")

    @functools.cache
    def refuses(axes: int) -> bool:
        if construct is None:
            return axes < 2
        return axes != 2 and not _can_step(construct, axes) and _can_step(construct, 2)

    is_choosy = any(refuses(parameter.ndim) for parameter in parameters.values())
    applies_to = options.get("applies_to", "hidden" if is_choosy or not construct else "all")
    if applies_to == "all":
        to_it = parameters.keys() - to_adamw
    for each in (each for each in parameters if each in to_it and refuses(parameters[each].ndim)):
        shape = "x".join(map(str, parameters[each].shape))
        raise InputError(f"optimizer: {name} cannot take {each} ({shape}). Leave it to AdamW.")
    hidden = {x for x in parameters if _is_hidden(model, x) and not refuses(parameters[x].ndim)}
    to_it |= hidden - to_adamw
    if not to_it:
        raise InputError(
            f"optimizer: no parameter is left for {name}. Name some with to_optimizer, or give "
            "the model's matrices the role hidden."
        )
    if len(to_it) == len(parameters) and applies_to == "all":
        for key in (key for key in options if key.startswith("aux_")):
            raise InputError(
                f"optimizer.{key} has no effect, since {name} gets every parameter. "
                'Add applies_to = "hidden" to leave the others to AdamW.'
            )
    chosen: list[Tensor] = [parameter for each, parameter in parameters.items() if each in to_it]
    return chosen, [parameter for each, parameter in parameters.items() if each not in to_it]


def _is_hidden(model: Model, name: str) -> bool:
    role = model.role(name)
    return (model.owner(name).role if role == "factor" else role) == "hidden"


def _can_step(construct: Constructor, axes: int) -> bool:
    """Tries it on a small parameter: no signature says that it takes only matrices."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        parameter = nn.Parameter(torch.randn((8, 8, *[2] * axes)[:axes]))
        parameter.grad = torch.randn_like(parameter)
        try:
            optimizer = construct([parameter])
            with torch.no_grad():
                optimizer.step()
        except Exception:
            return False
    return True
