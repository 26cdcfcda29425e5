"""The device, its threads and its random number generators."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..spec.sections import Train

COMPILER_CONFIG = "torch._inductor.config"  # a module
COMPILER_VARIABLE = "TORCHINDUCTOR_DETERMINISTIC"  # which that module reads when it is imported


@contextlib.contextmanager
def configured(settings: Train, device: torch.device) -> Iterator[None]:
    """Apply the settings that torch keeps for the whole process, and put them back afterwards."""
    with contextlib.ExitStack() as undo:
        if settings.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            # Together, these are `torch.use_deterministic_algorithms`, without the seconds that it
            # takes to import the compiler.
            undo.enter_context(_deterministic_kernels(settings.deterministic))
            undo.enter_context(_deterministic_compiler(settings.deterministic))
        yield


@contextlib.contextmanager
def _deterministic_kernels(enabled: bool) -> Iterator[None]:
    memory: Any = torch.utils.deterministic
    was_filling = memory.fill_uninitialized_memory
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warning = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        torch._C._set_deterministic_algorithms(enabled, warn_only=False)
        memory.fill_uninitialized_memory = False
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_enabled, warn_only=was_warning)
        memory.fill_uninitialized_memory = was_filling


@contextlib.contextmanager
def _deterministic_compiler(enabled: bool) -> Iterator[None]:
    """The compiler may be imported before the block, in it, or never."""
    old_variable = os.environ.get(COMPILER_VARIABLE)
    compiler: Any = sys.modules.get(COMPILER_CONFIG)
    was_enabled = compiler.deterministic if compiler else old_variable == "1"
    try:
        os.environ[COMPILER_VARIABLE] = "1" if enabled else "0"
        if compiler:
            compiler.deterministic = enabled
        yield
    finally:
        os.environ.pop(COMPILER_VARIABLE, None)
        if old_variable is not None:
            os.environ[COMPILER_VARIABLE] = old_variable
        compiler = sys.modules.get(COMPILER_CONFIG)
        if compiler:
            compiler.deterministic = was_enabled


def autocast(settings: Train, device: torch.device) -> Any:
    """The context in which a forward pass has the spec's precision."""
    return torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bfloat16")


def seed_everything(seed: int) -> None:
    """Seed the global generators of torch, numpy and Python."""
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)


def rng_state(device: torch.device) -> dict[str, Any]:
    """The state of every global generator that a plugin might draw from."""
    algorithm, keys, *rest = np.random.get_state()  # noqa: NPY002
    state = {
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *rest),  # a checkpoint can hold no array
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Take back what `rng_state` gave, which may have been on another kind of device."""
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
