"""What stands in the way of a plugin that has loaded: missing libraries, and shared names.

A plugin imports its libraries only when a component is built, so loading it proves nothing about
them. They are read from its source instead, which runs no more of its code.
"""

import ast
import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..plugin.plugins import Plugin


def clashes(plugin: Plugin, plugins: Sequence[Plugin]) -> list[str]:
    """A sentence for each name that it shares with another plugin."""
    sentences = []
    for other in plugins:
        if other is plugin or other.disabled:
            continue
        name = plugin.name.partition("@")[0]
        if other.name.partition("@")[0] == name:
            sentences.append(f'{other.provider or "Another package"} has a plugin "{name}" too.')
        for kind, offers in plugin.provides.items():
            for shared in sorted(offers.keys() & other.provides.get(kind, {}).keys()):
                sentence = f'The plugin "{other.name}" has the {kind} "{shared}" too.'
                if kind != "command":
                    sentence += f' For this one, write "{plugin.name}:{shared}".'
                sentences.append(sentence)
    return sentences


def missing_libraries(plugin: Plugin) -> list[str]:
    """Those that some part of it imports, with no fallback, and that are not installed."""
    libraries: set[str] = set()
    for file in _source_files(plugin.module):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            libraries.update(_imports(ast.parse(file.read_bytes())))
    packages = {library.partition(".")[0] for library in libraries}
    return sorted(package for package in packages if not _is_installed(package))


def _source_files(module: object) -> list[Path]:
    if not inspect.ismodule(module) or not getattr(module, "__file__", None):
        return []
    file = Path(str(module.__file__))
    if file.name != "__init__.py":
        return [file]
    package = file.parent
    return [each for each in package.rglob("*.py") if not _is_test(each.relative_to(package))]


def _is_test(file: Path) -> bool:
    return "tests" in file.parts or file.name.startswith(("test_", "conftest"))


def _imports(node: ast.AST) -> Iterator[str]:
    """The modules that `import` and `rgcore.require` name, at any depth."""
    match node:
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=str(module), level=0):
            yield module
        case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
            if ast.unparse(function) in ("require", "rgcore.require"):
                yield module
        case ast.If(test=test) if ast.unparse(test).endswith("TYPE_CHECKING"):
            return
        case ast.Try(handlers=handlers) if any(map(_catches_import_error, handlers)):
            return
    for child in ast.iter_child_nodes(node):
        yield from _imports(child)


def _catches_import_error(handler: ast.ExceptHandler) -> bool:
    caught = ast.unparse(handler.type) if handler.type else ""
    return "ImportError" in caught or "ModuleNotFoundError" in caught


def _is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names or sys.modules.get(package):
        return True
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False
