"""Optional dependencies."""

import importlib
from types import ModuleType

from .errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import a library that only one feature needs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"This needs {package}, which is not installed. Run: pip install {package} "
            f'(or, in a checkout of rg: pip install ".[{extra}]")'
        ) from error
