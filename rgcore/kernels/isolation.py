"""Keeps a caller's global settings and rg's work apart, in both directions."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """torch and numpy as a new process has them, whatever block the caller is in."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.enter_context(np.errstate(all="warn", under="ignore"))
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                undo.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":  # only then, since it slows every operation
            undo.enter_context(torch.device("cpu"))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        _full_precision(undo)
        for owner, name, value in (
            (torch.backends.mkldnn, "enabled", True),
            (torch.backends.cudnn, "benchmark", False),
        ):
            _set(undo, owner, name, value)
        yield


@contextlib.contextmanager
def own_generators() -> Iterator[None]:
    """Put the global random number generators back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _full_precision(undo: contextlib.ExitStack) -> None:
    """Of float32 products. torch has two switches for it, and objects if they disagree."""
    backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    if all(backend.fp32_precision in ("none", "ieee") for backend in backends):
        return
    for backend in backends:
        undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    with contextlib.suppress(RuntimeError):  # the caller has used only the newer switch
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _set(undo: contextlib.ExitStack, owner: Any, name: str, value: object) -> None:
    if getattr(owner, name) != value:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
