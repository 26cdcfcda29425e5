"""Sizes a large model before any of its weights exist."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..base.errors import InputError, is_out_of_memory
from ..base.memory import in_binary_units, memory_limit

T = TypeVar("T")
# Bytes of weights. A smaller model is just built: the meta device can take seconds to start.
SMALL_MODEL = 2**28


class _OverBudget(BaseException):
    """Passes through any `except Exception` of a plugin."""


def build_within_memory(name: str, build: Callable[[], T], check: Callable[[T], None]) -> T:
    """`build()`, once it has passed `check`. It may be called again, so it must seed itself."""
    try:
        with _budget(SMALL_MODEL):
            built = build()
    except (_OverBudget, MemoryError, RuntimeError) as error:
        if not (isinstance(error, _OverBudget) or is_out_of_memory(error)):
            raise
    else:
        check(built)
        return built
    limit, cause = memory_limit()
    try:
        with _budget(limit):
            outline = _on_meta_device(build)
        if outline is not None:
            check(outline)
        with _budget(limit):
            built = build()
    except _OverBudget:
        raise InputError(
            f"The weights of {name} do not fit in memory: {cause} {in_binary_units(limit)}. "
            "Make the model smaller."
        ) from None
    if outline is None:
        check(built)
    return built


def _on_meta_device(build: Callable[[], T]) -> T | None:
    """With shapes and no values, or None for a build that needs values."""
    with contextlib.suppress(Exception), torch.device("meta"):  # a real fault will show again
        return build()
    return None


@contextlib.contextmanager
def _budget(limit: int) -> Iterator[None]:
    """Stops this thread once it has made that many bytes of parameters, before they are filled."""
    thread, total = threading.get_ident(), 0
    made = WeakIdKeyDictionary()  # a tied parameter counts once

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        is_new = threading.get_ident() == thread and parameter not in made
        if is_new and not nn.parameter.is_lazy(parameter):
            made[parameter] = True
            if (total := total + parameter.nbytes) > limit:
                raise _OverBudget

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
