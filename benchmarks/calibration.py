"""How often the verdicts are wrong, on random matrices whose truth is known.

The test's constants were set on smaller sides of 32, 40, 48, 64, 96, 100, 150, 160 and 300. The
figures are reported on other seeds, and but for 32 x 32 on other shapes. One constant, the peak's
scatter with few draws, was added after these shapes had raised false alarms with seeds from 1000.
"""

import itertools

import numpy as np
import torch
from measuring import alone

from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.summary import summarise
from rgcore.kernels.threads import map_over_cores
from rgcore.plugin.registry import Registry
from rgcore.spec.keywords import analysis_spec

FIRST_SEED = 2000
# With how many matrices of each kind are tried.
SHAPES = {
    (32, 32): 100,
    (36, 120): 100,
    (72, 72): 100,
    (112, 280): 100,
    (256, 256): 50,
    (320, 1280): 20,
    (1024, 1024): 4,
    (2048, 2048): 1,
}
WINDOW_SHAPES = {(32, 32): 12, (56, 112): 12, (144, 144): 8, (200, 400): 4}
VERDICTS = {"exponent": ("p", "verdict"), "shape": ("spectrum_p", "spectrum_verdict")}
SPECTRA = ("weight-esd", "update-esd", "log-flow", "core-flow", "grassmann-angles")


def gaussian(shape, rng):
    return rng.standard_normal(shape)


def heavy_tailed(shape, rng):
    return rng.standard_t(3, shape)


def pruned(shape, rng):
    return gaussian(shape, rng) * (rng.random(shape) < 0.1)


def scaled(shape, rng):
    rows, columns = (rng.lognormal(0, 0.4, side) for side in shape)
    return gaussian(shape, rng) * np.outer(rows, columns)


def spiked(shape, rng):
    """One direction at twice the strength at which it first leaves the bulk."""
    left, right = (x / np.linalg.norm(x) for x in map(rng.standard_normal, shape))
    return gaussian(shape, rng) + 2 * np.prod(shape) ** 0.25 * np.outer(left, right)


def power_law(alpha, count, rng):
    """One value from each of `count` equally likely slices, so that the exponent is there."""
    return ((np.arange(count) + rng.uniform(0.1, 0.9, count)) / count) ** (-1 / (alpha - 1))


def planted(shape, rng, alpha=None):
    """By default with an alpha anywhere from 2 to 4."""
    left, right = (np.linalg.qr(gaussian((side, min(shape)), rng)).Q for side in shape)
    return left * np.sqrt(power_law(alpha or rng.uniform(2, 4), min(shape), rng)) @ right.T


NOISES = (gaussian, heavy_tailed, pruned, scaled)


def unlearned(noise, shape, momentum, rng):
    """Weights that move by random gradients: every null holds."""
    weights, velocity = noise(shape, rng), gaussian(shape, rng)
    while True:
        yield weights
        velocity = momentum * velocity + np.sqrt(1 - momentum**2) * gaussian(shape, rng)
        weights = weights + 1e-3 * velocity


def planted_flow(shape, momentum, rng, alpha):
    """W <- exp(E / 2) W, where E is symmetric and abs(eig(E)) has that exponent."""
    side = min(shape)
    weights, axes = gaussian(sorted(shape), rng), gaussian((side, side), rng)
    while True:
        yield weights
        axes = momentum * axes + np.sqrt(1 - momentum**2) * gaussian(axes.shape, rng)
        basis = np.linalg.qr(axes).Q
        logs = 1e-4 * rng.permutation(power_law(alpha, side, rng)) * rng.choice([-1, 1], side)
        weights = (basis * np.exp(logs / 2)) @ basis.T @ weights


def default_pipeline(spectra=("weight-esd",)):
    spec = analysis_spec({"spectra": spectra, "metrics": []}, FIRST_SEED, Registry.discover())
    return Pipeline(spec.analysis, spec.seed)


def rows_of(pipeline, name, trajectory, steps):
    """Of that many steps after the first; with 0, of the first alone."""
    states = [torch.from_numpy(w.copy()) for w in itertools.islice(trajectory, steps + 1)]
    rows = []
    for step in range(1, steps + 1) if steps else [0]:
        earlier = {label: states[step - 1] if lag else None for label, lag in pipeline.lags.items()}
        rows += map(pipeline.fit, pipeline.measure(step, name, states[step], earlier))
    return rows


