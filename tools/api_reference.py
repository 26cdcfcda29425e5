"""The Python API and the hooks as Markdown, from the source's own docstrings and comments."""

import ast
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import rgcore

MODULES = ("rgcore.flows", "rgcore.optim", "rgcore.factors", "rgcore.kernels", "rgcore.testing")
HOOKS = "rgcore.hookspecs"
PUBLIC_HOOK_GROUPS = {
    "ComponentHooks": "Hooks that offer components",
    "ExtensionHooks": "Hooks that extend rg",
    "RunHooks": "Hooks that follow a run",
}


class Entry(NamedTuple):
    """A public name, as the reference shows it."""

    name: str
    signature: str  # what follows the name: arguments, a type or a value
    doc: str
    members: tuple["Entry", ...] = ()


class Source:
    """One module's file. It is parsed, since only the source has the comments beside fields."""

    def __init__(self, module):
        text = Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
        self.lines = text.splitlines()
        self.body = ast.parse(text).body

    def entries(self, statements=None, scope="module"):
        """The public names that these statements define, by default those of the whole module.

        `scope` is where they stand: "module", "class" or "__init__".
        """
        found = {}
        for node in statements or self.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                found |= self.entries(node.body, "__init__")
            elif isinstance(node, ast.FunctionDef) and scope != "__init__":
                # A later definition replaces an overload.
                found[node.name] = Entry(node.name, _signature(node), ast.get_docstring(node) or "")
            elif isinstance(node, ast.ClassDef) and scope == "module":
                found[node.name] = self._class(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                for field in self._fields(node, scope):
                    found.setdefault(field.name, field)
        return {name: entry for name, entry in found.items() if _is_public(name)}

    def imported_from(self, package):
        """For each name that the module imports relatively, the module that it comes from."""
        homes = {}
        for node in self.body:
            if isinstance(node, ast.ImportFrom) and node.level:
                for alias in node.names:
                    relative = "." * node.level + (node.module or alias.name)
                    homes[alias.name] = importlib.util.resolve_name(relative, package)
        return homes

    def _class(self, node):
        signature = ""
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                signature = _signature(member).removesuffix(" -> None")
        members = tuple(self.entries(node.body, "class").values())
        return Entry(node.name, signature, ast.get_docstring(node) or "", members)

    def _fields(self, node, scope):
        """The constants or attributes that one assignment defines."""
        if scope == "module":
            signature = f" = {ast.unparse(node.value)}"
        elif isinstance(node, ast.AnnAssign):
            signature = f": {ast.unparse(node.annotation)}"
        else:
            signature = ""

        expected_owner = "self" if scope == "__init__" else ""
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for target in targets:
            unpacked = target.elts if isinstance(target, ast.Tuple) else [target]
            for each in unpacked:
                owner, _, name = ast.unparse(each).rpartition(".")
                if name.isidentifier() and owner == expected_owner:
                    yield Entry(name, signature, self._comment(node))

    def _comment(self, node):
        """The comment after a statement, or else those above it."""
        after = self.lines[node.end_lineno - 1].partition("  # ")[2]
        if after:
            return after
        above = []
        for line in reversed(self.lines[: node.lineno - 1]):
            if not line.lstrip().startswith("# "):
                break
            above.insert(0, line.lstrip().removeprefix("# "))
        return " ".join(above)


def _is_public(name):
    return not name.startswith("_") or name == "__call__"


def _signature(node):
    result = ast.unparse(node.returns) if node.returns else "None"
    decorators = [ast.unparse(each) for each in node.decorator_list]
    if any("property" in name or name == "_cached" for name in decorators):
        return f": {result}"
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    return f"({arguments}) -> {result}"


def entries(module):
    """What a public module offers: its `__all__`, or else all that it defines."""
    loaded = importlib.import_module(module)
    source = Source(module)
    if not hasattr(loaded, "__all__"):
        return list(source.entries().values())

    lazy = rgcore._LAZY if loaded is rgcore else {}
    homes = lazy | source.imported_from(loaded.__package__)
    names = sorted({*loaded.__all__, *lazy})
    return [Source(homes.get(name, module)).entries()[name] for name in names]


def hook_entries():
    """The groups of hooks that are promised to third parties."""
    groups = Source(HOOKS).entries()
    return [groups[name]._replace(name=title) for name, title in PUBLIC_HOOK_GROUPS.items()]


def _entry_lines(entry, title):
    yield from (f"### {title}", "")
    if entry.signature:
        yield from (f"`{entry.name}{entry.signature}`", "")
    yield from (entry.doc, "")
    for member in entry.members:
        yield f"- `{member.name}{member.signature}`: {' '.join(member.doc.split())}"
    if entry.members:
        yield ""


def lines():
    """The lines of docs/reference/python.md."""
    yield from ("# Python reference", "", "Generated from the code by `make docs`.", "")
    for module in ("rgcore", *MODULES):
        yield from (f"## `{module}`", "", importlib.import_module(module).__doc__.strip(), "")
        for entry in entries(module):
            yield from _entry_lines(entry, f"`{entry.name}`")

    yield from ("## Hooks", "")
    yield from ("A plugin implements a hook as a function of its name, under `@hookimpl`.", "")
    for group in hook_entries():
        yield from _entry_lines(group, group.name)


def undocumented():
    """The public names that have neither a docstring nor a comment."""
    by_module = {module: entries(module) for module in ("rgcore", *MODULES)}
    by_module[HOOKS] = hook_entries()
    for module, found in by_module.items():
        for entry in found:
            if not entry.doc:
                yield f"{module}.{entry.name}"
            yield from (f"{entry.name}.{each.name}" for each in entry.members if not each.doc)
