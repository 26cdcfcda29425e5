"""Decides which parameters get Muon, Muon+ and AdamW."""

from rgcore import InputError, Model, select

from . import Muon


def route(config: Muon, model: Model) -> dict[str, str]:
    """Map each trainable parameter's name to its rule: "muon", "muon-plus" or "adamw"."""
    routes = _routes_in_spec(config, model)
    for name in model.parameters():
        if name not in routes:
            routes[name] = config.default_rule if _is_hidden(model, name) else "adamw"
    return routes


def _routes_in_spec(config: Muon, model: Model) -> dict[str, str]:
    """The rules of the parameters that `to_muon`, `to_muon_plus` and `to_adamw` name."""
    parameters = model.parameters()
    options = (
        ("muon", "optimizer.to_muon", config.to_muon),
        ("muon-plus", "optimizer.to_muon_plus", config.to_muon_plus),
        ("adamw", "optimizer.to_adamw", config.to_adamw),
    )
    routes: dict[str, str] = {}
    for rule, key, patterns in options:
        for name in select(parameters, patterns, key):
            if name in routes:
                raise InputError(f"optimizer: {name} is sent to both {routes[name]} and {rule}.")
            if rule != "adamw" and parameters[name].ndim < 2:
                raise InputError(f"{key} matches {name}, which is not a matrix.")
            routes[name] = rule
    return routes


def _is_hidden(model: Model, name: str) -> bool:
    """Whether the parameter is a hidden matrix, or a factor of one."""
    role = model.role(name)
    if role == "factor":
        role = model.owner(name).role
    return role == "hidden"
