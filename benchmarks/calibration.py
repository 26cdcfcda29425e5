"""How often the verdicts are wrong, on small random trajectories whose truth is known.

A trajectory is 100 steps sampled every tenth, or ten steps in a row: one window either way.
"""

import itertools
from collections import Counter

import numpy as np
import torch
from measuring import alone

from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.summary import summarise
from rgcore.kernels.threads import map_over_cores
from rgcore.plugin.registry import Registry
from rgcore.spec.keywords import analysis_spec

DIFFERS = "differs-from-null"
SHAPES = ((64, 64), (48, 96), (128, 64), (96, 96))
MOMENTA, STRIDES = (0.0, 0.95), (1, 10)
SPECTRA = ("weight-esd", "update-esd", "log-flow", "core-flow", "grassmann-angles")


def power_law(alpha, count, rng):
    """One value from each of `count` equally likely slices, so that the exponent is there."""
    return ((np.arange(count) + rng.uniform(0.1, 0.9, count)) / count) ** (-1 / (alpha - 1))


def unlearned(shape, momentum, rng):
    """Gaussian weights that move by Gaussian gradients: every null holds."""
    weights, velocity = rng.standard_normal(shape), rng.standard_normal(shape)
    while True:
        yield weights
        velocity = momentum * velocity + np.sqrt(1 - momentum**2) * rng.standard_normal(shape)
        weights = weights + 1e-3 * velocity


def planted(shape, momentum, rng, alpha):
    """W <- exp(E / 2) W, where E is symmetric and abs(eig(E)) has that exponent."""
    side = min(shape)
    weights, axes = rng.standard_normal(sorted(shape)), rng.standard_normal((side, side))
    while True:
        yield weights if weights.shape == shape else weights.T
        axes = momentum * axes + np.sqrt(1 - momentum**2) * rng.standard_normal(axes.shape)
        basis = np.linalg.qr(axes).Q
        logs = 1e-4 * rng.permutation(power_law(alpha, side, rng)) * rng.choice([-1, 1], side)
        weights = (basis * np.exp(logs / 2)) @ basis.T @ weights


def verdicts(trajectory, stride, spectra, seed, registry):
    pipeline = Pipeline(
        analysis_spec({"spectra": spectra, "metrics": []}, seed, registry).analysis, seed
    )
    states = [torch.from_numpy(w.copy()) for w in itertools.islice(trajectory, 10 * stride + 1)]
    rows = []
    for step in range(stride, len(states), stride):
        earlier = {name: None if name == "weight-esd" else states[step - 1] for name in spectra}
        rows += map(pipeline.fit, pipeline.measure(step, "w", states[step], earlier))
    return {row["spectrum"]: row for row in summarise(rows)}


def rates(count):
    """{what: (times that it said "differs", times that it was asked)}"""
    registry = Registry.discover()
    kinds = itertools.cycle(itertools.product(STRIDES, MOMENTA, SHAPES))

    def trial(case):
        seed, (stride, momentum, shape) = case
        rng, said = np.random.default_rng(seed), {}
        found = verdicts(unlearned(shape, momentum, rng), stride, SPECTRA, seed, registry)
        for (name, row), column in itertools.product(
            found.items(), ("verdict", "spectrum_verdict")
        ):
            if row[column] != "inconclusive":
                said[f"false alarms: {name}, {column}"] = row[column] == DIFFERS
        for alpha in (3.5, 2.0):
            moving = planted(shape, momentum, rng, alpha)
            row = verdicts(moving, stride, ("core-flow",), seed, registry)["core-flow"]
            either = DIFFERS in (row["verdict"], row["spectrum_verdict"])
            said[f"found: planted alpha {alpha}"] = either
            if alpha != 2:
                form = "square" if shape[0] == shape[1] else "rectangular"
                said[f"found by the exponent alone: alpha {alpha}, {form}"] = (
                    row["verdict"] == DIFFERS
                )
        return said

    trials = map_over_cores(trial, zip(range(count), kinds, strict=False))
    asked = Counter(what for said in trials for what in said)
    return {
        what: (sum(said.get(what, 0) for said in trials), asked[what]) for what in sorted(asked)
    }


def calibration(repeat):
    for what, (hits, asked) in rates(240 * repeat).items():
        target = {"false alarms": "at most 5%", "found": "at least 90%"}.get(what.split(":")[0], "")
        yield alone(f"{what} ({hits} of {asked})", 100 * hits / asked, "%", target)
