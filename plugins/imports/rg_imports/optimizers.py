"""Builds anybody's optimizer: which parameters it gets, in which groups, and around what."""

import inspect
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import attrs
import torch
from torch import Tensor

from rgcore import InputError, Model, Optimizer
from rgcore.optim import AdamWRule, RuleOptimizer, check_real, groups

from .calls import Call
from .joined import Joined, inherit_contract
from .routing import route
from .signatures import Signature, constructors, is_subclass

Options = Mapping[str, Any]
# The options of `muon` for its AdamW, and their names where an optimizer has an AdamW inside.
AUX_NAMES = {
    "aux_lr": "adamw_lr",
    "aux_betas": "adamw_betas",
    "aux_eps": "adamw_eps",
    "aux_weight_decay": "adamw_wd",
}
AUX_DEFAULTS: Options = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.01}
_BASES = ("base_optimizer", "optimizer", "base", "inner_optimizer", "optimizer_class")
_PARAMETERS = ("params", "parameters", "param_groups")


@attrs.frozen
class Arguments:
    """The names under which a constructor takes what rg supplies; "" for what it does not take."""

    parameters: str
    module: str
    base: str  # another optimizer

    @classmethod
    def of(cls, signature: Signature) -> "Arguments":
        names = list(signature.parameters)
        base, module, parameters = (
            next((name for name in names if name in known), "")
            for known in (_BASES, ("model", "module"), _PARAMETERS)
        )
        if base and isinstance(signature.parameters[base].default, str | int | float | None):
            base = ""  # just an option of that name
        if not (base or module or parameters):
            if not names:
                raise InputError("an optimizer takes the parameters first, and this takes nothing.")
            parameters = names[0]
        return cls(parameters, module, base)


def wants_muon_groups(target: Any) -> bool:
    """Whether it has an AdamW inside, for the groups whose "use_muon" is False."""
    codes = (getattr(function, "__code__", None) for function in constructors(target))
    return any("use_muon" in code.co_consts for code in codes if code)


def build_optimizer(call: Call, own: Options, model: Model) -> Optimizer:
    names = Arguments.of(call.signature)
    module = {names.module: model.module} if names.module else {}
    if names.base:
        return _wrapper(call, names, model, module)
    if not names.parameters:
        return _finished(call, call(**module), own)

    def construct(parameters: list[Any]) -> Any:
        return call(**module, **{names.parameters: parameters})

    has_adamw = wants_muon_groups(call.target)
    chosen, rest = route(model, own, call.name, None if has_adamw else construct)
    aux = {key.removeprefix("aux_"): own[key] for key in AUX_NAMES if key in own}
    if has_adamw:
        flagged = [group | {"use_muon": True} for group in _by_decay(chosen)]
        flagged += [aux | group | {"use_muon": False} for group in _by_decay(rest)]
        optimizer = construct(flagged)
        _label([g for g in optimizer.param_groups if not g["use_muon"]], "adamw", own, "aux_")
        return _finished(call, optimizer, own)
    # Without a decay it gets a plain list, as L-BFGS needs. A function's decay shows only later.
    decays = inspect.isclass(call.target) and call.value("weight_decay")
    optimizer = _finished(call, construct(_by_decay(chosen) if decays else chosen), own)
    if not decays and any(map(_decays_a_vector, optimizer.param_groups)):
        optimizer = _finished(call, construct(_by_decay(chosen)), own)
    if not rest:
        return optimizer
    check_real("AdamW", model, rest)
    aux = {**AUX_DEFAULTS, **aux}
    name = "aux-adamw" if call.name.lower() == "adamw" else "adamw"
    adamw = RuleOptimizer(groups(name, rest, AdamWRule(aux.pop("betas"), aux.pop("eps")), **aux))
    _label(adamw.param_groups, name, own, "aux_")
    return Joined(optimizer, adamw)


def _by_decay(parameters: list[Tensor]) -> list[dict[str, Any]]:
    """Only matrices decay."""
    matrices: dict[str, Any] = {"params": [p for p in parameters if p.ndim > 1]}
    vectors = {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0}
    return [group for group in (matrices, vectors) if group["params"]]


def _decays_a_vector(group: Options) -> bool:
    return bool(group.get("weight_decay")) and any(p.ndim < 2 for p in group["params"])


def _finished(call: Call, optimizer: Any, own: Options) -> Optimizer:
    for member in ("param_groups", "step", "state_dict", "load_state_dict"):
        if not hasattr(optimizer, member):
            kind = type(optimizer).__name__
            raise InputError(f"optimizer: {call.name} gives a {kind}, which has no {member}.")
    main = [group for group in optimizer.param_groups if group.get("use_muon", True)]
    _label(main, call.name.lower(), own)
    arguments = inspect.signature(optimizer.step).parameters
    if "hessian" in arguments:
        raise InputError(f"optimizer: {call.name} needs second derivatives, and rg takes none.")
    if hasattr(optimizer, "fused_backward"):
        raise InputError(
            f"optimizer: {call.name} updates during a backward pass of its own, and rg needs the "
            "gradient first."
        )
    if "closure" in arguments and arguments["closure"].default is Parameter.empty:
        optimizer.needs_closure = True
    return optimizer


def _label(param_groups: list[dict[str, Any]], name: str, own: Options, prefix: str = "") -> None:
    """After the constructor, which may refuse keys that it does not know."""
    for group in param_groups:
        group.setdefault("name", name)
    floor = own.get(f"{prefix}min_lr")
    if floor is None or not param_groups:
        return
    peaks = [float(group.get("lr") or 0) for group in param_groups]
    if floor > max(peaks):
        raise InputError(
            f"optimizer: {prefix}min_lr ({floor}) is above {prefix}lr ({max(peaks)}). Lower it."
        )
    for group, peak in zip(param_groups, peaks, strict=True):
        group["min_lr"] = min(floor, peak)  # a slower group's rate must not climb to the floor


def _wrapper(call: Call, names: Arguments, model: Model, module: Options) -> Optimizer:
    """The base is built first, so that it can be any optimizer that a spec can name."""
    base = call.options[names.base].build(model)
    supplied = {**module, names.base: base}

    def base_class(_: object, /, **defaults: Any) -> Any:
        for group in base.param_groups:
            group.update(defaults)
        return base

    if names.parameters:
        supplied[names.parameters] = base.param_groups
        if not is_subclass(call.signature.parameters[names.base].annotation, torch.optim.Optimizer):
            supplied[names.base] = base_class
    wrapper = _finished(call, call(**supplied), {})
    shared = call.signature.parameters.keys() & getattr(wrapper, "defaults", {})
    for key in sorted(shared - {"foreach"}) if names.parameters else ():
        if any(group.get(key) not in (None, call.value(key)) for group in base.param_groups):
            raise InputError(
                f'optimizer: {call.name} and its {names.base} would both keep "{key}" in the '
                "parameter groups that they share. Choose another base."
            )
    inherit_contract(wrapper, base)
    return wrapper
