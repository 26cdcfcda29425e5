"""The device, its threads and its random number generators."""

import contextlib
import os
import random
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..spec.sections import Train
from .contracts import Batch


def parse_device(name: str) -> tuple[str, int]:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise InputError(f'train.device must be auto, cpu, mps, cuda or cuda:N, not "{name}".')
    kind, _, index = name.partition(":")
    return kind, int(index or 0)


def choose_device(name: str) -> torch.device:
    present = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        name = next(kind for kind, count in present.items() if count)
    kind, index = parse_device(name)
    if index >= present[kind]:
        raise InputError(f'train.device is "{name}", and torch finds no such device here.')
    return torch.device(name)


@contextlib.contextmanager
def configured(settings: Train, device: torch.device) -> Iterator[None]:
    """Apply the settings that torch keeps for the whole process, and put them back afterwards."""
    with contextlib.ExitStack() as undo:
        if settings.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            undo.callback(_set_deterministic, torch.are_deterministic_algorithms_enabled())
            _set_deterministic(settings.deterministic)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        yield


def _set_deterministic(on: bool) -> None:
    """`torch.use_deterministic_algorithms`, without the seconds it takes to import the compiler."""
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(on)
    else:
        torch.set_deterministic_debug_mode("error" if on else "default")
        os.environ["TORCHINDUCTOR_DETERMINISTIC"] = str(int(on))  # read if it is imported later


def autocast(settings: Train, device: torch.device) -> Any:
    return torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bfloat16")


def move(batch: Batch, device: torch.device) -> Batch:
    def send(tensor: Tensor) -> Tensor:
        if device.type == "cuda":  # from pageable memory, a copy would wait for the GPU
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return send(batch[0]), send(batch[1])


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
