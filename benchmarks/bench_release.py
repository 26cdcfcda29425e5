"""This checkout beside an earlier release, each in its own processes, taking turns."""

import os
import tempfile
from pathlib import Path
from statistics import median

import old_release
from measuring import ROOT, process, settings

import rgcore

GPT2 = "openai-community/gpt2"
CPU = {"train.device": "cpu"}
RUNS = {  # the spec, changes to it, and how much slower this checkout may be
    "the pilot": ("mnist_muon", CPU, "+15%"),
    "GPT training": ("ngb_quick", CPU, "+10%"),
}
RETRACTIONS = ("newton-schulz", "cholesky-qr")
CYCLES = 5
# Inside a process that starts as `rg` does, since a release may tune the allocator there.
RETRACTION_STEP = """
import statistics, sys
from rgcore.cli import main, rg

@rg.command()
def timed():
    import torch
    from bench_retraction import AUDITED, _cycle, _milliseconds
    with torch.no_grad():
        means = [
            statistics.mean(_milliseconds(ours) for _, ours in _cycle(AUDITED, name))
            for _ in range(int(cycles))
        ]
    print(statistics.median(means))

name, cycles = sys.argv[1:]
sys.argv[1:] = ["timed"]
main()
"""


def _row(what, rounds, unit, target=""):
    then, now = map(median, zip(*rounds, strict=True))
    figures = {old_release.VERSION: then, "now": now, "change": f"{now / then - 1:+.0%}"}
    return {"what": what, "unit": unit, **figures, "target": target}


def _whole_processes(what, pythons, arguments, repeat, target):
    def once(python):
        with tempfile.TemporaryDirectory() as out:
            os.sync()  # so that it does not pay for an earlier command's writes
            return process(*python, "-m", "rgcore", *arguments, "--out", out)

    rounds = [list(map(once, pythons)) for _ in range(repeat)]
    yield _row(what, [[x.seconds for x in pair] for pair in rounds], "s", target)
    yield _row(f"{what}, peak memory", [[x.megabytes for x in pair] for pair in rounds], "MB")


def release(repeat):
    if not old_release.is_in_history():
        rgcore.note(f"Skipped: this clone's history lacks release {old_release.VERSION}.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        site, here = old_release.install(Path(scratch)), ROOT / "benchmarks"
        pythons = [old_release.python_with(site, here), old_release.python_with(here)]
        for what, (spec, changes, target) in RUNS.items():
            arguments = ["run", Path(scratch, f"source/specs/{spec}.toml"), *settings(changes)]
            for python in pythons:  # fills the caches of data and of bytecode
                short = [*arguments, "--set", "train.max_steps=2", "--overwrite"]
                process(*python, "-m", "rgcore", *short, "--out", Path(scratch, "warm-up"))
            yield from _whole_processes(what, pythons, arguments, repeat, target)
        yield from _whole_processes("rg inspect", pythons, ["inspect", _gpt2()], repeat, "+10%")
        for name in RETRACTIONS:
            arguments = ["-c", RETRACTION_STEP, name, CYCLES]
            rounds = [
                [float(process(*python, *arguments).output) for python in pythons]
                for _ in range(repeat)
            ]
            yield _row(f"a step of {name}", rounds, "ms", "+20%")


def _gpt2():
    """Its folder, so that neither side waits for the hub."""
    from huggingface_hub import hf_hub_download

    hf_hub_download(GPT2, "config.json")
    return Path(hf_hub_download(GPT2, "model.safetensors")).parent
