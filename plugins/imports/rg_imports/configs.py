"""Config classes for things that have none. Each option is unset until a spec gives it."""

import functools
import inspect
import keyword
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any, ClassVar, Literal

import attrs
import torch

import rgcore
from rgcore import REQUIRED, option

from .calls import Call
from .models import DATA_ARGUMENTS, build_model
from .optimizers import AUX_NAMES, Arguments, build_optimizer, wants_muon_groups
from .signatures import Signature, is_subclass, option_type

Fields = dict[str, tuple[Any, Any]]  # an option's type, and its attrs field
_Globs = tuple[str, ...]
_Roles = dict[Literal["hidden", "head", "embedding", "none"], _Globs]


@attrs.frozen(kw_only=True)
class _Adapted:
    """The base of the classes that are made here."""

    _target: ClassVar[Any]
    _signature: ClassVar[Signature]
    _own: ClassVar[Collection[str]]  # the options that are rg's, not the target's
    _builder: ClassVar[Callable[..., Any]]

    def build(self, *arguments: Any) -> Any:
        options = attrs.asdict(self, recurse=False).items()
        given = {key: value for key, value in options if value is not None}
        own = {key: given.pop(key) for key in self._own if key in given}
        cls = type(self)
        return cls._builder(Call(cls._target, cls._signature, given), own, *arguments)


@functools.cache
def config_class(kind: str, target: Any, keys: frozenset[str]) -> type | None:
    is_torchs = is_subclass(target, torch.nn.Module, torch.optim.Optimizer)
    if inspect.isclass(target) and hasattr(target, "build") and not is_torchs:
        signature = Signature.of(target)
        return _make(target, signature, _fields(signature, keys), {}, _build_plain)
    if kind not in ("model", "optimizer"):
        return None
    if is_subclass(target, torch.optim.Optimizer if kind == "model" else torch.nn.Module):
        raise rgcore.InputError(f"{target.__name__} is no {kind}.")
    return (_model_config if kind == "model" else _optimizer_config)(target, keys)


def _build_plain(call: Call, _: Mapping[str, Any], *arguments: Any) -> Any:
    return call().build(*arguments)


def _model_config(target: Any, keys: frozenset[str]) -> type:
    signature = Signature.of(target)
    own: Fields = {"roles": (_Roles, option(None, "For each role, matrices or globs."))}
    fields = _fields(signature, keys - own.keys(), optional=DATA_ARGUMENTS)
    return _make(target, signature, fields, own, build_model)


def _optimizer_config(target: Any, keys: frozenset[str]) -> type:
    signature = Signature.of(target)
    arguments = Arguments.of(signature)
    if arguments.base:  # whose options are all the rest
        own: Fields = {}
        signature = Signature.of(target, named_only=True)
        fields = _fields(signature, keys)
        base = rgcore.component("optimizer", REQUIRED, "What it wraps.", takes_rest=True)
        fields[arguments.base] = rgcore.Component, base
    else:
        own = {"min_lr": (float, option(None, "Floor of the schedule.", ge=0))}
        own |= _routing_fields() if arguments.parameters else {}
        fields = _fields(signature, keys - own.keys())
        for ours, theirs in AUX_NAMES.items() if wants_muon_groups(target) else ():
            if theirs in fields:
                fields[theirs] = fields[theirs][0], option(None, "", one_of=ours)
    for supplied in (arguments.parameters, arguments.module):
        fields.pop(supplied, None)
    return _make(target, signature, fields, own, build_optimizer)


def _routing_fields() -> Fields:
    def aux(name: str, kind: Any, doc: str, **bounds: float) -> Fields:
        return {name: (kind, option(None, doc, one_of=name, **bounds))}

    return {
        "applies_to": (Literal["all", "hidden"], option(None, "AdamW gets the other parameters.")),
        "to_optimizer": (_Globs, option(None, "Parameters, or globs, for it whatever their role.")),
        "to_adamw": (_Globs, option(None, "The same for AdamW.")),
        **aux("aux_lr", float, "AdamW's peak learning rate.", gt=0),
        **aux("aux_min_lr", float, "AdamW's floor.", ge=0),
        **aux("aux_betas", tuple[float, float], "AdamW's betas.", ge=0, lt=1),
        **aux("aux_eps", float, "Added to AdamW's denominator.", gt=0),
        **aux("aux_weight_decay", float, "AdamW's decay, of matrices only.", ge=0),
    }


def _fields(signature: Signature, keys: Collection[str], optional: Collection[str] = ()) -> Fields:
    fields: Fields = {}
    for name, parameter in signature.parameters.items():
        is_required = parameter.default is Parameter.empty and name not in optional
        fields[name] = option_type(parameter), option(REQUIRED if is_required else None, "")
    for key in sorted(keys) if signature.is_open else ():
        fields.setdefault(key, (Any, option(None, "")))
    return {name: field for name, field in fields.items() if _can_be_a_field(name)}


def _can_be_a_field(name: str) -> bool:
    is_a_name = name.isidentifier() and not keyword.iskeyword(name)
    return is_a_name and not name.startswith("_") and name not in ("build", "self")


def _make(
    target: Any, signature: Signature, fields: Fields, own: Fields, builder: Callable[..., Any]
) -> type:
    """Where the target has an option of one of our names, it is the target's."""
    own = {name: field for name, field in own.items() if name not in fields}
    body = {name: field for name, (_, field) in (fields | own).items()}
    body["__annotations__"] = {name: kind for name, (kind, _) in (fields | own).items()}
    body |= {"_target": target, "_signature": signature, "_own": tuple(own), "_builder": builder}
    return attrs.frozen(type("Adapted", (_Adapted,), body), kw_only=True)
