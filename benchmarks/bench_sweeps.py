"""Sweeps on one job and on two, and a comparison of 240 runs."""

import json
import shutil
import tempfile
from pathlib import Path

from measuring import RG, alone, median_seconds, process, settings, versus

import rgcore

SMALL = {"train.epochs": 2, "model.hidden": "[128,128]", "train.device": "cpu"}


def sweep(out, changes, jobs=2):
    arguments = ("specs/mnist_optimizers.toml", "--out", out, "--jobs", jobs, *settings(changes))
    return process(*RG, "sweep", *arguments)


def multiply(folder, seeds):
    """Copies of a sweep's runs under that many seeds. Only their number matters here."""
    record = json.loads((folder / "sweep.json").read_text())
    for name, arm in record["arms"].items():
        real = arm["seeds"]
        arm["seeds"] = list(range(seeds))
        runs = folder / rgcore.safe_name(name)
        for seed in arm["seeds"]:
            source = runs / f"seed-{real[seed % len(real)]}"
            copy = runs / f"seed-{seed}"
            skipped = shutil.ignore_patterns("*.pt", "*.safetensors", "plots", "*.html", "spectra")
            shutil.copytree(source, copy, ignore=skipped)
            manifest = json.loads((copy / "manifest.json").read_text())
            manifest["spec"]["seed"] = seed
            (copy / "manifest.json").write_text(json.dumps(manifest))
    (folder / "sweep.json").write_text(json.dumps(record))


def sweeps(repeat):
    with tempfile.TemporaryDirectory() as scratch:
        calls = (lambda n=n: sweep(tempfile.mkdtemp(dir=scratch), SMALL, n) for n in (1, 2))
        one, two = median_seconds(*calls, repeat=repeat)
        yield versus("nine small runs: --jobs 2 against --jobs 1", one, two, target="1.3x")
        done = next(Path(scratch).iterdir())
        yield alone("the same command again", sweep(done, SMALL).seconds)
        for seeds, target in ((8, ""), (80, "10 s"), (800, "")):
            copy = shutil.copytree(done, Path(scratch, f"copy{seeds}"))
            multiply(copy, seeds)
            for command in ("compare", "qualify"):
                seconds = process(*RG, command, copy).seconds
                yield alone(
                    f"rg {command}, {3 * seeds:,} runs",
                    seconds,
                    "s",
                    target * (command == "compare"),
                )
