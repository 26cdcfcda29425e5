"""Each command and API call on a small input, and on one ten times its size."""

import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import PYTHON, RG, process, settings
from safetensors.torch import save_file

RECORDER = """
import sys, torch, rgcore
model = torch.nn.Linear(128, 128)
with rgcore.Recorder(model, sys.argv[1]) as recorder:
    for _ in range(int(sys.argv[2])):
        model.weight.data += 1e-3 * torch.randn(128, 128)
        recorder.step(loss=1.0)
"""
TORCHRUN = (*PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
VARIANTS = (
    ("weight spectra alone", RG, {}),
    ("on two ranks", (*TORCHRUN, "--nproc-per-node=2", "-m", "rgcore"), {}),
    ("with torch.optim.NAdam", RG, {"optimizer": "torch.optim.NAdam"}),
    ("with trace-log", RG, {"interventions": "[trace-log]"}),
    ("with momentum and activations", RG, {"analysis.spectra": "[momentum-esd,activation-esd]"}),
    ("with TensorBoard", RG, {"trackers": "[tensorboard]"}),
)
OPEN_RUN = "import sys, rgcore; r = rgcore.open_run(sys.argv[1]); r.fits, r.summary, r.metrics"
CORPUS = """
import sys, rgcore
options = {"path": sys.argv[1], "cache": sys.argv[2], "train_tokens": int(sys.argv[3])}
rgcore.choose("dataset", {"use": "text", "skip_repeats": False} | options).build().load()
"""


def _commands(folder, times):
    def checkpoint(name, count, side):
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({f"w{i}": torch.randn(side, 2 * side) for i in range(count)}, folder / name)
        return folder / name

    run, python = folder / "run", (*PYTHON, "-c")
    spec = (
        "specs/mnist_muon.toml",
        *settings({"model.hidden": "[64,64]", "train.max_steps": 500 * times}),
    )
    yield "rg check, 500 steps", (*RG, "check", *spec)
    yield "rg run, 500 steps at width 64", (*RG, "run", *spec, "--out", run)
    yield (
        "rg analyze of that",
        (*RG, "analyze", run, "--set", "analysis.spectra=[core-flow,update-esd]"),
    )
    yield "rg report of that", (*RG, "report", run)
    yield "open_run of that", (*python, OPEN_RUN, run)
    for number, (what, program, changes) in enumerate(VARIANTS):
        brief = {"train.max_steps": 100 * times, "capture.every": "analysis", "analysis.every": 50}
        brief |= {"model.hidden": "[64,64]", "analysis.spectra": "[weight-esd]"} | changes
        command = (*program, "run", spec[0], *settings(brief), "--out", folder / f"run-{number}")
        yield f"rg run, 100 steps, {what}", command
    yield "Recorder, 500 steps", (*python, RECORDER, folder / "recorded", 500 * times)
    yield (
        "rg inspect, a side of 400",
        (*RG, "inspect", checkpoint("side.safetensors", 1, 400 * times)),
    )
    many = checkpoint("many.safetensors", 100 * times, 128)
    yield "rg inspect --out, 100 matrices", (*RG, "inspect", many, "--out", folder / "many")
    yield "rg figure of that", (*RG, "figure", folder / "many", "--out", folder / "figure.pdf")
    other = checkpoint("other.safetensors", 100 * times, 128)
    process(*RG, "inspect", other, "--null", "none", "--out", folder / "other")
    both = (folder / "many", folder / "other", "--out", folder / "comparison")
    yield "rg compare of two such", (*RG, "compare", *both)
    for step in range(10 * times):
        checkpoint(f"series/{step}.safetensors", 4, 128)
    yield "rg inspect, 10 checkpoints", (*RG, "inspect", folder / "series")
    np.savetxt(folder / "values.txt", 1 + np.random.default_rng(0).pareto(1.5, 100_000 * times))
    yield "rg fit, 100,000 values", (*RG, "fit", folder / "values.txt")
    yield "rg audit-retraction, 768 rows", (*RG, "audit-retraction", "--shape", f"{768 * times}x64")
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    (folder / "text.txt").write_bytes(b"\n".join(map(Path.read_bytes, files)) * times)
    yield "tokenizing 1M tokens", (*python, CORPUS, folder / "text.txt", folder, 10**6 * times)


def scaling(repeat):
    rows = {}
    for times, size in ((1, "small"), (10, "10x")):
        with tempfile.TemporaryDirectory() as folder:
            for what, command in _commands(Path(folder), times):
                seconds, megabytes, _ = process(*command)
                row = rows.setdefault(what, {"what": what})
                row |= {f"{size}, s": round(seconds, 1), f"{size}, MB": round(megabytes)}
    return rows.values()
