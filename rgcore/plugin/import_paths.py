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
from typing import Any

import attrs

from ..base.errors import InputError, describe, suggest
from .code_digest import file_digest, import_root, module_digest, own_files

_NAME = r"[^\W\d]\w*"
_IN_FILE = re.compile(rf"(.+\.py):({_NAME}(?:\.{_NAME})*)")
_IN_MODULE = re.compile(rf"{_NAME}(?:\.{_NAME})+(?::{_NAME}(?:\.{_NAME})*)?")
_imported_by_files: set[str] = (
    set()
)  # modules beside them, which another file may have namesakes of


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
    return bool(_IN_FILE.fullmatch(use) or _IN_MODULE.fullmatch(use))


def anchored(value: Any) -> Any:
    """Part of a spec, with each FILE.py:NAME made absolute, so that it runs from any folder."""
    if isinstance(value, dict):
        return {key: anchored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(anchored, value))
    if isinstance(value, str) and (found := _IN_FILE.fullmatch(value)):
        return f"{os.path.abspath(os.path.expanduser(found[1]))}:{found[2]}"
    return value


def without_folder(use: str) -> str:
    return os.path.basename(use) if _IN_FILE.fullmatch(use) else use


def digest_on_disk(use: str) -> str:
    """Of a file's code, without running it. Empty for a module, or a file that is not here."""
    found = _IN_FILE.fullmatch(use)
    return file_digest(Path(found[1])) if found and os.path.isfile(found[1]) else ""


def import_path(use: str) -> tuple[Any, str]:
    """The class or function at an anchored path, and a digest of its code."""
    if found := _IN_FILE.fullmatch(use):
        module = _run_file(Path(found[1]))
        return _member(module, found[2].split("."), found[1]), vars(module)["__rg_digest__"]
    if use.endswith(".py"):
        raise InputError(f'name a class or a function of that file, as in "{use}:Net".')
    parts = use.replace(":", ".").split(".")
    module, rest = _longest_module(parts)
    target = _member(module, rest, module.__name__)
    return target, module_digest(module, inspect.getmodule(target) or module)


def _longest_module(parts: list[str]) -> tuple[ModuleType, list[str]]:
    with _importing(parts[0]):
        try:
            module = importlib.import_module(parts[0])
        except ModuleNotFoundError as error:
            if error.name != parts[0]:
                raise
            raise InputError(
                f"there is no module {parts[0]}. Install it, or name a file, as in "
                f'"{"/".join(parts[:-1])}.py:{parts[-1]}".'
            ) from None
        for at, part in enumerate(parts[1:-1], 1):
            if part not in _submodules(module):
                return module, parts[at:]
            module = importlib.import_module(f"{module.__name__}.{part}")
    return module, parts[-1:]


def _submodules(module: Any) -> set[str]:
    return {each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))}


def _member(owner: Any, names: list[str], where: str) -> Any:
    for name in names:
        with _importing(where):  # a library may import its members lazily
            member = getattr(owner, name, None)
        if member is None:
            public = [x for x in (*dir(owner), *_submodules(owner)) if not x.startswith("_")]
            # Of SOAP and the module soap, the suggestion keeps the later.
            raise InputError(
                f"{where} has no {name}. {suggest(name, sorted(public, reverse=True))}"
            )
        owner, where = member, f"{where}.{name}"
    if not callable(owner):
        raise InputError(f"{where} is a {type(owner).__name__}, not a class or a function.")
    return owner


def _run_file(file: Path) -> ModuleType:
    """Once for each state of its code. It can import the files beside it, as a script can."""
    if not os.path.isfile(file):
        raise InputError(f"there is no file {file}.")
    name = f"rg_file_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    digest, root = file_digest(file), import_root(file)
    if getattr(sys.modules.get(name), "__rg_digest__", None) == digest:
        return sys.modules[name]
    beside = {_module_name(each, root) for each in own_files(file)}
    for stale in beside & _imported_by_files:
        sys.modules.pop(stale, None)
    _imported_by_files.update(beside - sys.modules.keys())
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(file), ".".join(file.parent.relative_to(root).parts)
    importlib.invalidate_caches()
    sys.path.insert(0, str(root))
    try:
        with _importing(str(file)):
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(root))
    if len(beside) > 1 and str(root) not in sys.path:
        sys.path.append(str(root))  # for an import inside a function; last, so it hides nothing
    vars(module)["__rg_digest__"] = digest
    return module


def _module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


@contextlib.contextmanager
def _importing(where: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # which --json keeps for itself
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", at line {frame.lineno}" for frame in frames if frame.filename == where]
        raise InputError(
            f"importing {where} failed{lines[-1] if lines else ''}: {describe(error)}"
        ) from error
