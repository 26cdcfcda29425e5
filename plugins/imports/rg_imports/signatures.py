"""Which options a constructor really takes, and of what types.

Many take **kwargs and drop them, so that a misspelt option would pass. Their source tells.
"""

import ast
import inspect
import textwrap
import types
import typing
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal, Union

import attrs
import torch

from rgcore import InputError

_NAMED = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@attrs.frozen
class Signature:
    """A constructor's parameters, with those that it passes on to its parents."""

    parameters: dict[str, Parameter]
    is_open: bool  # it hands further keywords to code that we cannot see

    @classmethod
    def of(cls, target: Any, named_only: bool = False) -> "Signature":
        parameters: dict[str, Parameter] = {}
        passed: set[str] = set()  # by a child to its parent, and so not the user's to give
        for at, function in enumerate(constructors(target)):
            own = _parameters(function)[inspect.isclass(target) :]  # without self
            for each in own:
                if each.kind in _NAMED and each.name not in passed:
                    parameters.setdefault(each.name, each if at == 0 else _optional(each))
            rest = next((each.name for each in own if each.kind is Parameter.VAR_KEYWORD), None)
            if rest is None or named_only:
                break
            if (tree := _tree(function)) is None:
                return cls(parameters, is_open=True)
            keys, uses = _keys_read(tree, rest), _other_uses(tree, rest)
            to_parent = [use for use in uses if _calls_parent(use)]
            is_handed_on = len(uses) > len(to_parent)
            if is_handed_on and is_subclass(target, torch.optim.Optimizer):
                keys |= _group_keys(target)  # they have become the groups' defaults
                is_handed_on = False
            for key in sorted(keys):
                parameters.setdefault(key, Parameter(key, Parameter.KEYWORD_ONLY, default=None))
            if is_handed_on or not to_parent:
                return cls(parameters, is_open=is_handed_on)
            passed |= {keyword.arg for call in to_parent for keyword in call.keywords}
        return cls(parameters, is_open=False)


def is_subclass(target: Any, *parents: type) -> bool:
    return inspect.isclass(target) and issubclass(target, parents)


def constructors(target: Any) -> list[Any]:
    """A class's __init__ and those of its parents, or else the function itself."""
    if not inspect.isclass(target):
        return [target]
    bases = (object, torch.nn.Module, torch.optim.Optimizer)
    own = (vars(cls).get("__init__") for cls in target.__mro__ if cls not in bases)
    inherited = [torch.optim.Optimizer.__init__] * is_subclass(target, torch.optim.Optimizer)
    return [function for function in own if function] or inherited


def option_type(parameter: Parameter) -> Any:
    """What a spec may give, by its annotation or else its default."""
    if parameter.annotation is not Parameter.empty:
        return _spec_type(parameter.annotation)
    by_default = {bool: bool, int: int | float, float: float, str: str}
    if isinstance(parameter.default, Path):
        return Path
    return by_default.get(type(parameter.default), Any)


def _spec_type(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (bool, int, float, str, Path) or origin is Literal:
        return annotation
    if origin in (Union, types.UnionType):
        members = [_spec_type(each) for each in arguments if each not in (type(None), torch.Tensor)]
        members.sort(key=lambda member: member is not Path)  # before str, so it is made absolute
        return Union[tuple(members)] if members and Any not in members else Any  # noqa: UP007
    if origin in (tuple, list) and arguments:
        return origin[tuple(each if each is ... else _spec_type(each) for each in arguments)]
    return Any


def _parameters(function: Any) -> list[Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(
            f"{function!r} has no signature to check options against. Call it from a function."
        ) from None
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return [each.replace(annotation=_resolved(each.annotation, names)) for each in parameters]


def _resolved(annotation: Any, names: dict[str, Any]) -> Any:
    """One at a time, since another may name what is imported only for type checkers."""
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


def _tree(code: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):
        return None


def _lookups(tree: ast.AST, table: str) -> Iterator[tuple[ast.expr, str, bool]]:
    """Each table["key"], .get("key") and "key" in table: the table, the key, and if it is set."""
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(owner, ast.Constant(str(key)), context):
                is_set = isinstance(context, ast.Store)
            case ast.Call(ast.Attribute(owner, "get" | "pop"), [ast.Constant(str(key)), *_]):
                is_set = False
            case ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [owner]):
                is_set = False
            case _:
                continue
        if isinstance(owner, ast.Name) and owner.id == table and key.isidentifier():
            yield owner, key, is_set


def _keys_read(tree: ast.AST, table: str) -> set[str]:
    return {key for _, key, is_set in _lookups(tree, table) if not is_set}


def _other_uses(tree: ast.AST, table: str) -> list[Any]:
    """Where the table goes whole: a call that unpacks it, or else the name itself."""
    looked_up = {owner for owner, _, _ in _lookups(tree, table)}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    unpacked = {each.value: call for call in calls for each in call.keywords if each.arg is None}
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == table)
    return [unpacked.get(name, name) for name in names if name not in looked_up]


def _calls_parent(use: Any) -> bool:
    return isinstance(use, ast.Call) and getattr(use.func, "attr", None) == "__init__"


def _group_keys(optimizer: type) -> set[str]:
    """What it reads from a parameter group and never writes there, as GaLore does "rank"."""
    package = optimizer.__module__.rpartition(".")[0]
    family = [cls for cls in optimizer.__mro__ if cls.__module__.rpartition(".")[0] == package]
    methods = (x for cls in family for x in vars(cls).values())
    trees = filter(None, map(_tree, methods))
    lookups = [lookup for tree in trees for lookup in _lookups(tree, "group")]
    written = {key for _, key, is_set in lookups if is_set}
    return {key for _, key, _ in lookups} - written - {"params", "name"}
