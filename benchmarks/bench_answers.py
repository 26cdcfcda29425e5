"""Each way in which rg answers a question, as a command and from Python, at two sizes.

The second size is ten times the first. Every figure is of a whole process, with its start-up.
`rg report` and `rg compare` have no Python function, so they are timed as commands alone.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tomli_w
import torch
from bench_blocks import block_shapes
from bench_sweeps import multiply
from measuring import PYTHON, RG, process
from safetensors.torch import save_file

import rgcore

SIZES = {"usual": 1, "10x": 10}
STEPS = 500
BLOCK_135M = (576, 192, 1536)  # the width, the size of the keys, and the MLP's hidden size
BLOCK_NARROW = (64, 32, 176)
QUICK_BLOCKS = 30
TUNED_BLOCKS = 2
REPORTED_BLOCKS = 10
ADAPTER_RANK = 8
SEEDS = 3
# By size. Each second model has ten times the parameters of the first.
CURVATURE_WIDTHS = {1: 32, 10: 256}
MUP_WIDTHS = {1: 128, 10: 416}

RECORDER = """
import sys, torch, rgcore
from torch import nn
model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 10))
optimizer = torch.optim.AdamW([*model[0].parameters(), *model[3].parameters()])  # one is left out
with rgcore.Recorder(model, sys.argv[1], optimizer=optimizer, spectra=[], capture="none") as job:
    for _ in range(int(sys.argv[2])):
        loss = nn.functional.cross_entropy(model(torch.randn(128, 784)), torch.randint(10, (128,)))
        model.zero_grad()
        loss.backward()
        optimizer.step()
        job.step(loss=loss)
assert rgcore.open_run(sys.argv[1]).rows("alerts")
"""
MLP = {
    "data": "mnist",
    "model": {"use": "mlp3", "hidden": [64, 64]},
    "optimizer": "adamw",
    "capture": "none",
    "analysis": {"spectra": []},
}
# Two arms, at two widths and three rates.
SWEEP = MLP | {
    "train": {"steps": 12, "eval_every": 12},
    "sweep": {
        "seeds": [1337, 2027, 4099],  # none of which `multiply` uses
        "grid": {
            "model": {"hidden": [[16, 16], [64, 64]]},
            "optimizer": {"lr": [0.001, 0.01, 0.1]},
        },
        "arms": {
            "adamw": {},
            "adamw-mup": {"interventions": [{"use": "mup", "base": {"hidden": [16, 16]}}]},
        },
    },
}


class Job(NamedTuple):
    what: str
    command: tuple | None = None
    python: tuple | None = None


def _call(expression: str) -> tuple:
    return (*PYTHON, "-c", f"import rgcore; rgcore.{expression}")


def _training(what: str, folder: Path, spec: dict) -> Job:
    file = folder / "spec.toml"
    file.write_text(tomli_w.dumps(spec))
    command = (*RG, "run", file, "--out", folder / "command")
    return Job(what, command, _call(f"run('{file}', '{folder}/python')"))


def _inspection(what: str, folder: Path, *models: Path, quick: bool = False) -> Job:
    command = (*RG, "inspect", *models, "--out", folder / "command")
    if quick:
        command += ("--quick",)
    names = [str(model) for model in models]
    call = f"inspect({names}, quick={quick}, out='{folder}/python').table('findings')"
    return Job(what, command, _call(call))


def _llama(blocks: int, sizes: tuple[int, ...]) -> dict[str, torch.Tensor]:
    """The blocks' matrices, of noise in bfloat16."""
    weights = {}
    for index in range(blocks):
        for kind, shape in block_shapes(*sizes).items():
            noise = torch.randn(shape).mul_(0.02)
            weights[f"model.layers.{index}.{kind}.weight"] = noise.bfloat16()
    return weights


def _saved(weights: dict[str, torch.Tensor], file: Path) -> Path:
    save_file(weights, file)
    return file


def watch(folder: Path, times: int) -> Iterator[Job]:
    steps = STEPS * times
    too_fast = {"optimizer": {"use": "adamw", "lr": 1.0}, "train": {"steps": steps}}
    yield _training(f"watching a sick run of {STEPS} steps", folder, MLP | too_fast)
    assert rgcore.open_run(folder / "command").rows("alerts")
    loop = (*PYTHON, "-c", RECORDER, folder / "recorded", steps)
    yield Job(f"Recorder, on a sick loop of {STEPS} steps", python=loop)


def quick(folder: Path, times: int) -> Iterator[Job]:
    model = _saved(_llama(QUICK_BLOCKS * times, BLOCK_135M), folder / "model.safetensors")
    yield _inspection(f"inspect --quick, {QUICK_BLOCKS} blocks", folder, model, quick=True)


