"""Helpers that the tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import tomli_w
import torch
from click.testing import CliRunner

import rgcore
from rgcore.cli import rg as command
from rgcore.plugin.registry import Registry
from rgcore.testing import toy

ROOT = Path(__file__).resolve().parent.parent
HOOK_OF_KIND = {name: kind.hook for name, kind in Registry.discover().kinds.items()}
COMPONENT_KINDS = [kind for kind in HOOK_OF_KIND if kind != "command"]
RG = [sys.executable, "-m", "rgcore"]


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + b"".join(n.to_bytes(4) for n in array.shape)
    path.write_bytes(header + array.astype(np.uint8).tobytes())


def write_digits(folder, seed=0):
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    shapes = rng.integers(0, 128, (10, 6, 6))
    for prefix, count in (("train", 480), ("t10k", 100)):
        labels = rng.permutation(count) % 10
        images = shapes[labels] + rng.integers(0, 128, (count, 6, 6))
        write_idx(folder / f"{prefix}-images-idx3-ubyte", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte", labels)
    return folder


def write_spec(path, digits):
    table = {
        "data": {"use": "mnist", "path": str(digits)},
        "model": {"use": "mlp3", "hidden": [24, 24]},
        "optimizer": {"use": "muon", "min_lr": 0.002},
        "schedule": {"use": "warmup-cosine", "warmup_steps": 4},
        "train": {"steps": 20, "batch_size": 64, "eval_every": 5, "checkpoint_every": 4},
        "capture": {"every": 1},
        "analysis": {"every": 3, "matrices": ["fc[12]*"], "spectra": ["weight-esd", "core-flow"]},
    }
    path.write_text(tomli_w.dumps(table))
    return path


def rg(*arguments, status=0):
    """The command, in this process. Any failure must be a message, not a traceback."""
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "RG_TRACEBACK" not in result.output
    return result


def rg_json(*arguments, status=0):
    return json.loads(rg(*arguments, "--json", status=status).stdout)


def refusal(*arguments, status=2):
    return rg(*arguments, status=status).stderr


def sets(*assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


def spawn(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*RG, *map(str, arguments)], **pipes | options)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def plugin(**components):
    """A plugin from `kind={name: what build() returns, or a config class}`."""

    def config(made):
        if isinstance(made, type) and attrs.has(made):
            return made
        return attrs.make_class(
            "Config", [], class_body={"build": lambda self, *_: made}, frozen=True
        )

    def hook(offers):
        return rgcore.hookimpl(lambda: {name: config(made) for name, made in offers.items()})

    return SimpleNamespace(**{HOOK_OF_KIND[kind]: hook(x) for kind, x in components.items()})


def train_toy(out, changes=None, extra=None, **choices):
    table = {"data": "toy", "model": "toy", "optimizer": "adamw", "train": {"steps": 12}}
    table["analysis"] = {"every": 4, "matrices": ["fc2.weight"]}
    plugins = {"toy": toy} | ({"extra": extra} if extra else {})
    return rgcore.run(table, out, changes, plugins=plugins, **choices)


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def with_singular_values(sigma, columns, seed=0):
    rows = len(sigma)
    left = torch.linalg.qr(gaussian(rows, rows, seed=seed, dtype=torch.float64)).Q
    right = torch.linalg.qr(gaussian(columns, rows, seed=seed + 1, dtype=torch.float64)).Q
    return left * torch.as_tensor(sigma, dtype=torch.float64) @ right.T
