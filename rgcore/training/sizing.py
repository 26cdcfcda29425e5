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
    """Return `build()`, once it has passed `check`.

    A small model is built and then checked. A large one is checked first, from its shapes alone.
    So `build` may be called up to three times, and must seed itself.
    """
    small = _build_if_small(build)
    if small is not None:
        check(small)
        return small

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


def _build_if_small(build: Callable[[], T]) -> T | None:
    try:
        with _budget(SMALL_MODEL):
            return build()
    except _OverBudget:
        return None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return None


def _on_meta_device(build: Callable[[], T]) -> T | None:
    """The model with shapes and no values, or None for a build that needs values."""
    with contextlib.suppress(Exception), torch.device("meta"):  # a real fault will show again
        return build()
    return None


@contextlib.contextmanager
def _budget(limit: int) -> Iterator[None]:
    """Stops this thread once it has made that many bytes of parameters, before they are filled."""
    thread = threading.get_ident()
    total = 0
    made = WeakIdKeyDictionary()  # a tied parameter counts once

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        is_new = threading.get_ident() == thread and parameter not in made
        if is_new and not nn.parameter.is_lazy(parameter):
            made[parameter] = True
            total += parameter.nbytes
            if total > limit:
                raise _OverBudget

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
