"""The Python API as Markdown, from the source's own docstrings and comments."""

import ast
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import rgcore

MODULES = ("rgcore.flows", "rgcore.optim", "rgcore.factors", "rgcore.kernels", "rgcore.testing")


class Entry(NamedTuple):
    name: str
    signature: str
    doc: str
    members: tuple["Entry", ...] = ()


class Source:
    """One module's file."""

    def __init__(self, module):
        text = Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
        self.lines, self.body = text.splitlines(), ast.parse(text).body

    def entries(self, statements, owner=None):
        """Of the public names that these statements define. A later one replaces an overload."""
        found = {}
        for node in statements:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                found |= self.entries(node.body, owner="self")
            elif isinstance(node, ast.FunctionDef) and owner != "self":
                found[node.name] = Entry(node.name, _signature(node), ast.get_docstring(node) or "")
            elif isinstance(node, ast.ClassDef) and owner is None:
                found[node.name] = self._class(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                fields = (x for x in self._fields(node, owner) if x.name not in found)
                found |= {field.name: field for field in fields}
        return {k: x for k, x in found.items() if not k.startswith("_") or k == "__call__"}

    def _class(self, node):
        made = [x for x in node.body if isinstance(x, ast.FunctionDef) and x.name == "__init__"]
        members = tuple(self.entries(node.body, owner="class").values())
        signature = _signature(made[0]).removesuffix(" -> None") if made else ""
        return Entry(node.name, signature, ast.get_docstring(node) or "", members)

    def _fields(self, node, owner):
        """A field is described by the comment after it, or else by those above it."""
        doc, above = self.lines[node.end_lineno - 1].partition("  # ")[2], node.lineno - 1
        while not doc and self.lines[above - 1].lstrip().startswith("# "):
            above -= 1
        doc = doc or " ".join(x.lstrip()[2:] for x in self.lines[above : node.lineno - 1])
        kind = f": {ast.unparse(node.annotation)}" if isinstance(node, ast.AnnAssign) else ""
        for target in getattr(node, "targets", None) or [node.target]:
            for each in getattr(target, "elts", [target]):
                parent, _, name = ast.unparse(each).rpartition(".")
                if name.isidentifier() and parent == ("self" if owner == "self" else ""):
                    value = "" if owner else f" = {ast.unparse(node.value)}"
                    yield Entry(name, value or kind, doc)


def _signature(node):
    result = ast.unparse(node.returns) if node.returns else "None"
    if any("property" in ast.unparse(each) for each in node.decorator_list):
        return f": {result}"
    return f"({re.sub(r'^(self|cls)(, |$)', '', ast.unparse(node.args))}) -> {result}"


def entries(module):
    """What a public module offers: its `__all__`, or else all that it defines."""
    loaded = importlib.import_module(module)
    if not hasattr(loaded, "__all__"):
        source = Source(module)
        return list(source.entries(source.body).values())
    lazy = rgcore._LAZY if loaded is rgcore else {}
    homes = dict(lazy)
    for node in Source(module).body:
        for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
            homes[alias.name] = importlib.util.resolve_name(
                "." * node.level + (node.module or alias.name), loaded.__package__
            )
    return [_entry(name, homes.get(name, module)) for name in sorted({*loaded.__all__, *lazy})]


def _entry(name, home):
    source = Source(home)
    return source.entries(source.body)[name]


def lines():
    yield from ("# Python reference", "", "Generated from the code by `make docs`.", "")
    for module in ("rgcore", *MODULES):
        yield from (f"## `{module}`", "", importlib.import_module(module).__doc__.strip(), "")
        for entry in entries(module):
            yield from (f"### `{entry.name}`", "")
            yield from (f"`{entry.name}{entry.signature}`", "") if entry.signature else ()
            yield from (entry.doc, "")
            for member in entry.members:
                yield f"- `{member.name}{member.signature}`: {' '.join(member.doc.split())}"
            yield from [""] * bool(entry.members)


def undocumented():
    for module in ("rgcore", *MODULES):
        for entry in entries(module):
            yield from [f"{module}.{entry.name}"] * (not entry.doc)
            yield from (f"{entry.name}.{each.name}" for each in entry.members if not each.doc)
