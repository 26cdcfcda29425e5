"""How often the verdicts are wrong, on random matrices whose truth is known.

The test's constants were set on smaller sides of 32, 40, 48, 64, 96, 100, 150, 160 and 300. The
figures are reported on other seeds, and but for 32 x 32 on other shapes. One constant, the peak's
scatter with few draws, was added after these shapes had raised false alarms with seeds from 1000.
The spacing at the edge, the degrees of freedom and the count of blocks were set on 8 x 64,
16 x 64, 40 x 160 and squares of 32, 40, 64, 100 and 160, with seeds 1 and 2.
"""

import functools
import itertools

import numpy as np
import torch
from measuring import alone
from scipy.linalg import block_diag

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
BLOCK_SHAPES = {(48, 48): 100, (120, 240): 50, (336, 336): 50, (768, 768): 5}
ADAPTER_SHAPES = {(192, 192): 50, (128, 640): 50}
ADAPTER_RANKS = (8, 16, 32, 64)
FAR_TAIL_SHAPES = ((20, 20), (26, 80), (44, 44), (70, 120))
FAR_TAIL_COUNT = 20_000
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


def block_diagonal(shape, rng):
    """With 2 to 24 blocks."""
    count = rng.choice([2, 4, 8, 24])
    rows, columns = (np.arange(side) * count // side for side in shape)
    return gaussian(shape, rng) * (rows[:, None] == columns)


def banded(shape, rng):
    """With 3 to 49 entries in a column."""
    rows = np.arange(shape[0])
    columns = np.arange(shape[1]) * shape[0] // shape[1]
    return gaussian(shape, rng) * (abs(rows[:, None] - columns) <= rng.choice([1, 4, 12, 24]))


def hidden_blocks(shape, rng):
    """On a faint background, with scaled rows and columns in random order."""
    entries = block_diagonal(shape, rng) + 0.03 * gaussian(shape, rng)
    rows, columns = (rng.lognormal(0, 0.2, side) for side in shape)
    return rng.permutation(rng.permutation(entries * np.outer(rows, columns)), axis=1)


def planted_blocks(shape, rng):
    """Four blocks, each with an alpha of 2.5."""
    block_shape = [side // 4 for side in shape]
    return block_diag(*(planted(block_shape, rng, 2.5) for _ in range(4)))


NOISES = (gaussian, heavy_tailed, pruned, scaled)
BLOCK_NOISES = (block_diagonal, banded, hidden_blocks)


def adapter(left, right):
    return [torch.from_numpy(x).float() for x in (left, np.full(left.shape[1], 2.0), right)]


def noise_adapter(shape, rank, rng):
    """B is Gaussian or has heavy tails, and A is uniform, as PEFT makes it."""
    left = rng.choice([gaussian, heavy_tailed])((shape[0], rank), rng)
    return adapter(left, rng.uniform(-1, 1, (shape[1], rank)))


def spiked_adapter(shape, rank, rng):
    """One direction of B is three times as long as the others."""
    left = gaussian((shape[0], rank), rng)
    left[:, 0] *= 3
    return adapter(left, gaussian((shape[1], rank), rng))


def planted_adapter(shape, rank, rng):
    left, right = (np.linalg.qr(gaussian((side, rank), rng)).Q for side in shape)
    return adapter(left * np.sqrt(power_law(rng.uniform(2, 3), rank, rng)), right)


def unlearned_adapter(shape, rank, rng):
    """Both factors move by random steps. In half of the cases B starts at zero."""
    left = gaussian((shape[0], rank), rng) * rng.choice([0, 1])
    right = gaussian((shape[1], rank), rng)
    while True:
        yield adapter(left, right)
        left = left + 0.05 * gaussian(left.shape, rng)
        right = right + 0.05 * gaussian(right.shape, rng)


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


def default_pipeline(spectra=("weight-esd",), null_draws="auto"):
    table = {"spectra": spectra, "metrics": [], "null_draws": null_draws}
    spec = analysis_spec(table, FIRST_SEED, Registry.discover())
    return Pipeline(spec.analysis, spec.seed)


def rows_of(pipeline, name, trajectory, steps):
    """Of that many steps after the first; with 0, of the first alone."""
    states = [
        torch.from_numpy(weights.copy()) if isinstance(weights, np.ndarray) else weights
        for weights in itertools.islice(trajectory, steps + 1)
    ]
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


def share_found_by_either(rows):
    return 100 * np.mean([min(row["p"], row["spectrum_p"]) < 0.01 for row in rows])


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
        label = f"{steps}-step planted flow, of {len(planted_flows)}: found"
        yield alone(label, share_found_by_either(planted_flows), "%", "at least 90%")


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


def far_tail(repeat):
    """With a single draw and no more. A model of many layers needs p to be right this far down."""
    pipeline = default_pipeline(null_draws=1)

    def noise(rng):
        # The test is least cautious on Gaussian entries, so other kinds would only dilute them.
        return [gaussian(tuple(rng.choice(FAR_TAIL_SHAPES)), rng).astype(np.float32)]

    rows = trials(pipeline, noise, FAR_TAIL_COUNT * repeat)
    for level in (1e-2, 1e-3, 1e-4):
        for verdict, (column, _) in VERDICTS.items():
            count = sum(row[column] is not None and row[column] < level for row in rows)
            label = f"one draw, of {len(rows)}: p < {level:g} in {verdict}"
            yield alone(label, count, "matrices", f"at most {level * len(rows):g}")


def blocks_and_bands(repeat):
    pipeline = default_pipeline()

    def of_every_shape(kind):
        found = (single(kind, shape, n * repeat, pipeline) for shape, n in BLOCK_SHAPES.items())
        return list(itertools.chain.from_iterable(found))

    for kind in BLOCK_NOISES:
        yield from _false_alarms(kind.__name__, of_every_shape(kind))
    rows = of_every_shape(planted_blocks)
    yield alone(f"planted_blocks, of {len(rows)}: found", share_found_by_either(rows), "%", "")


def adapter_trials(kind, rank, repeat):
    pipeline = default_pipeline()
    rows = []
    for shape, count in ADAPTER_SHAPES.items():
        rows += trials(pipeline, lambda rng, shape=shape: [kind(shape, rank, rng)], count * repeat)
    return rows


def adapters(repeat):
    updates = default_pipeline(("update-esd",))
    for rank in ADAPTER_RANKS:
        yield from _false_alarms(f"rank {rank}", adapter_trials(noise_adapter, rank, repeat))
        moved = []
        for shape, count in ADAPTER_SHAPES.items():
            walk = functools.partial(unlearned_adapter, shape, rank)
            moved += trials(updates, walk, count * repeat, steps=1)
        yield from _false_alarms(f"rank {rank}, updates", moved)
        for kind in (spiked_adapter, planted_adapter):
            rows = adapter_trials(kind, rank, repeat)
            label = f"{kind.__name__} of rank {rank}, of {len(rows)}: found"
            yield alone(label, share_found_by_either(rows), "%", "at least 90%")


def calibration(repeat):
    for part in (one_checkpoint, windows, untrained_models, far_tail, blocks_and_bands, adapters):
        yield from part(repeat)
