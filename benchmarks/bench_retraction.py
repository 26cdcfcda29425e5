"""Retractions beside the published loops, after one step's drift.

Ours is the `sct` intervention's whole step, averaged over a cycle that holds one check.
"""

import importlib
import itertools
import re
import sys
from collections import defaultdict
from statistics import mean, median
from types import SimpleNamespace
from unittest import mock

import torch
from measuring import BASELINE, median_seconds, process, versus
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rgcore

plain = importlib.import_module("plain_retraction")  # `measuring` has put it on the path

SETS = {
    "16 factors of rank 64": ([768] * 9 + [2048] * 6 + [256], 64),
    "48 of 128 or 512 x 16": ([128] * 40 + [512] * 8, 16),
    "4 of 4096 x 256": ([4096] * 4, 256),
    "50257 x 32 and 128 x 32": ([50_257, 128], 32),
}
METHODS = {"newton-schulz": ("newton_schulz", "6x"), "cholesky-qr": ("householder", "3x")}
AUDITED = next(iter(SETS))


class OperatorCount(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def _cycle(label, name, device="cpu"):
    """For each step of a cycle, after its drift: the published loop, and ours."""
    rows, rank = SETS[label]
    pairs = zip(rows[::2], rows[1::2], strict=True)
    module = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairs)
    model = rgcore.Model(module, {n: rgcore.MatrixInfo("hidden") for n in module.state_dict()})
    chosen = rgcore.choose("intervention", {"use": "sct", "rank": rank, "retraction": name})
    intervention, published = chosen.build(model), getattr(plain, METHODS[name][0])
    factors = [p for p in module.to(device).parameters() if p.ndim == 2]
    drifts = [1e-4 * torch.randn_like(factor) for factor in factors]
    step = SimpleNamespace(number=1, update=lambda _: drifts[0], log=lambda *_, **__: None)
    calls = lambda: list(map(published, factors)), lambda: intervention.after_step(step)
    for warm_up in calls:
        warm_up()
    for step.number in range(2, 2 + chosen.config.check_every):
        torch._foreach_add_(factors, drifts)
        yield calls


def _milliseconds(call, device="cpu"):
    wait = torch.get_device_module(device).synchronize
    wait()
    return 1e3 * median_seconds(lambda: (call(), wait()))[0]


def _beside_the_script(repeat):
    """The baseline times itself, in its own process, on passes that follow one another."""
    rounds = defaultdict(list)
    for _ in range(repeat):
        output = process(sys.executable, BASELINE / "plain_retraction.py").output
        theirs = dict(re.findall(r"(\w+) +([\d.]+) ms", output))
        for name, (published, _) in METHODS.items():
            ours = mean(_milliseconds(call) for _, call in _cycle(AUDITED, name))
            rounds[name].append((float(theirs[published]), ours))
    for name, (_, target) in METHODS.items():
        medians = map(median, zip(*rounds[name], strict=True))
        yield versus(f"{name}, beside the script", *medians, "ms", target)


def _taking_turns(repeat, device):
    """Harder: the two sides take turns in one process, and each clears the other's caches."""

    def cycle(label, name):
        steps = [[_milliseconds(x, device) for x in calls] for calls in _cycle(label, name, device)]
        return list(map(mean, zip(*steps, strict=True)))

    for label, name in itertools.product(SETS, METHODS):
        rounds = [cycle(label, name) for _ in range(repeat)]
        yield versus(f"{name}, {label}", *map(median, zip(*rounds, strict=True)), "ms")


def _operator_calls():
    def count(call):
        # The counter sees one thread, so the workers' shares run here.
        here = mock.patch(
            "rgcore.factors.retracting.map_over_cores", lambda *both: list(map(*both))
        )
        with here, OperatorCount() as counter:
            call()
        return counter.calls

    steps = [list(map(count, calls)) for calls in _cycle(AUDITED, "newton-schulz")]
    theirs, ours = map(mean, zip(*steps, strict=True))
    return versus("newton-schulz, operator calls", theirs, ours, "")


@torch.no_grad()
def retraction(repeat):
    yield from _beside_the_script(3 * repeat)
    yield _operator_calls()
    yield from _taking_turns(repeat, "cpu")


@torch.no_grad()
def retraction_cuda(repeat):
    if torch.cuda.is_available():
        yield from _taking_turns(repeat, "cuda")