def fine_tune(folder: Path, times: int) -> Iterator[Job]:
    weights = _llama(TUNED_BLOCKS * times, BLOCK_135M)
    base = _saved(weights, folder / "base.safetensors")
    moved = {name: matrix + 1e-3 * torch.randn_like(matrix) for name, matrix in weights.items()}
    tuned = _saved(moved, folder / "tuned.safetensors")
    yield _inspection(f"base and fine-tune, {TUNED_BLOCKS} blocks", folder, base, tuned)


def adapter(folder: Path, times: int) -> Iterator[Job]:
    """A LoRA adapter on the queries and the values, as PEFT saves one."""
    weights = _llama(TUNED_BLOCKS * times, BLOCK_135M)
    base = _saved(weights, folder / "base.safetensors")
    targets = ["q_proj", "v_proj"]
    factors = {}
    for name, matrix in weights.items():
        layer = name.removesuffix(".weight")
        if layer.endswith(tuple(targets)):
            rows, columns = matrix.shape
            prefix = f"base_model.model.{layer}"
            factors[f"{prefix}.lora_A.weight"] = 0.02 * torch.randn(ADAPTER_RANK, columns)
            factors[f"{prefix}.lora_B.weight"] = 0.02 * torch.randn(rows, ADAPTER_RANK)

    lora = folder / "lora"
    lora.mkdir()
    save_file(factors, lora / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": 16, "target_modules": targets}
    (lora / "adapter_config.json").write_text(json.dumps(config))
    yield _inspection(f"base and adapter, {TUNED_BLOCKS} blocks", folder, base, lora)


def findings(folder: Path, times: int) -> Iterator[Job]:
    """The matrices are small, so that the findings and the report are much of the work."""
    model = _saved(_llama(REPORTED_BLOCKS * times, BLOCK_NARROW), folder / "model.safetensors")
    yield _inspection(f"inspect with findings, {REPORTED_BLOCKS} narrow blocks", folder, model)
    yield Job("report of that inspection", (*RG, "report", folder / "command"))


def study(folder: Path, times: int) -> Iterator[Job]:
    """The sweep is trained once, untimed. The larger size holds copies of its runs."""
    trained = folder.parent / "trained"
    if not trained.exists():
        spec = folder / "sweep.toml"
        spec.write_text(tomli_w.dumps(SWEEP))
        process(*RG, "sweep", spec, "--jobs", 2, "--out", trained)
    sweep = shutil.copytree(trained, folder / "sweep")
    multiply(sweep, SEEDS * times)

    yield Job(f"compare with winners, 12 arms of {SEEDS} seeds", (*RG, "compare", sweep))
    across = ("--across", "model.hidden", "--out", folder / "across")
    yield Job("compare --across of that sweep", (*RG, "compare", sweep, *across))
    command = (*RG, "figure", sweep, "--out", folder / "command.pdf")
    python = _call(f"figure('{sweep}', out='{folder}/python.pdf')")
    yield Job("figure of that sweep", command, python)


def curvature(folder: Path, times: int) -> Iterator[Job]:
    width = CURVATURE_WIDTHS[times]
    spec = MLP | {
        "model": {"use": "mlp3", "hidden": [width, width]},
        "train": {"steps": 60},
        "analysis": {"every": 20, "spectra": [{"use": "hessian", "scope": "model"}]},
    }
    yield _training("curvature at 4 steps, 26,000 parameters", folder, spec)


def mup(folder: Path, times: int) -> Iterator[Job]:
    width = MUP_WIDTHS[times]
    text = {"use": "python-stdlib", "tokenizer": "bytes", "train_tokens": 500_000, "context": 64}
    spec = MLP | {
        "data": text | {"probe_batches": 1, "bleu_prompts": 0},
        "model": {"use": "gpt", "blocks": 2, "width": width, "heads": width // 16},
        "interventions": [{"use": "mup", "base": {"width": 16, "heads": 1}}],
        "train": {"steps": 50, "batch_size": 8},
    }
    yield _training("mup, 50 steps of a GPT 128 wide", folder, spec)


FEATURES = (watch, quick, fine_tune, adapter, findings, study, curvature, mup)


def _rows(feature) -> Iterator[dict]:
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for size, times in SIZES.items():
            folder = Path(scratch, size)
            folder.mkdir()
            torch.manual_seed(0)
            for job in feature(folder, times):
                for way, command in (("command", job.command), ("Python", job.python)):
                    if command is None:
                        continue
                    finished = process(*command)
                    row = rows.setdefault((job.what, way), {"what": job.what, "through": way})
                    row[f"{size}, s"] = round(finished.seconds, 1)
                    row[f"{size}, MB"] = round(finished.megabytes)
    yield from rows.values()


def scaling_answers(repeat):
    for feature in FEATURES:
        yield from _rows(feature)
