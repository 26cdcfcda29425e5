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
from .routing import Constructor, route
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
_MODULES = ("model", "module")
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
        parameters = _first_among(names, _PARAMETERS)
        module = _first_among(names, _MODULES)
        base = _first_among(names, _BASES)
        if base and isinstance(signature.parameters[base].default, str | int | float | None):
            base = ""  # just an option of that name

        if not (base or module or parameters):
            if not names:
                raise InputError("an optimizer takes the parameters first, and this takes nothing.")
            parameters = names[0]
        return cls(parameters, module, base)


def _first_among(names: list[str], known: tuple[str, ...]) -> str:
    return next((name for name in names if name in known), "")


def wants_muon_groups(target: Any) -> bool:
    """Whether an optimizer has an AdamW inside, for the groups whose "use_muon" is False."""
    for function in constructors(target):
        code = getattr(function, "__code__", None)
        if code and "use_muon" in code.co_consts:
            return True
    return False


def build_optimizer(call: Call, own: Options, model: Model) -> Optimizer:
    """Build the optimizer for a model. `own` are the options that are rg's, and not its own."""
    names = Arguments.of(call.signature)
    module = {names.module: model.module} if names.module else {}
    if names.base:
        return _build_wrapper(call, names, model, module)
    if not names.parameters:  # it picks its parameters from the module
        return _prepared(call, call(**module), own)

    def construct(parameters: list[Any]) -> Any:
        return call(**module, **{names.parameters: parameters})

    if wants_muon_groups(call.target):
        return _build_with_inner_adamw(call, own, model, construct)

    chosen, rest = route(model, own, call.name, construct)
    optimizer = _build_for(chosen, call, own, construct)
    if not rest:
        return optimizer
    check_real("AdamW", model, rest)
    return Joined(optimizer, _build_adamw(rest, call, own))


def _build_for(
    parameters: list[Tensor], call: Call, own: Options, construct: Constructor
) -> Optimizer:
    """Build the optimizer so that only matrices decay."""
    is_known_to_decay = inspect.isclass(call.target) and call.value("weight_decay")
    if not is_known_to_decay:
        # It gets a plain list, as L-BFGS needs. A function's decay shows only once it is built.
        optimizer = _prepared(call, construct(parameters), own)
        if not any(_decays_a_vector(group) for group in optimizer.param_groups):
            return optimizer
    return _prepared(call, construct(_by_decay(parameters)), own)


def _build_with_inner_adamw(
    call: Call, own: Options, model: Model, construct: Constructor
) -> Optimizer:
    """Build a Muon that takes all the parameters, in groups that say which are for its AdamW."""
    chosen, rest = route(model, own, call.name, construct=None)
    settings = _adamw_settings(own)
    muon_groups = [group | {"use_muon": True} for group in _by_decay(chosen)]
    adamw_groups = [settings | group | {"use_muon": False} for group in _by_decay(rest)]
    optimizer = construct(muon_groups + adamw_groups)

    built_adamw_groups = [group for group in optimizer.param_groups if not group["use_muon"]]
    _set_name_and_floor(built_adamw_groups, "adamw", own, "aux_")
    return _prepared(call, optimizer, own)


def _build_adamw(parameters: list[Tensor], call: Call, own: Options) -> RuleOptimizer:
    """rg's own AdamW, for the parameters that the imported optimizer does not get."""
    settings = {**AUX_DEFAULTS, **_adamw_settings(own)}
    name = "aux-adamw" if call.name.lower() == "adamw" else "adamw"
    rule = AdamWRule(settings["betas"], settings["eps"])
    adamw = RuleOptimizer(
        groups(name, parameters, rule, lr=settings["lr"], weight_decay=settings["weight_decay"])
    )
    _set_name_and_floor(adamw.param_groups, name, own, "aux_")
    return adamw


def _adamw_settings(own: Options) -> dict[str, Any]:
    """What the spec sets for AdamW, under the keys of a parameter group."""
    return {key.removeprefix("aux_"): own[key] for key in AUX_NAMES if key in own}


def _by_decay(parameters: list[Tensor]) -> list[dict[str, Any]]:
    """Parameter groups in which only the matrices decay."""
    matrices: dict[str, Any] = {"params": [p for p in parameters if p.ndim > 1]}
    vectors = {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0}
    return [group for group in (matrices, vectors) if group["params"]]


def _decays_a_vector(group: Options) -> bool:
    return bool(group.get("weight_decay")) and any(p.ndim < 2 for p in group["params"])


def _prepared(call: Call, optimizer: Any, own: Options) -> Optimizer:
    """Check that the loop can drive a new optimizer, and mark it with what the loop reads."""
    for member in ("param_groups", "step", "state_dict", "load_state_dict"):
        if not hasattr(optimizer, member):
            kind = type(optimizer).__name__
            raise InputError(f"optimizer: {call.name} gives a {kind}, which has no {member}.")

    main_groups = [group for group in optimizer.param_groups if group.get("use_muon", True)]
    _set_name_and_floor(main_groups, call.name.lower(), own)

    step_arguments = inspect.signature(optimizer.step).parameters
    if "hessian" in step_arguments:
        raise InputError(f"optimizer: {call.name} needs second derivatives, and rg takes none.")
    if hasattr(optimizer, "fused_backward"):
        raise InputError(
            f"optimizer: {call.name} updates during a backward pass of its own, and rg needs the "
            "gradient first."
        )
    if "closure" in step_arguments and step_arguments["closure"].default is Parameter.empty:
        optimizer.needs_closure = True
    return optimizer


def _set_name_and_floor(
    param_groups: list[dict[str, Any]], name: str, own: Options, prefix: str = ""
) -> None:
    """This comes after the constructor, which may refuse keys that it does not know."""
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


def _build_wrapper(call: Call, names: Arguments, model: Model, module: Options) -> Optimizer:
    """The base is built first, so that it can be any optimizer that a spec can name."""
    base = call.options[names.base].build(model)
    supplied = {**module, names.base: base}

    def base_class(_: object, /, **defaults: Any) -> Any:
        """Stands in for the class of the base, for a wrapper that builds its base itself."""
        for group in base.param_groups:
            group.update(defaults)
        return base

    if names.parameters:
        supplied[names.parameters] = base.param_groups
        annotation = call.signature.parameters[names.base].annotation
        takes_instance = is_subclass(annotation, torch.optim.Optimizer)
        if not takes_instance:
            supplied[names.base] = base_class
    wrapper = _prepared(call, call(**supplied), {})

    if names.parameters:
        _check_shared_groups(call, names, wrapper, base)
    inherit_contract(wrapper, base)
    return wrapper


def _check_shared_groups(call: Call, names: Arguments, wrapper: Any, base: Optimizer) -> None:
    """A wrapper and its base share their groups, so they must not want two values for one key."""
    wrapper_keys = call.signature.parameters.keys() & getattr(wrapper, "defaults", {})
    for key in sorted(wrapper_keys - {"foreach"}):  # which changes only the speed
        if any(group.get(key) not in (None, call.value(key)) for group in base.param_groups):
            raise InputError(
                f'optimizer: {call.name} and its {names.base} would both keep "{key}" in the '
                "parameter groups that they share. Choose another base."
            )
