"""What a constructor does with its **kwargs, as far as its source tells.

Many optimizers take **kwargs and drop them, so that a misspelt option would pass.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import attrs


@attrs.frozen
class KeywordUse:
    """Where a constructor's **kwargs go."""

    keys_read: set[str]  # those that it looks up by name
    reach_parent: bool  # whether it passes them all to a parent's __init__
    given_to_parent: set[str]  # the arguments that it sets itself in that call
    go_elsewhere: bool  # whether it passes them all to any other code


@attrs.frozen
class _Lookup:
    """One table["key"], table.get("key"), table.pop("key") or "key" in table."""

    table: ast.expr
    key: str
    is_write: bool


def keyword_use(function: Any, kwargs: str) -> KeywordUse | None:
    """What a function does with its parameter `**kwargs`, or None if it has no source."""
    tree = _syntax_tree(function)
    if tree is None:
        return None

    lookups = list(_lookups(tree, kwargs))
    whole_uses = _whole_uses(tree, kwargs, lookups)
    parent_calls = [use for use in whole_uses if _calls_parent(use)]
    given_to_parent: set[str] = set()
    for call in parent_calls:
        given_to_parent.update(keyword.arg for keyword in call.keywords if keyword.arg)

    return KeywordUse(
        keys_read={lookup.key for lookup in lookups if not lookup.is_write},
        reach_parent=bool(parent_calls),
        given_to_parent=given_to_parent,
        go_elsewhere=len(whole_uses) > len(parent_calls),
    )


def group_keys(optimizer: type) -> set[str]:
    """The keys that an optimizer reads from a group and never writes, such as GaLore's "rank"."""
    lookups: list[_Lookup] = []
    for method in _own_members(optimizer):
        tree = _syntax_tree(method)
        if tree is not None:
            lookups.extend(_lookups(tree, "group"))

    used = {lookup.key for lookup in lookups}
    written = {lookup.key for lookup in lookups if lookup.is_write}
    return used - written - {"params", "name"}


def _own_members(target: type) -> Iterator[Any]:
    """The members of a class, and of those of its parents that are in the same package."""
    package = target.__module__.rpartition(".")[0]
    for cls in target.__mro__:
        if cls.__module__.rpartition(".")[0] == package:
            yield from vars(cls).values()


def _syntax_tree(code: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):
        return None


def _lookups(tree: ast.AST, variable: str) -> Iterator[_Lookup]:
    """Each use of a constant key on the dict of that name."""
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(table, ast.Constant(str(key)), context):
                is_write = isinstance(context, ast.Store)
            case ast.Call(ast.Attribute(table, "get" | "pop"), [ast.Constant(str(key)), *_]):
                is_write = False
            case ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [table]):
                is_write = False
            case _:
                continue
        if _is_variable(table, variable) and key.isidentifier():
            yield _Lookup(table, key, is_write)


def _whole_uses(tree: ast.AST, variable: str, lookups: list[_Lookup]) -> list[Any]:
    """Each use of the dict that is no lookup: the call that unpacks it, or else the name itself."""
    unpacking_calls: dict[ast.AST, ast.Call] = {}  # by the expression after the **
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            unpacking_calls |= {each.value: node for each in node.keywords if each.arg is None}

    looked_up = {lookup.table for lookup in lookups}
    names = [node for node in ast.walk(tree) if _is_variable(node, variable)]
    return [unpacking_calls.get(name, name) for name in names if name not in looked_up]


def _is_variable(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _calls_parent(use: Any) -> bool:
    return isinstance(use, ast.Call) and getattr(use.func, "attr", None) == "__init__"
