"""A digest of a plugin's or a user's source, which shows an edit that a version does not."""

import ast
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .no_options import NoOptions

_KNOWN_BY_VERSION = ("rgcore", "torch")  # so their files are not read, even in a source checkout
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_IGNORED_FOLDERS = {"tests", ".ipynb_checkpoints"}


def source_digest(plugin: object, provides: Mapping[str, Mapping[str, Any]]) -> str:
    """Of a module's whole package. A plugin that is no module counts by its components' classes."""
    if isinstance(plugin, ModuleType) and _has_file(plugin):
        return _as_loaded(plugin, _package_digest)
    sources = []
    for offers in provides.values():
        sources += [_source_of(offer) for offer in offers.values()]
    return _digest(sources)


def module_digest(*modules: ModuleType) -> str:
    """Of the modules that name and define something. A script or a prompt has none."""
    digests = [_as_loaded(module, file_digest) for module in modules if _has_file(module)]
    return _digest(digest.encode() for digest in digests)


def file_digest(file: Path) -> str:
    """Of a file, with all that it imports from its own folder or package."""
    return _digest(each.read_bytes() for each in own_files(file))


def own_files(file: Path) -> list[Path]:
    """A file, and all that it imports from its folder or package. A library's file stands alone."""
    if _LIBRARY_FOLDERS.intersection(file.parts):
        return [file]

    # A library may also be elsewhere, as with pip install --target. The installer lists its files.
    root = import_root(file)
    installed = b"".join(b"\n" + each.read_bytes() for each in root.glob("*.dist-info/RECORD"))

    files = [file]
    for importer in files:  # the list grows, until every import has been followed
        line_start = b"\n%b," % os.fsencode(importer.relative_to(root).as_posix())
        if line_start in installed:
            continue
        imported = {each for each in _possible_imports(importer, root) if each.is_file()}
        files += sorted(imported.difference(files))
    return files


def import_root(file: Path) -> Path:
    """The folder that a file's imports start from: the nearest above it that is no package."""
    for folder in file.parents:
        if not (folder / "__init__.py").exists():
            return folder
    return file.parent


def _has_file(module: ModuleType) -> bool:
    return bool(module.__spec__ and module.__spec__.has_location)


def _possible_imports(file: Path, root: Path) -> Iterator[Path]:
    """Where the modules that a file imports would be, if they were under `root`."""
    for level, name in _imported_names(file):
        parts = name.split(".")
        is_relative = 0 < level <= len(file.parents)
        folder = file.parents[level - 1] if is_relative else root
        if parts[0] in _KNOWN_BY_VERSION or not folder.is_relative_to(root):
            continue
        for part in parts:
            yield folder / f"{part}.py"
            yield folder / part / "__init__.py"
            folder /= part


def _imported_names(file: Path) -> Iterator[tuple[int, str]]:
    """Each dotted name that a file imports, after the number of dots that lead up to it."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError):  # running it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield 0, alias.name
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            for alias in node.names:
                yield node.level, prefix + alias.name


def _as_loaded(module: ModuleType, digest: Callable[[Path], str]) -> str:
    """The digest of a module's file when it was first asked for, since an edit loads nothing.

    It is kept on the module's spec, which a reload replaces.
    """
    known = vars(module.__spec__).setdefault("rg_digests", {})
    if digest.__name__ not in known:
        known[digest.__name__] = digest(Path(inspect.getfile(module)))
    return str(known[digest.__name__])


def _package_digest(file: Path) -> str:
    """Of the outermost package that holds the file, or of the file alone if there is none."""
    package = file.parent
    is_in_package = (package / "__init__.py").exists()
    if not is_in_package or file.is_relative_to(Path(__file__).parent):
        return _digest([file.read_bytes()])
    while (package.parent / "__init__.py").exists():
        package = package.parent

    sources = []
    for path in sorted(package.rglob("*.py")):
        is_ignored = _IGNORED_FOLDERS.intersection(path.relative_to(package).parts)
        if path.is_file() and not is_ignored:
            sources.append(path.read_bytes())
    return _digest(sources)


def _source_of(offer: Any) -> bytes:
    """The file that defines a class, since it builds other things there; in a script, the class."""
    if isinstance(offer, type) and issubclass(offer, NoOptions):
        offer = offer.target
        if isinstance(offer, str):
            return offer.encode()
    try:
        if offer.__module__ != "__main__":
            return Path(inspect.getfile(offer)).read_bytes()
        return inspect.getsource(offer).encode()
    except (OSError, TypeError):  # it was typed at a prompt
        return b""


def _digest(sources: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        # A checkout on Windows has other line endings, and is the same code.
        digest.update(hashlib.sha256(source.replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()[:12]
