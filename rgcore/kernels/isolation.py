"""Keeps a caller's global settings and rg's work apart, in both directions."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """torch and numpy as a new process has them, whatever block the caller is in.

    Afterwards the caller has its own settings again, and its random numbers go on where they were.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(own_generators(starts_cuda=False))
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
        _set(undo, torch.backends.mkldnn, "enabled", True)
        _set(undo, torch.backends.cudnn, "benchmark", False)
        yield


@contextlib.contextmanager
def own_generators(*, starts_cuda: bool = True) -> Iterator[None]:
    """Put the global random number generators back afterwards.

    Reading a GPU's generator starts CUDA, after which a process cannot use it in a forked child.
    Without `starts_cuda`, the GPUs' generators are put back only if CUDA has started already.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    has_cuda = torch.cuda.is_available() if starts_cuda else torch.cuda.is_initialized()
    gpus = range(torch.cuda.device_count()) if has_cuda else ()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _full_precision(undo: contextlib.ExitStack) -> None:
    """Of float32 products, which TF32 or bfloat16 would otherwise stand in for.

    torch's switches form a tree. One that is "none" follows its parent, and reads as its parent's
    value. Writing that value back would cut it off from its parent, so parents are cleared first:
    each switch then reads as what it holds itself.
    """
    backends: Any = torch.backends
    _set(undo, backends, "fp32_precision", "none")
    _set(undo, backends.cudnn, "fp32_precision", "none")  # the parent of all of CUDA's
    if backends.mkldnn.fp32_precision != "none":  # assigning to this one would set the root
        undo.callback(backends.mkldnn.set_flags, _fp32_precision=backends.mkldnn.fp32_precision)
        backends.mkldnn.set_flags(_fp32_precision="none")

    leaves = (backends.cuda.matmul, backends.mkldnn.matmul)
    for leaf in leaves:
        undo.callback(setattr, leaf, "fp32_precision", leaf.fp32_precision)
        leaf.fp32_precision = "ieee"
    # The older switch can be read only while no leaf contradicts it. Setting it sets the leaves.
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _set(undo: contextlib.ExitStack, owner: Any, name: str, value: object) -> None:
    if getattr(owner, name) != value:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
