"""How often a report finds something in noise, and how often it finds what was planted.

The models have the layers and the proportions of five real architectures, at a reduced size. The
rules were designed on seeds below 1,000; these figures are of the seeds from FIRST_SEED on.
"""

import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import attrs
import numpy as np
import torch

import rgcore
from rg_studies.compare.by_layer.changes import LayerComparison
from rg_studies.compare.by_layer.report import report_models
from rg_studies.compare.by_layer.snapshots import read_snapshots
from rg_studies.compare.by_seed.comparison import Comparison
from rg_studies.compare.by_seed.report import report_arms
from rg_studies.compare.members import find
from rgcore.testing import toy

FIRST_SEED = int(os.environ.get("FIRST_SEED", "1000"))
TRIALS = int(os.environ.get("TRIALS", "100"))
BLOCKS = 6
WIDTH = 64
RUNS_IN_POOL = 18  # of each kind; a comparison draws its arms from them
SEEDS_IN_ARM = 3
ONLY_FIGURES = {"nulls": [], "metrics": []}  # what is planted here needs neither

# By architecture: the start of a block's names, and each type's sides as multiples of the width.
ARCHITECTURES = {
    "Llama": (
        ["model.layers"],
        {
            "self_attn.q_proj": (1, 1),
            "self_attn.k_proj": (1 / 2, 1),
            "self_attn.v_proj": (1 / 2, 1),
            "self_attn.o_proj": (1, 1),
            "mlp.gate_proj": (8 / 3, 1),
            "mlp.up_proj": (8 / 3, 1),
            "mlp.down_proj": (1, 8 / 3),
        },
    ),
    "GPT-2": (
        ["h"],
        {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)},
    ),
    "DistilBERT": (
        ["transformer.layer"],
        {
            **{f"attention.{name}_lin": (1, 1) for name in ("q", "k", "v", "out")},
            "ffn.lin1": (4, 1),
            "ffn.lin2": (1, 4),
        },
    ),
    "T5": (
        ["encoder.block", "decoder.block"],
        {
            **{f"SelfAttention.{name}": (1, 1) for name in "qkvo"},
            "DenseReluDense.wi": (4, 1),
            "DenseReluDense.wo": (1, 4),
        },
    ),
    "Mixtral": (
        ["model.layers"],
        {
            "self_attn.q_proj": (1, 1),
            "self_attn.o_proj": (1, 1),
            "block_sparse_moe.gate": (1 / 16, 1),
            **{f"block_sparse_moe.experts.{index}.w1": (3.5, 1) for index in range(4)},
        },
    ),
}


def noise_model(seed: int, width: int = WIDTH) -> dict[str, torch.Tensor]:
    """The architectures take turns, and so do four laws of the entries."""
    stacks, types = list(ARCHITECTURES.values())[seed % len(ARCHITECTURES)]
    rng = np.random.default_rng([seed, width])
    model = {}
    for stack in stacks:
        for block in range(BLOCKS):
            for layer_type, multiples in types.items():
                shape = [round(width * multiple) for multiple in multiples]
                model[f"{stack}.{block}.{layer_type}.weight"] = _noise(rng, shape, law=seed % 4)
    return model


def _noise(rng: np.random.Generator, shape: list[int], law: int) -> torch.Tensor:
    """Normal; normal in bfloat16; uniform; or normal with rows of unlike scales."""
    entries = rng.uniform(-1.7, 1.7, shape) if law == 2 else rng.standard_normal(shape)
    if law == 3:
        entries *= np.exp(0.2 * rng.standard_normal((shape[0], 1)))
    weights = torch.from_numpy(entries / math.sqrt(shape[1]))
    return weights.bfloat16() if law == 1 else weights.float()


def _seeds() -> range:
    return range(FIRST_SEED, FIRST_SEED + TRIALS)


def _tally(what: str, outcomes: list[bool], target: str) -> dict:
    return {"what": what, "found": sum(outcomes), "of": len(outcomes), "target": target}


def _kinds(run: rgcore.Run) -> list[str]:
    return [row["kind"] for row in run.rows("findings")]


def _has_finding(output) -> bool:
    return [claim.kind for claim in output.findings] != ["nothing"]


def _compare_models(*runs: rgcore.Run):
    members = find([run.path for run in runs])
    return report_models(LayerComparison(read_snapshots(members)))


