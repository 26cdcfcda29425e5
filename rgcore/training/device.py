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

COMPILER_CONFIG, COMPILER_VARIABLE = "torch._inductor.config", "TORCHINDUCTOR_DETERMINISTIC"


@contextlib.contextmanager
def configured(settings: Train, device: torch.device) -> Iterator[None]:
    """Apply the settings that torch keeps for the whole process, and put them back afterwards."""
    with contextlib.ExitStack() as undo:
        if settings.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            undo.enter_context(_deterministic(settings.deterministic))
        yield


@contextlib.contextmanager
def _deterministic(on: bool) -> Iterator[None]:
    """`torch.use_deterministic_algorithms`, without the seconds it takes to import the compiler."""
    memory: Any = torch.utils.deterministic
    fills, variable = memory.fill_uninitialized_memory, os.environ.get(COMPILER_VARIABLE)
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    compiler: Any = sys.modules.get(COMPILER_CONFIG)
    compiler_was_on = compiler.deterministic if compiler else variable == "1"
    try:
        torch._C._set_deterministic_algorithms(on, warn_only=False)
        memory.fill_uninitialized_memory = False
        os.environ[COMPILER_VARIABLE] = str(int(on))  # read if the compiler is imported later
        if compiler:
            compiler.deterministic = on
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned)
        memory.fill_uninitialized_memory = fills
        os.environ.pop(COMPILER_VARIABLE, None)
        if variable is not None:
            os.environ[COMPILER_VARIABLE] = variable
        if COMPILER_CONFIG in sys.modules:
            compiler = sys.modules[COMPILER_CONFIG]
            compiler.deterministic = compiler_was_on


def autocast(settings: Train, device: torch.device) -> Any:
    return torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bfloat16")


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)


def rng_state(device: torch.device) -> dict[str, Any]:
    """Of every global generator that a plugin might draw from."""
    name, keys, *rest = np.random.get_state()  # noqa: NPY002
    state = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    state["numpy"] = (name, np.asarray(keys).tolist(), *rest)
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
