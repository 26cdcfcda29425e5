"""What a spec names by an import path, as torch.optim.NAdam, or by a file, as mine.py:Net."""

import contextlib
import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import attrs

from ..base.errors import InputError, describe, suggest
from .code_digest import file_digest, import_root, module_digest, own_files

_NAME = r"[^\W\d]\w*"
_IN_FILE = re.compile(rf"(?P<file>.+\.py):(?P<member>{_NAME}(?:\.{_NAME})*)")
_IN_MODULE = re.compile(rf"{_NAME}(?:\.{_NAME})+(?::{_NAME}(?:\.{_NAME})*)?")

# The modules that users' files have imported from beside them. A file in another folder may have
# neighbours of the same names, so these leave `sys.modules` before that file is run.
_imported_by_files: set[str] = set()


class Imported(NamedTuple):
    """The class or function at a path, and a digest of its code."""

    target: Any
    digest: str


@attrs.frozen
class Unimported:
    """The config of a path that nothing has asked to import."""

    use: str

    def refusal(self) -> InputError:
        """Why it cannot be built."""
        return InputError(
            f'"{self.use}" is code named by its path, which only rg run, rg check and rg sweep '
            "import. Name an installed component in its place; rg new-plugin makes one."
        )

    def build(self, *_: object) -> None:
        """Always refuses."""
        raise self.refusal()


def is_path(use: str) -> bool:
    """Whether a value of `use` is spelt as an import path or as FILE.py:NAME."""
    return bool(_IN_FILE.fullmatch(use) or _IN_MODULE.fullmatch(use))


def anchored(value: Any) -> Any:
    """Part of a spec, with each FILE.py:NAME made absolute, so that it runs from any folder."""
    if isinstance(value, dict):
        return {key: anchored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [anchored(item) for item in value]
    in_file = _IN_FILE.fullmatch(value) if isinstance(value, str) else None
    if not in_file:
        return value
    file = os.path.abspath(os.path.expanduser(in_file["file"]))
    return f"{file}:{in_file['member']}"


def without_folder(use: str) -> str:
    """FILE.py:NAME with only the file's own name. Any other value of `use` stays as it is."""
    return os.path.basename(use) if _IN_FILE.fullmatch(use) else use


def digest_on_disk(use: str) -> str:
    """Of a file's code, without running it. Empty for a module, or a file that is not here."""
    in_file = _IN_FILE.fullmatch(use)
    if in_file and os.path.isfile(in_file["file"]):
        return file_digest(Path(in_file["file"]))
    return ""


def import_path(use: str) -> Imported:
    """Run the code at an anchored path."""
    in_file = _IN_FILE.fullmatch(use)
    if in_file:
        module = _run_file(Path(in_file["file"]))
        target = _member(module, in_file["member"].split("."), in_file["file"])
        return Imported(target, vars(module)["__rg_digest__"])

    if use.endswith(".py"):
        raise InputError(f'name a class or a function of that file, as in "{use}:Net".')
    module, names = _import_longest_module(use.replace(":", ".").split("."))
    target = _member(module, names, module.__name__)
    return Imported(target, module_digest(module, inspect.getmodule(target) or module))


def _import_longest_module(parts: list[str]) -> tuple[ModuleType, list[str]]:
    """The innermost module that a dotted path goes through, and the parts after it."""
    package, *names = parts
    with _importing(package):
        try:
            module = importlib.import_module(package)
        except ModuleNotFoundError as error:
            if error.name != package:  # the package is there, and lacks a library
                raise
            as_file = f"{'/'.join(parts[:-1])}.py:{parts[-1]}"
            raise InputError(
                f'there is no module {package}. Install it, or name a file, as in "{as_file}".'
            ) from None

        while len(names) > 1 and names[0] in _submodules(module):
            module = importlib.import_module(f"{module.__name__}.{names.pop(0)}")
    return module, names


def _submodules(module: Any) -> set[str]:
    return {each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))}


def _member(owner: Any, names: list[str], where: str) -> Any:
    """The class or function that a chain of attributes leads to. Messages call `owner` `where`."""
    for name in names:
        with _importing(where):  # a library may import its members lazily
            member = getattr(owner, name, None)
        if member is None:
            public = [each for each in (*dir(owner), *_submodules(owner)) if each[:1] != "_"]
            # Of a class SOAP and its module soap, `suggest` keeps whichever comes later.
            advice = suggest(name, sorted(public, reverse=True))
            raise InputError(f"{where} has no {name}. {advice}")
        owner = member
        where = f"{where}.{name}"

    if not callable(owner):
        raise InputError(f"{where} is a {type(owner).__name__}, not a class or a function.")
    return owner


def _run_file(file: Path) -> ModuleType:
    """Run a file, once for each state of its code. Like a script, it can import its neighbours."""
    if not os.path.isfile(file):
        raise InputError(f"there is no file {file}.")
    name = f"rg_file_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    digest = file_digest(file)
    if getattr(sys.modules.get(name), "__rg_digest__", None) == digest:
        return sys.modules[name]

    root = import_root(file)
    own_modules = {_module_name(each, root) for each in own_files(file)}
    for stale in own_modules & _imported_by_files:
        sys.modules.pop(stale, None)
    _imported_by_files.update(own_modules - sys.modules.keys())

    module = ModuleType(name)
    module.__file__ = str(file)
    module.__package__ = ".".join(file.parent.relative_to(root).parts)
    sys.modules[name] = module
    importlib.invalidate_caches()
    sys.path.insert(0, str(root))
    try:
        with _importing(str(file)):
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(root))

    # A function may import a neighbour later. The folder goes last, so that it hides nothing.
    if len(own_modules) > 1 and str(root) not in sys.path:
        sys.path.append(str(root))
    vars(module)["__rg_digest__"] = digest
    return module


def _module_name(file: Path, root: Path) -> str:
    parts = file.relative_to(root).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


@contextlib.contextmanager
def _importing(where: str) -> Iterator[None]:
    """Whatever the user's code raises here becomes one message, with the line if it is known."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # --json keeps standard output for itself
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        at_line = ""
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.filename == where:
                at_line = f", at line {frame.lineno}"
        raise InputError(f"importing {where} failed{at_line}: {describe(error)}") from error
