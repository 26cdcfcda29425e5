"""Retractions beside the published loops, after one step's drift.

Ours is the `sct` intervention's whole step, averaged over a cycle that holds one check.
"""

import contextlib
from statistics import median
from types import SimpleNamespace

import torch
from measuring import median_seconds, versus
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rgcore

SETS = {
    "16 factors of rank 64": ([768] * 9 + [2048] * 6 + [256], 64),
    "48 of 128 or 512 x 16": ([128] * 40 + [512] * 8, 16),
    "4 of 4096 x 256": ([4096] * 4, 256),
    "50257 x 32 and 128 x 32": ([50_257, 128], 32),
}


class OperatorCount(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def _compare(rows, rank, name, plain, device, counting=False):
    """Mean seconds, or operator calls, for one step: theirs and ours."""
    pairs = zip(rows[::2], rows[1::2], strict=True)
    module = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairs)
    model = rgcore.Model(module, {n: rgcore.MatrixInfo("hidden") for n in module.state_dict()})
    chosen = rgcore.choose("intervention", {"use": "sct", "rank": rank, "retraction": name})
    intervention = chosen.build(model)
    factors = [p for p in module.to(device).parameters() if p.ndim == 2]
    drifts = [1e-4 * torch.randn_like(factor) for factor in factors]
    step = SimpleNamespace(update=lambda _: drifts[0], log=lambda *_, **__: None)
    wait, costs = torch.get_device_module(device).synchronize, []
    for step.number in range(2, 2 + chosen.config.check_every):
        torch._foreach_add_(factors, drifts)
        cost = []
        for call in (lambda: list(map(plain, factors)), lambda: intervention.after_step(step)):
            with OperatorCount() if counting else contextlib.nullcontext() as count:
                (seconds,) = median_seconds(lambda call=call: (call(), wait()))
            cost.append(count.calls if counting else seconds * 1e3)
        costs.append(cost)
    return [sum(column) / len(costs) for column in zip(*costs, strict=True)]


def retraction_cuda(repeat):
    return retraction(repeat, "cuda") if torch.cuda.is_available() else ()


@torch.no_grad()
def retraction(repeat, device="cpu"):
    import plain_retraction as plain

    methods = [
        ("newton-schulz", plain.newton_schulz, "6x"),
        ("cholesky-qr", plain.householder, "3x"),
    ]
    for index, (label, (rows, rank)) in enumerate(SETS.items()):
        for name, theirs, target in methods:
            if index == 0:  # a warm-up
                _compare(rows[:2], rank, name, theirs, device)
            rounds = [_compare(rows, rank, name, theirs, device) for _ in range(repeat)]
            medians = map(median, zip(*rounds, strict=True))
            yield versus(
                f"{name}, {label}", *medians, "ms", target * (index == 0 and device == "cpu")
            )
    if device == "cpu":
        calls = _compare(*next(iter(SETS.values())), *methods[0][:2], "cpu", counting=True)
        yield versus("newton-schulz, operator calls", *calls, "", "10x")
