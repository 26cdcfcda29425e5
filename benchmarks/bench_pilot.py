"""The MNIST pilot beside plain PyTorch, and how soon the light commands answer."""

import contextlib
import json
import subprocess
import sys
import tempfile
from statistics import median

from measuring import BASELINE, RG, ROOT, alone, median_seconds, process, rg_run, versus

MNIST = ROOT / "plugins/mnist-mlp3/rg_mnist_mlp3/data"
CPU = {"train.device": "cpu"}
SAME_WORK = CPU | {
    "analysis.spectra": "[core-flow,grassmann-angles]",
    "analysis.matrices": "[fc1.weight,fc2.weight]",
    "analysis.nulls": "[]",
    "train.eval_every": 500,
    "train.checkpoint_every": 500,
}


def _round():
    with tempfile.TemporaryDirectory() as out:
        plain = process(sys.executable, BASELINE / "plain_pilot.py", MNIST, out)
    theirs = json.loads(plain.output.splitlines()[-1])
    same, phases = rg_run("mnist_muon", SAME_WORK)
    default, _ = rg_run("mnist_muon", CPU)
    training = sum(phases[key] for key in ("train", "capture", "evaluate", "checkpoint"))
    return [
        (theirs["train_s"], training),
        (theirs["analyze_s"], phases["analysis"]),
        (plain.seconds, same.seconds),
        (plain.seconds, default.seconds),
        (plain.megabytes, default.megabytes),
    ]


def pilot(repeat):
    rounds = zip(*(_round() for _ in range(repeat)), strict=True)
    labels = [
        ("training with capture", "s"),
        ("analysis", "s"),
        ("whole process", "s"),
        ("default pilot: five spectra, nulls, three matrices", "s"),
        ("default pilot, peak memory", "MB", "1,000 MB"),
    ]
    for (what, *unit_and_target), pairs in zip(labels, rounds, strict=True):
        yield versus(what, *map(median, zip(*pairs, strict=True)), *unit_and_target)


def pilot_cuda(repeat):
    """The baseline has no GPU form."""
    import torch

    if torch.cuda.is_available():
        finished, phases = rg_run("mnist_muon", {})
        yield alone("default pilot, whole process", finished.seconds)
        yield from (alone(f"  {phase}", seconds) for phase, seconds in phases.items())


def startup(repeat):
    for arguments in ("--help", "list-plugins", "run specs/mnist_muon.toml --set train.epoch=1"):

        def answer(arguments=arguments):
            with contextlib.suppress(subprocess.CalledProcessError):
                subprocess.run([*RG, *arguments.split()], capture_output=True, check=True, cwd=ROOT)

        yield alone(f"rg {arguments}", *median_seconds(answer, repeat=5 * repeat), target="0.5 s")
