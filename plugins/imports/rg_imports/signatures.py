"""Which options a constructor really takes, and of what types."""

import inspect
import types
import typing
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal, Union

import attrs
import torch

from rgcore import InputError

from .keywords import group_keys, keyword_use

_NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_TYPE_BY_DEFAULT = {bool: bool, int: int | float, float: float, str: str}


@attrs.frozen
class Signature:
    """A constructor's parameters, with those that it passes on to its parents."""

    parameters: dict[str, Parameter]
    is_open: bool  # it hands further keywords to code that we cannot see

    @classmethod
    def of(cls, target: Any, named_only: bool = False) -> "Signature":
        """Follow **kwargs from a constructor up through its parents', unless `named_only`."""
        parameters: dict[str, Parameter] = {}
        given_by_child: set[str] = set()  # to its parent, and so not the user's to give

        for depth, function in enumerate(constructors(target)):
            own = _parameters(function)
            if inspect.isclass(target):
                own = own[1:]  # without self
            for each in own:
                if each.kind in _NAMED and each.name not in given_by_child:
                    parameters.setdefault(each.name, each if depth == 0 else _optional(each))

            kwargs = [each.name for each in own if each.kind is Parameter.VAR_KEYWORD]
            if not kwargs or named_only:
                break
            use = keyword_use(function, kwargs[0])
            if use is None:
                return cls(parameters, is_open=True)

            keys = use.keys_read
            is_open = use.go_elsewhere
            if is_open and is_subclass(target, torch.optim.Optimizer):
                keys = keys | group_keys(target)  # they have become the groups' defaults
                is_open = False
            for key in sorted(keys):
                parameters.setdefault(key, Parameter(key, Parameter.KEYWORD_ONLY, default=None))

            if is_open or not use.reach_parent:
                return cls(parameters, is_open)
            given_by_child |= use.given_to_parent
        return cls(parameters, is_open=False)


def is_subclass(target: Any, *parents: type) -> bool:
    """As `issubclass`, but False for what is no class."""
    return inspect.isclass(target) and issubclass(target, parents)


def constructors(target: Any) -> list[Any]:
    """A class's __init__ and those of its parents, or else the function itself."""
    if not inspect.isclass(target):
        return [target]

    functions = []
    for cls in target.__mro__:
        is_base = cls in (object, torch.nn.Module, torch.optim.Optimizer)
        if not is_base and vars(cls).get("__init__"):
            functions.append(vars(cls)["__init__"])
    if not functions and is_subclass(target, torch.optim.Optimizer):
        return [torch.optim.Optimizer.__init__]
    return functions


def option_type(parameter: Parameter) -> Any:
    """What a spec may give, by the parameter's annotation or else its default."""
    if parameter.annotation is not Parameter.empty:
        return _spec_type(parameter.annotation)
    if isinstance(parameter.default, Path):
        return Path
    return _TYPE_BY_DEFAULT.get(type(parameter.default), Any)


def _spec_type(annotation: Any) -> Any:
    """As much of an annotation as a spec can be checked against. The rest becomes Any."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation in (bool, int, float, str, Path) or origin is Literal:
        return annotation
    if origin in (Union, types.UnionType):
        return _union_type(arguments)
    if origin in (tuple, list) and arguments:
        members = tuple(each if each is ... else _spec_type(each) for each in arguments)
        return origin[members]
    return Any


def _union_type(arguments: tuple[Any, ...]) -> Any:
    # TOML can say neither None nor a tensor.
    members = [_spec_type(each) for each in arguments if each not in (type(None), torch.Tensor)]
    if not members or Any in members:
        return Any
    members.sort(key=lambda member: member is not Path)  # before str, so it is made absolute
    return Union[tuple(members)]  # noqa: UP007


def _parameters(function: Any) -> list[Parameter]:
    """A function's parameters, with their annotations as types."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(
            f"{function!r} has no signature to check options against. Call it from a function."
        ) from None
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return [each.replace(annotation=_resolved(each.annotation, names)) for each in parameters]


def _resolved(annotation: Any, names: dict[str, Any]) -> Any:
    """Evaluate one annotation alone, since another may name what only type checkers import."""
    if not isinstance(annotation, str):
        return annotation
    try:
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, names)["it"]
    except Exception:
        return Parameter.empty


def _optional(parameter: Parameter) -> Parameter:
    """A child may well give its parent's required arguments by position."""
    default = None if parameter.default is Parameter.empty else parameter.default
    return parameter.replace(default=default, kind=Parameter.KEYWORD_ONLY)
