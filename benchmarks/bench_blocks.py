"""One bfloat16 block of a Llama: rg's API beside WeightWatcher's and diffract's, on the CPU.

diffract needs Python 3.12. Set DIFFRACT_PYTHON to an interpreter that has torch, safetensors,
pandas and "diffract-core[taichi]==0.3.1"; taichi is its fast fitter.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch
from measuring import ROOT, process
from safetensors.torch import save_file

import rgcore

# A tool, and whether it has its nulls: rg's defaults with the traps, or the others' one shuffle.
CASES = [("weightwatcher", 0), ("diffract", 0), ("rg", 0), ("rg", 1)]
SHUFFLING_PEERS = [("weightwatcher", 1), ("diffract", 1)]  # too slow for the larger blocks


def heavy_tailed(rows, columns, generator):
    """Gaussian noise, and a quarter as many directions whose squares have a tail of exponent 3."""
    count = min(rows, columns) // 4
    noise, left, right = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, columns), (rows, count), (count, columns))
    )
    edge = rows**0.5 + columns**0.5  # the noise's largest singular value
    sigma = edge * (count / torch.arange(1, count + 1)) ** 0.25
    return (0.02 * (noise + left * sigma @ right / (rows * columns) ** 0.5)).bfloat16()


def block(width, keys, hidden):
    square, narrow, tall = (width, width), (keys, width), (hidden, width)
    shapes = {"q": square, "k": narrow, "v": narrow, "o": square}
    shapes |= {"gate": tall, "up": tall, "down": (width, hidden)}
    generator = torch.Generator().manual_seed(0)
    return {f"{name}_proj": heavy_tailed(*shape, generator) for name, shape in shapes.items()}


def _write(file, sizes):
    """Returns each matrix's alpha, from a float64 SVD of the stored values."""
    save_file(weights := block(*sizes), file)
    spectra = {name: torch.linalg.svdvals(x.double()).square() for name, x in weights.items()}
    return {name: rgcore.fit(values.numpy())["alpha"] for name, values in spectra.items()}


def _once(python, tool, file, nulls, exact):
    script = ROOT / "benchmarks" / "block_tools.py"
    finished = process("env", "CUDA_VISIBLE_DEVICES=", python, script, tool, file, nulls)
    found = json.loads(finished.output.splitlines()[-1])
    error = np.max([abs(found["alphas"][name] / alpha - 1) for name, alpha in exact.items()])
    return found["seconds"], finished.megabytes, float(error)


def compare(sizes, repeat, cases=CASES):
    pythons = {"rg": sys.executable, "weightwatcher": sys.executable}
    if python := os.environ.get("DIFFRACT_PYTHON"):
        pythons["diffract"] = python
    else:
        rgcore.note("diffract is left out, since DIFFRACT_PYTHON names no interpreter for it.")
    rounds = {case: [] for case in cases if case[0] in pythons}
    with tempfile.TemporaryDirectory() as folder:
        exact = _write(file := Path(folder, "block.safetensors"), sizes)
        for _ in range(repeat):
            for (tool, nulls), results in rounds.items():
                results.append(_once(pythons[tool], tool, file, nulls, exact))
    medians = {case: list(map(median, zip(*x, strict=True))) for case, x in rounds.items()}
    for (tool, nulls), (seconds, megabytes, error) in medians.items():
        theirs = medians["weightwatcher", 0][0]
        yield {
            "tool": tool,
            "nulls": "yes" if nulls else "no",
            "seconds": seconds,
            "against plain WeightWatcher": f"{theirs / seconds:.2f}x",
            "peak MB": round(megabytes),
            "largest error of alpha": f"{error:.1e}",
        }


def blocks(repeat):
    """Llama 3.2 1B. The targets: 6x WeightWatcher, 2.5x with nulls, and alpha within 1e-3."""
    return compare((2048, 512, 8192), repeat)


def blocks_135m(repeat):
    return compare((576, 192, 1536), repeat, CASES + SHUFFLING_PEERS)


def blocks_8b(repeat):
    return compare((4096, 1024, 14336), repeat)
