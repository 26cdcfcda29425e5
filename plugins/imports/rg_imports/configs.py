"""Config classes for things that have none. Each option is unset until a spec gives it."""

import functools
import inspect
import keyword
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any, ClassVar, Literal, NamedTuple

import attrs
import torch

import rgcore
from rgcore import REQUIRED, option

from .calls import Call
from .data.torch_dataset import build_dataset
from .models import DATA_ARGUMENTS, build_model
from .optimizers import AUX_NAMES, Arguments, build_optimizer, wants_muon_groups
from .signatures import Signature, is_subclass, option_type

_Globs = tuple[str, ...]
_Roles = dict[Literal["hidden", "head", "embedding", "none"], _Globs]


class _Field(NamedTuple):
    """One option of a config class that is being made."""

    annotation: Any
    definition: Any  # its attrs field


_Fields = dict[str, _Field]


@attrs.frozen(kw_only=True)
class _Adapted:
    """The base of the classes that are made here."""

    _target: ClassVar[Any]
    _signature: ClassVar[Signature]
    _own: ClassVar[Collection[str]]  # the options that are rg's, not the target's
    _builder: ClassVar[Callable[..., Any]]

    def build(self, *arguments: Any) -> Any:
        options = attrs.asdict(self, recurse=False)
        given = {key: value for key, value in options.items() if value is not None}
        own = {key: given.pop(key) for key in self._own if key in given}

        cls = type(self)
        call = Call(cls._target, cls._signature, given)
        return cls._builder(call, own, *arguments)


@functools.cache
def config_class(kind: str, target: Any, keys: frozenset[str]) -> type | None:
    """A config class for a class or function, to which a spec gives the options `keys`."""
    is_torch_class = is_subclass(target, torch.nn.Module, torch.optim.Optimizer)
    if inspect.isclass(target) and hasattr(target, "build") and not is_torch_class:
        return _plain_config(target, keys)

    if kind == "model":
        if is_subclass(target, torch.optim.Optimizer):
            raise rgcore.InputError(f"{target.__name__} is no model.")
        return _model_config(target, keys)
    if kind == "optimizer":
        if is_subclass(target, torch.nn.Module):
            raise rgcore.InputError(f"{target.__name__} is no optimizer.")
        return _optimizer_config(target, keys)
    if kind == "dataset":
        if is_torch_class:
            raise rgcore.InputError(f"{target.__name__} is no data set.")
        return _dataset_config(target, keys)
    return None


def _plain_config(target: Any, keys: frozenset[str]) -> type:
    """For a class that has a config's `build`, but is no attrs class."""

    def build(call: Call, _own: Mapping[str, Any], *arguments: Any) -> Any:
        return call().build(*arguments)

    signature = Signature.of(target)
    return _make_class(target, signature, _target_fields(signature, keys), {}, build)


def _model_config(target: Any, keys: frozenset[str]) -> type:
    signature = Signature.of(target)
    own = {"roles": _Field(_Roles, option(None, "For each role, matrices or globs."))}
    fields = _target_fields(signature, keys - own.keys(), optional=DATA_ARGUMENTS)
    return _make_class(target, signature, fields, own, build_model)


def _dataset_config(target: Any, keys: frozenset[str]) -> type:
    signature = Signature.of(target)
    own = {
        "validation": _Field(int, option(None, "Examples held out for validation.", ge=1)),
        "test": _Field(int, option(None, "Examples held out for test.", ge=1)),
        "classes": _Field(int, option(None, "By default one more than the largest label.", ge=1)),
    }
    fields = _target_fields(signature, keys - own.keys())
    return _make_class(target, signature, fields, own, build_dataset)


def _optimizer_config(target: Any, keys: frozenset[str]) -> type:
    signature = Signature.of(target)
    arguments = Arguments.of(signature)
    own: _Fields = {}

    if arguments.base:  # a wrapper; any option that it does not name is its base's
        signature = Signature.of(target, named_only=True)
        fields = _target_fields(signature, keys)
        base = rgcore.component("optimizer", REQUIRED, "What it wraps.", takes_rest=True)
        fields[arguments.base] = _Field(rgcore.Component, base)
    else:
        own["min_lr"] = _Field(float, option(None, "Floor of the schedule.", ge=0))
        if arguments.parameters:
            own |= _routing_fields()
        fields = _target_fields(signature, keys - own.keys())
        if wants_muon_groups(target):
            _allow_one_spelling(fields)

    # rg supplies these two.
    fields.pop(arguments.parameters, None)
    fields.pop(arguments.module, None)
    return _make_class(target, signature, fields, own, build_optimizer)


def _allow_one_spelling(fields: _Fields) -> None:
    """A spec may set an inner AdamW's option by rg's name or by the optimizer's, but not both."""
    for ours, theirs in AUX_NAMES.items():
        if theirs in fields:
            fields[theirs] = _Field(fields[theirs].annotation, option(None, "", one_of=ours))


def _routing_fields() -> _Fields:
    """The options that divide the parameters between an optimizer and AdamW."""

    def routing(annotation: Any, doc: str) -> _Field:
        return _Field(annotation, option(None, doc))

    def aux(name: str, annotation: Any, doc: str, **bounds: float) -> _Fields:
        field = option(None, doc, one_of=name, part_of=None, **bounds)
        return {name: _Field(annotation, field)}

    return {
        "applies_to": routing(Literal["all", "hidden"], "AdamW gets the other parameters."),
        "to_optimizer": routing(_Globs, "Parameters, or globs, for it whatever their role."),
        "to_adamw": routing(_Globs, "The same for AdamW."),
        **aux("aux_lr", float, "AdamW's peak learning rate.", gt=0),
        **aux("aux_min_lr", float, "AdamW's floor.", ge=0),
        **aux("aux_betas", tuple[float, float], "AdamW's betas.", ge=0, lt=1),
        **aux("aux_eps", float, "Added to AdamW's denominator.", gt=0),
        **aux("aux_weight_decay", float, "AdamW's decay, of matrices only.", ge=0),
    }


def _target_fields(
    signature: Signature, keys: Collection[str], optional: Collection[str] = ()
) -> _Fields:
    """A field for each of the target's parameters, and for all `keys` if it takes any keyword."""
    fields = {}
    for name, parameter in signature.parameters.items():
        is_required = parameter.default is Parameter.empty and name not in optional
        default = REQUIRED if is_required else None
        fields[name] = _Field(option_type(parameter), option(default, ""))

    if signature.is_open:
        for key in sorted(keys):
            fields.setdefault(key, _Field(Any, option(None, "")))
    return {name: field for name, field in fields.items() if _can_be_a_field(name)}


def _can_be_a_field(name: str) -> bool:
    is_a_name = name.isidentifier() and not keyword.iskeyword(name)
    return is_a_name and not name.startswith("_") and name not in ("build", "self")


def _make_class(
    target: Any, signature: Signature, fields: _Fields, own: _Fields, builder: Callable[..., Any]
) -> type:
    """The config class. Where the target has an option of one of our names, it is the target's."""
    own = {name: field for name, field in own.items() if name not in fields}
    all_fields = fields | own

    body = {name: field.definition for name, field in all_fields.items()}
    body["__annotations__"] = {name: field.annotation for name, field in all_fields.items()}
    body |= {"_target": target, "_signature": signature, "_own": tuple(own), "_builder": builder}
    return attrs.frozen(type("Adapted", (_Adapted,), body), kw_only=True)
