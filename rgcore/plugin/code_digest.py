"""A digest of a plugin's or a user's source, which shows an edit that a version does not."""

import ast
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_KNOWN_BY_VERSION = ("rgcore", "torch")  # so their files are not read, even in a source checkout


def source_digest(plugin: object, provides: Mapping[str, Mapping[str, Any]]) -> str:
    """Of a module's whole package. A plugin that is no module counts by its components' classes."""
    if isinstance(plugin, ModuleType) and plugin.__spec__ and plugin.__spec__.has_location:
        return _as_loaded(plugin, _package_digest)
    offers = [offer for offers in provides.values() for offer in offers.values()]
    return _digest(map(_source_of, offers))


def module_digest(*modules: ModuleType) -> str:
    """Of the modules that name and define something. A script or a prompt has none."""
    located = (module for module in modules if module.__spec__ and module.__spec__.has_location)
    return _digest(_as_loaded(module, file_digest).encode() for module in located)


def file_digest(file: Path) -> str:
    return _digest(each.read_bytes() for each in own_files(file))


def own_files(file: Path) -> list[Path]:
    """It, and all that it imports from its own folder or package. A library's file stands alone."""
    files, root = [file], import_root(file)
    if {"site-packages", "dist-packages"} & {*file.parts}:
        return files
    # An installer lists what it has put elsewhere, as with pip install --target.
    installed = b"".join(b"\n" + each.read_bytes() for each in root.glob("*.dist-info/RECORD"))
    for each in files:  # which grows
        if b"\n%b," % os.fsencode(each.relative_to(root).as_posix()) not in installed:
            files += sorted({x for x in _imported_files(each, root) if x.is_file()} - {*files})
    return files


def import_root(file: Path) -> Path:
    """The folder that its imports start from."""
    return next((x for x in file.parents if not (x / "__init__.py").exists()), file.parent)


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    """Where its imports would be, if they were under `root`."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError, RecursionError):  # running it will say so
        return
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            level = getattr(node, "level", 0)
            place = file.parents[level - 1] if 0 < level <= len(file.parents) else root
            is_own = parts[0] not in _KNOWN_BY_VERSION and place.is_relative_to(root)
            for part in parts if is_own else ():
                yield from (place / f"{part}.py", place / part / "__init__.py")
                place /= part


def _as_loaded(module: ModuleType, digest: Callable[[Path], str]) -> str:
    """Kept on the module's spec, which a reload replaces: an edit alone loads nothing."""
    known = vars(module.__spec__).setdefault("rg_digests", {})
    if digest.__name__ not in known:
        known[digest.__name__] = digest(Path(inspect.getfile(module)))
    return str(known[digest.__name__])


def _package_digest(file: Path) -> str:
    root = file.parent
    if not (root / "__init__.py").exists() or file.is_relative_to(Path(__file__).parent):
        return _digest([file.read_bytes()])
    while (root.parent / "__init__.py").exists():
        root = root.parent
    files = sorted(path.relative_to(root) for path in root.rglob("*.py"))
    sources = (root / path for path in files if not {"tests", ".ipynb_checkpoints"} & {*path.parts})
    return _digest(path.read_bytes() for path in sources if path.is_file())


def _source_of(config: type) -> bytes:
    """The file that defines it, since it builds other things there; in a script, itself alone."""
    try:
        if config.__module__ != "__main__":
            return Path(inspect.getfile(config)).read_bytes()
        return inspect.getsource(config).encode()
    except (OSError, TypeError):  # typed at a prompt
        return b""


def _digest(sources: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        digest.update(hashlib.sha256(source.replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()[:12]
