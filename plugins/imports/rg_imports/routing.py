"""Which parameters an imported optimizer gets, and which go to AdamW."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rgcore import InputError, Model, select

Constructor = Callable[[list[Any]], Any]  # builds the optimizer, from parameters or groups of them


def route(
    model: Model, options: Mapping[str, Any], optimizer: str, construct: Constructor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters of the named optimizer, and those of AdamW.

    `construct` builds the optimizer for a trial. Without it, the optimizer is known to be a Muon.
    """
    parameters = model.parameters()
    chosen = set(select(parameters, options.get("to_optimizer", ()), "optimizer.to_optimizer"))
    to_adamw = set(select(parameters, options.get("to_adamw", ()), "optimizer.to_adamw"))
    if chosen & to_adamw:
        name = min(chosen & to_adamw)
        raise InputError(f"optimizer: {name} is sent to both {optimizer} and adamw.")

    refused = _refused_parameters(parameters, construct)
    default = "hidden" if refused or construct is None else "all"
    applies_to = options.get("applies_to", default)
    if applies_to == "all":
        chosen = parameters.keys() - to_adamw
    for name in refused:
        if name in chosen:
            shape = "x".join(map(str, parameters[name].shape))
            raise InputError(
                f"optimizer: {optimizer} cannot take {name} ({shape}). Leave it to AdamW."
            )

    hidden = {name for name in parameters if _is_hidden(model, name)}
    chosen |= hidden.difference(refused, to_adamw)
    if not chosen:
        raise InputError(
            f"optimizer: no parameter is left for {optimizer}. Name some with to_optimizer, or "
            "give the model's matrices the role hidden."
        )
    if len(chosen) == len(parameters) and applies_to == "all":
        _check_no_adamw_options(options, optimizer)

    own: list[Tensor] = [p for name, p in parameters.items() if name in chosen]
    rest: list[Tensor] = [p for name, p in parameters.items() if name not in chosen]
    return own, rest


def _check_no_adamw_options(options: Mapping[str, Any], optimizer: str) -> None:
    unused = [key for key in options if key.startswith("aux_")]
    if unused:
        raise InputError(
            f"optimizer.{unused[0]} has no effect, since {optimizer} gets every parameter. "
            'Add applies_to = "hidden" to leave the others to AdamW.'
        )


def _is_hidden(model: Model, name: str) -> bool:
    """Whether a parameter is a hidden matrix, or a factor of one."""
    role = model.role(name)
    if role == "factor":
        role = model.owner(name).role
    return role == "hidden"


def _refused_parameters(
    parameters: Mapping[str, Tensor], construct: Constructor | None
) -> list[str]:
    """The names of the parameters whose number of axes the optimizer cannot take."""
    all_axes = {parameter.ndim for parameter in parameters.values()}
    refused_axes = {axes for axes in all_axes if _refuses(construct, axes)}
    return [name for name, parameter in parameters.items() if parameter.ndim in refused_axes]


def _refuses(construct: Constructor | None, axes: int) -> bool:
    if construct is None:
        return axes < 2
    # An optimizer that fails the trial on a matrix too has some other reason.
    return axes != 2 and not _can_step(construct, axes) and _can_step(construct, 2)


def _can_step(construct: Constructor, axes: int) -> bool:
    """Try the optimizer on a small parameter, since no signature says what shapes it takes."""
    shape = [8 if axis < 2 else 2 for axis in range(axes)]
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        parameter = nn.Parameter(torch.randn(shape))
        parameter.grad = torch.randn_like(parameter)
        try:
            optimizer = construct([parameter])
            with torch.no_grad():
                optimizer.step()
        except Exception:
            return False
    return True