def findings_in_noise(repeat: int) -> Iterator[dict]:
    """Default inspections of noise, each of which is then compared with two other models."""
    alone = []
    same_width = []
    unlike_width = []
    rivals = {}
    for seed in _seeds():
        run = rgcore.inspect(noise_model(seed), seed=seed)
        alone.append(_kinds(run) != ["nothing"])

        kind = seed % 20  # decides the architecture and the law
        if kind not in rivals:
            other = seed + 20 * TRIALS
            models = (noise_model(other), noise_model(other, WIDTH * 3 // 2))
            rivals[kind] = [rgcore.inspect(each, seed=other, **ONLY_FIGURES) for each in models]
        twin, wider = rivals[kind]
        same_width.append(_has_finding(_compare_models(twin, run)))
        unlike_width.append(_has_finding(_compare_models(wider, run)))

    yield _tally("a model of noise", alone, "at most 5%")
    yield _tally("two models of noise", same_width, "at most 5%")
    yield _tally("two models of noise, of unlike width", unlike_width, "at most 5%")


def findings_planted(repeat: int) -> Iterator[dict]:
    """An outlier and a trend in one model, and a change of low rank in another."""
    for width in (2 * WIDTH, WIDTH):
        found = [_finds_outlier_and_trend(seed, width) for seed in _seeds()]
        outliers = [outlier for outlier, _ in found]
        trends = [trend for _, trend in found]
        yield _tally(f"width {width}: 3 times the norm, or a spike", outliers, "at least 95%")
        yield _tally(f"width {width}: Hill falls to 2.5 with depth", trends, "at least 95%")

    changes = [_finds_rank(seed) for seed in _seeds()]
    yield _tally("a change of rank 2 or 4, of 2% of the norm", changes, "at least 95%")


def _finds_outlier_and_trend(seed: int, width: int) -> tuple[bool, bool]:
    rng = np.random.default_rng([seed, 1])
    model = noise_model(seed, width)
    odd = str(rng.choice(_oblong(model, width)))
    model[odd] = model[odd] * 3 if seed % 2 else _with_spike(model[odd], rng)
    square = next(name for name, weights in model.items() if len(set(weights.shape)) == 1)
    trending = _plant_trend(model, square, rng)

    rows = rgcore.inspect(model, seed=seed, **ONLY_FIGURES).rows("findings")
    has_outlier = any(row["kind"] == "unusual" and odd in row["where"] for row in rows)
    has_trend = any(row["kind"] == "depth" and trending in row["where"] for row in rows)
    return has_outlier, has_trend


def _oblong(model: dict[str, torch.Tensor], width: int) -> list[str]:
    return [name for name, weights in model.items() if max(weights.shape) > 2 * width]


def _with_spike(weights: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """One more singular value, of twice the largest."""
    size = 2 * torch.linalg.matrix_norm(weights.float(), 2)
    return (weights + size * _low_rank(weights.shape, 1, rng)).to(weights.dtype)


def _low_rank(shape: torch.Size, rank: int, rng: np.random.Generator) -> torch.Tensor:
    """With equal singular values, and a Frobenius norm of 1."""
    left, right = (np.linalg.qr(rng.standard_normal((side, rank))).Q for side in shape)
    return torch.from_numpy(left @ right.T / math.sqrt(rank)).float()


def _plant_trend(model: dict[str, torch.Tensor], first: str, rng: np.random.Generator) -> str:
    """Tilt the spectra of one type more and more, from block 0's `first`. Returns the type."""
    stack, _, rest = first.partition(".0.")
    for block in range(BLOCKS):
        name = f"{stack}.{block}.{rest}"
        left, sigma, right = torch.linalg.svd(model[name].float())
        # Hill's exponent of square noise is 3.4, and a tilt of 0.2 takes it to about 2.5.
        tilted = sigma * torch.arange(1, len(sigma) + 1) ** (-0.2 * block / (BLOCKS - 1))
        tilted *= sigma.norm() / tilted.norm()
        model[name] = (left * tilted @ right).to(model[name].dtype)
    return rest.removesuffix(".weight")


def _finds_rank(seed: int) -> bool:
    rng = np.random.default_rng([seed, 2])
    model = noise_model(seed)
    base = {name: model[name].float() for name in _oblong(model, WIDTH)[:BLOCKS]}
    rank = 2 if seed % 2 else 4
    tuned = {
        name: weights + 0.02 * weights.norm() * _low_rank(weights.shape, rank, rng)
        for name, weights in base.items()
    }
    rows = rgcore.inspect(base, tuned, seed=seed, nulls=[]).rows("findings")
    names_rank = re.compile(rf"rank of {rank}(?!\.?\d)")  # and not 25 or 2.5
    return any(row["kind"] == "change" and names_rank.search(row["text"]) for row in rows)


def findings_of_arms(repeat: int) -> Iterator[dict]:
    """Arms that differ in their random numbers alone, or in their width and have not trained."""
    with tempfile.TemporaryDirectory() as folder:
        trained = _pool(Path(folder, "trained"), width=32, lr=1e-2)
        narrow = _pool(Path(folder, "narrow"), width=32, lr=1e-12)
        wide = _pool(Path(folder, "wide"), width=96, lr=1e-12)

        identical = []
        unlike_width = []
        for seed in _seeds():
            rng = np.random.default_rng(seed)
            order = rng.permutation(RUNS_IN_POOL)
            ours = order[:SEEDS_IN_ARM]
            theirs = order[-SEEDS_IN_ARM:]
            identical.append(_arms_differ(trained[ours], trained[theirs]))
            unlike_width.append(_arms_differ(narrow[ours], wide[theirs]))
    yield _tally("identical arms", identical, "at most 5%")
    yield _tally("untrained arms of unlike width", unlike_width, "at most 5%")


def _pool(folder: Path, width: int, lr: float) -> np.ndarray:
    """Small runs that differ in their seeds, as a comparison's members."""
    spec = {
        "data": "toy",
        "model": {"use": "mlp3", "hidden": [width, width]},
        "optimizer": {"use": "adamw", "lr": lr},
        "train": {"steps": 8, "eval_every": 8},
        "capture": "none",
        "analysis": {"every": 8},
    }
    paths = [folder / str(index) for index in range(RUNS_IN_POOL)]
    with mock.patch("rg_reports.run_report.write_report"):  # nobody reads these runs' pages
        for index, path in enumerate(paths):
            rgcore.run(spec | {"seed": FIRST_SEED + index}, path, plugins={"toy": toy})
    return np.array(find(paths))


def _arms_differ(*arms: np.ndarray) -> bool:
    """Arms are matched by seed, so each arm's runs are given the seeds 0, 1 and 2."""
    members = {}
    for name, runs in zip("ab", arms, strict=True):
        members[name] = [
            attrs.evolve(run, seed=seed, arm=name, family=name) for seed, run in enumerate(runs)
        ]
    return _has_finding(report_arms(Comparison(members)))
