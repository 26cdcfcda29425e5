"""From a spec's name for a device to torch's."""

import functools
import os
import re

import torch
from torch.utils import _pytree as pytree

from ..base.errors import InputError

# Earlier ones give wrong products (pytorch/pytorch#193487), and some of them let half-precision
# causal attention see the future (pytorch/pytorch#195910).
FIRST_TORCH_FOR_MPS = (2, 14)


def cpu_has_bfloat16() -> bool:
    """Whether torch can use bfloat16 instructions on this CPU. It reaches them through oneDNN."""
    return torch.backends.mkldnn.is_available() and any(
        torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")
    )


def parse_device(name: str) -> tuple[str, int]:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise InputError(f'train.device must be auto, cpu, mps, cuda or cuda:N, not "{name}".')
    kind, _, index = name.partition(":")
    return kind, int(index or 0)


def choose_device(name: str, key: str = "train.device") -> torch.device:
    """`auto` never takes MPS, where rg is untested."""
    kind, index = parse_device(name)
    # device_count() alone also counts a GPU whose driver is too old to use.
    if kind == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if kind == "cuda" and not (torch.cuda.is_available() and index < torch.cuda.device_count()):
        message = f'{key} is "{name}", and torch can use no such device.'
        if index < torch.cuda.device_count():
            message += " Its driver may be too old for this torch."
        raise InputError(message)
    if kind == "mps":
        _check_mps()
    return torch.device(name)


def _check_mps() -> None:
    if not torch.backends.mps.is_available():
        raise InputError('train.device is "mps", and torch can use no such device.')
    if tuple(map(int, torch.__version__.split(".")[:2])) < FIRST_TORCH_FOR_MPS:
        raise InputError(
            f'train.device is "mps", where torch {torch.__version__} can give wrong matrix '
            'products without an error. Set train.device = "cpu", or install torch 2.14 or later.'
        )


def analysis_gpus(name: str, home: torch.device | None = None) -> list[torch.device]:
    """The GPUs to share the matrices among. `home` is where the weights are, if they are live.

    Only an analysis of files, in a process of its own, takes every GPU. A job has chosen its
    device, and the others may be in use.
    """
    device = choose_device(name, "analysis.device")
    if device.type != "cuda":
        return []
    if device.index is not None:
        return [device]

    if home is not None and home.type == "cuda":
        return [_with_index(home)]
    is_one_of_several_ranks = os.environ.get("WORLD_SIZE", "1") != "1" or (
        torch.distributed.is_available() and torch.distributed.is_initialized()
    )
    if home is None and not is_one_of_several_ranks:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if name == "auto":
        return []
    return [_with_index(device)]


def gpu_of(weights: object) -> torch.device | None:
    """The GPU that holds these modules, state dicts or tensors, if one does."""
    for leaf in pytree.tree_leaves(weights):
        tensors = leaf.parameters() if isinstance(leaf, torch.nn.Module) else [leaf]
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                return tensor.device
    return None


def _with_index(gpu: torch.device) -> torch.device:
    """A plain "cuda" is the calling thread's current GPU, which other threads do not share."""
    if gpu.index is not None:
        return gpu
    return torch.device("cuda", torch.cuda.current_device())


@functools.cache
def load_linear_algebra(gpu: torch.device) -> None:
    """Call it before several threads use `torch.linalg` on a GPU.

    torch loads that library at its first use, and fails if two threads get there at once
    (pytorch/pytorch#90613).
    """
    torch.linalg.cholesky_ex(torch.ones(1, 1, device=gpu))
