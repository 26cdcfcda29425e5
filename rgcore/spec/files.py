"""Reads a spec's TOML, from the user's file or from one that ships with rg."""

import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from ..base.console import note
from ..base.errors import InputError, suggest

MAX_SPEC_BYTES = 2**20
MAX_DEPTH = 100
TOO_DEEP = f"A key or a value is nested more than {MAX_DEPTH} deep."

# One part of a dotted key: bare, in double quotes, or in single quotes.
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{MAX_DEPTH}}}")


def read_spec_file(path: Path) -> dict[str, Any]:
    """The file's tables. A missing specs/NAME.toml stands for the shipped spec of that name."""
    file = path.expanduser()
    if not file.exists():
        file = _shipped_spec(path)
    if file.is_dir():
        raise InputError(f"{path} is a folder; a spec is a TOML file.")

    with file.open("rb") as opened:
        data = opened.read(MAX_SPEC_BYTES + 1)
    if len(data) > MAX_SPEC_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is too large for a spec.")

    try:
        return parse_toml(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """`tomllib.loads`, but text that is nested too deep is refused with a message."""
    # For a dotted key, tomllib takes time and memory by the square of its length.
    if _LONG_KEY.search(text):
        raise InputError(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(TOO_DEEP) from None


def shipped_specs() -> dict[str, Path]:
    """The specs that come with rg, by file name."""
    folder = resources.files("_rg_bundled.specs")
    return {file.name: Path(str(file)) for file in folder.iterdir() if file.name.endswith(".toml")}


def _shipped_spec(path: Path) -> Path:
    specs = shipped_specs()
    if path.parent != Path("specs"):
        hint = f" The shipped one is specs/{path.name}." if path.name in specs else ""
        raise InputError(f"{path} does not exist.{hint}")
    if path.name not in specs:
        raise InputError(f"{path} is neither here nor shipped with rg. {suggest(path.name, specs)}")
    note(f"{path} is not here, so this is the spec of that name that ships with rg.")
    return specs[path.name]
