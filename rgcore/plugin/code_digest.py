"""A digest of a plugin's source, which shows an edit that its version does not."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


def source_digest(plugin: object, provides: Mapping[str, Mapping[str, Any]]) -> str:
    """Of a module's whole package. A plugin that is no module counts by its components' classes."""
    if isinstance(plugin, ModuleType) and plugin.__spec__ and plugin.__spec__.has_location:
        return _digest_as_loaded(plugin)
    offers = [offer for offers in provides.values() for offer in offers.values()]
    return _digest(map(_source_of, offers))


def _digest_as_loaded(module: ModuleType) -> str:
    """Kept on the module's spec, which a reload replaces: an edit alone loads nothing."""
    known = vars(module.__spec__)
    if "rg_digest" not in known:
        known["rg_digest"] = _package_digest(Path(inspect.getfile(module)))
    return str(known["rg_digest"])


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
