"""Muon's step beside torch.optim.Muon's, on the matrices of one block of two models.

On a CPU without bfloat16 instructions torch's bfloat16 products are very slow, so that ratio
flatters rg. The counts, and the times in float32, say more about other hardware.
"""

import contextlib
import functools
import math
import sys
from unittest import mock

import torch
from measuring import median_seconds, versus
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rgcore

MODELS = {  # blocks, and the width, the keys' width and the perceptron's width
    "135M": (30, 576, 192, 1536),  # SmolLM2
    "1B": (16, 2048, 512, 8192),  # Llama 3.2
}
ROUTES = {  # device, precision, and whether a CPU has bfloat16 instructions
    "bfloat16 on a GPU": ("meta", "bfloat16", False),
    "bfloat16 on a CPU that has it": ("cpu", "bfloat16", True),
    "other CPUs, and float32": ("cpu", "float32", False),
}


class Work(TorchDispatchMode):
    """Counts multiply-adds and the operators that are not views. It skips the products."""

    multiply_adds = operators = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.operators += not (func.is_view or "empty" in name or "unsafe_view" in name)
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            a, b = args[-2:]
        elif name == "_linear_pointwise":
            a, b = args[0], args[1].T
        else:
            if name.startswith("_foreach") and args[0][0].dtype != _dtype(args[1], args[0][0]):
                self.operators += len(args[0]) - 1  # mixed dtypes go one tensor at a time
            return func(*args, **kwargs or {})
        self.multiply_adds += a.numel() * b.shape[-1]
        return kwargs["out"] if "out" in (kwargs or {}) else a.new_zeros(*a.shape[:-1], b.shape[-1])


def _dtype(operands, otherwise):
    return operands[0].dtype if isinstance(operands, list | tuple) else otherwise.dtype


def _block(model):
    _, width, keys, inner = MODELS[model]
    return [(width, width), (keys, width)] * 2 + [(inner, width)] * 2 + [(width, inner)]


def _optimizers(gradients, precision):
    """torch's and ours, on the same weights of zero, and those weights."""
    module = nn.ParameterList(map(torch.zeros_like, gradients))
    for parameter, gradient in zip(module, gradients, strict=True):
        parameter.grad = gradient
    model = rgcore.Model(module, {n: rgcore.MatrixInfo("hidden") for n in module.state_dict()})
    ours = rgcore.choose("optimizer", {"use": "muon", "precision": precision}).build(model)
    return torch.optim.Muon(list(module), lr=0.02, weight_decay=0.01), ours, module


@functools.cache
def _iteration():
    """The plugin's module that chooses the route. Its name depends on how it was installed."""
    rule = _optimizers([torch.ones(2, 2)], "float32")[1].param_groups[0]["rule"]
    return sys.modules[type(rule).__module__]


def _timed(what, shapes, precision, device, repeat):
    gradients = [torch.randn(shape, device=device) for shape in shapes]
    wait = torch.get_device_module(device).synchronize
    calls = [lambda x=x: (x.step(), wait()) for x in _optimizers(gradients, precision)[:2]]
    # torch has no option for float32, so its cast is taken out.
    uncast = mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor)
    with uncast if precision == "float32" else contextlib.nullcontext():
        if device == "cuda":  # its first calls choose kernels
            median_seconds(*calls, repeat=3)
        seconds = median_seconds(*calls, repeat=repeat)
    return versus(f"{what}, {precision}", *seconds, "s", "1.5x" if precision == "bfloat16" else "")


def _work(shapes, device, precision, cpu_has_bfloat16):
    gradients = [torch.ones(shape, device=device) for shape in shapes]
    counts, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)  # as each worker has; the counter sees only this thread
    with mock.patch.object(_iteration(), "CPU_HAS_BFLOAT16", cpu_has_bfloat16):
        for optimizer in _optimizers(gradients, precision)[:2]:
            for parameter in optimizer.param_groups[0]["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            with Work() as work:
                optimizer.step()
            counts.append(work)
    torch.set_num_threads(threads)
    return counts


def _counted(model):
    for label, route in ROUTES.items():
        counts = (work.multiply_adds / 1e9 for work in _work(_block(model), *route))
        yield versus(f"{model} block, multiply-adds, {label}", *counts, "10^9")
    whole = _work(_block(model) * MODELS[model][0], *ROUTES["bfloat16 on a GPU"])
    yield versus(f"whole {model}, operator calls on a GPU", *(w.operators for w in whole), "")


def _errors(device, rows=256, columns=1024):
    """Of the update in bfloat16, against the same iteration in float64."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(rows, columns, generator=generator)
    turn = torch.linalg.qr(torch.randn(rows, rows, generator=generator)).Q
    for kind, scales in {
        "noise": torch.ones(rows),
        "rank 32": torch.arange(rows) < 32,
        "condition 10^4": torch.logspace(0, -4, rows),
    }.items():
        gradient = (turn * scales @ noise).to(device)
        exact = gradient.double() / gradient.double().norm()
        for _ in range(5):
            g = exact @ exact.T
            exact = 3.4445 * exact + (-4.7750 * g + 2.0315 * g @ g) @ exact
        *optimizers, (weight,) = _optimizers([gradient], "bfloat16")
        errors = []
        for optimizer in optimizers:
            weight.zero_()
            optimizer.step()
            errors.append(
                100 * math.sqrt((weight / 0.02 + exact).square().sum() / exact.square().sum())
            )
        yield versus(f"error on a gradient of {kind}", *errors, "%", "1x")


@torch.no_grad()
def muon(repeat):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for model, (blocks, *_) in MODELS.items():
        block, what = _block(model), f"{model} block"
        if device == "cuda":
            yield _timed(what, block, "bfloat16", device, 10 * repeat)
            yield _timed(f"whole {model}", block * blocks, "bfloat16", device, 3 * repeat)
        elif _iteration().CPU_HAS_BFLOAT16:
            yield _timed(what, block, "bfloat16", device, repeat)
        elif model == "135M":
            yield _timed(what, block, "bfloat16", device, 1)
        else:  # torch would take over half an hour over the block
            yield _timed(f"{what}'s k only", [block[1]], "bfloat16", device, 1)
        rounds = min(repeat, 3) if (model, device) == ("1B", "cpu") else 5 * repeat
        yield _timed(what, block, "float32", device, rounds)
        yield from _counted(model)
    yield from _errors(device)