def trials(pipeline, make, count, steps=0):
    """The summaries of `count` matrices, each judged on its own. `make(rng)` is a trajectory."""

    def trial(seed):
        return summarise(rows_of(pipeline, str(seed), make(np.random.default_rng(seed)), steps))

    found = map_over_cores(trial, range(FIRST_SEED, FIRST_SEED + count))
    return [row for summary in found for row in summary]


def single(kind, shape, count, pipeline):
    return trials(pipeline, lambda rng: [kind(shape, rng).astype(np.float32)], count)


def share_found(rows, verdict):
    return 100 * np.mean(
        [p is not None and p < 0.01 for p in (row[VERDICTS[verdict][0]] for row in rows)]
    )


def share_inconclusive(rows):
    return 100 * np.mean([row[x] == "inconclusive" for row in rows for _, x in VERDICTS.values()])


def _false_alarms(what, rows):
    for verdict in VERDICTS:
        label = f"{what}, of {len(rows)}: p < 0.01 in {verdict}"
        yield alone(label, share_found(rows, verdict), "%", "at most 2%")
    yield alone(f"{what}: inconclusive", share_inconclusive(rows), "%", "at most 5%")


def one_checkpoint(repeat):
    pipeline = default_pipeline()
    found = {
        (kind, shape): single(kind, shape, count * repeat, pipeline)
        for kind in (*NOISES, planted, spiked)
        for shape, count in SHAPES.items()
    }
    for kind in NOISES:
        yield from _false_alarms(kind.__name__, [r for s in SHAPES for r in found[kind, s]])
    for shape in SHAPES:
        name = "x".join(map(str, shape))
        yield from _false_alarms(f"noise {name}", [r for k in NOISES for r in found[k, shape]])
        for kind, verdict in ((planted, "exponent"), (spiked, "shape")):
            label = f"{kind.__name__} {name}, of {len(found[kind, shape])}: found by {verdict}"
            yield alone(label, share_found(found[kind, shape], verdict), "%", "at least 90%")


def windows(repeat):
    """Ten steps, and a single one as between two checkpoints."""
    everything, flow = default_pipeline(SPECTRA), default_pipeline(("core-flow",))
    for steps in (10, 1):
        noise, planted_flows = [], []
        for shape, count in WINDOW_SHAPES.items():
            count *= repeat * (1 if steps > 1 else 4)

            def wandering(rng, shape=shape):
                return unlearned(rng.choice(NOISES), shape, rng.choice([0, 0.95]), rng)

            def flowing(rng, shape=shape):
                return planted_flow(shape, rng.choice([0, 0.95]), rng, rng.uniform(2, 4))

            noise += trials(everything, wandering, 2 * count, steps)
            planted_flows += trials(flow, flowing, count // 2, steps)
        for spectrum in SPECTRA:
            rows = [row for row in noise if row["spectrum"] == spectrum and row["status"] == "ok"]
            yield from _false_alarms(f"{steps}-step {spectrum}", rows)
        either = [min(row["p"], row["spectrum_p"]) < 0.01 for row in planted_flows]
        label = f"{steps}-step planted flow, of {len(either)}: found"
        yield alone(label, 100 * np.mean(either), "%", "at least 90%")


def untrained_models(repeat):
    pipeline, shapes = default_pipeline(), [(80, 80), (80, 80), (80, 80), (40, 80), (80, 320)]

    def alarms(seed):
        rng, kind = np.random.default_rng(seed), NOISES[seed % len(NOISES)]
        layers = {f"{seed}.{at}": kind(shapes[at % 5], rng).astype(np.float32) for at in range(200)}
        rows = [row for name, w in layers.items() for row in rows_of(pipeline, name, [w], 0)]
        return any("differs-from-null" in row.values() for row in summarise(rows))

    found = map_over_cores(alarms, range(FIRST_SEED, FIRST_SEED + 20 * repeat))
    label = f"models of 200 untrained layers, of {len(found)}: any alarm"
    yield alone(label, 100 * np.mean(found), "%", "at most 10%")


def calibration(repeat):
    for part in (one_checkpoint, windows, untrained_models):
        yield from part(repeat)
