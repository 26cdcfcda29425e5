"""The test against a null, from its definitions: gradients by autograd, and sums written out."""

import math

import numpy as np
import torch
from scipy import stats

DIFFERS, SAME, INCONCLUSIVE = "differs-from-null", "same-as-null", "inconclusive"
DEPTHS = (8, 4, 2)
SHAPES = ("concentration", "peak", "scale", "spread")
# The calibrated constants, on purpose not imported: a change to one has to be made twice.
EDGE_FACTORS, PEAK_FACTOR_OF_ONE_DRAW = {"concentration": 1.1, "peak": 1.2}, 0.5
SHARES = dict.fromkeys(DEPTHS, 1 / 3) | dict.fromkeys(SHAPES, 1 / 6) | {"peak": 1 / 2}
LEVEL, NEGLIGIBLE, NEGLIGIBLE_TILT, MAX_SCATTER = 0.01, 0.01, 1e-3, 0.4
MODEL_DRAWS, FREEDOM, MIN_VALUES = 10, 60, 8
PEAK_FREEDOM, FREEDOM_OF_A_SPACING = 20, 5


def statistic(name, logs):
    """Of a tensor of the logs of ascending values. A number names a depth of Hill's exponent."""
    count, values = len(logs), logs.exp()
    middle = logs[count // 8 : count - count // 8]
    if name in DEPTHS:
        top = max(count // name, 4)
        return -(values[-top:] / values[-top - 1]).log().mean().log()
    half = count // 2 - count // 8
    return {
        "concentration": (values.square().mean() / values.mean() ** 2).log(),
        "peak": (values[-1] / values.mean()).log(),
        "scale": middle.mean(),
        "spread": middle[half:].mean() - middle[:half].mean(),
    }[name]


def edge_spacing(logs):
    """Of the top three logs, if the singular values follow the law of a soft edge."""
    used = int(np.clip(len(logs) // 2, 6, 12))
    sigma = np.exp(logs / 2)[::-1]
    depths = (np.arange(1, used + 1) - 0.75) ** (2 / 3)
    slope = (sigma[0] - sigma[used - 1]) / (depths[-1] - depths[0])
    spacing = slope * (depths[2] - depths[0]) / 2
    return 2 * spacing / sigma[0]


def modelled_scatter(name, logs, two_sided, draws):
    count, point = len(logs), torch.tensor(logs, requires_grad=True)
    (gradient,) = torch.autograd.grad(statistic(name, point), point)
    effects = []  # of each value straying by one local spacing
    for i in range(count):
        reach = max(2, min(i, count - 1 - i) // 2)
        low, high = max(i - reach, 0), min(i + reach, count - 1)
        spacing = (logs[high] - logs[low]) / (high - low)
        if i == count - 1:
            spacing = max(spacing, edge_spacing(logs))
        effects.append(float(gradient[i]) * spacing)
    places = math.pi * (np.arange(count) + 0.5) / count
    covariance = sum(
        2 / (math.pi**2 * k) * np.outer(np.sin(k * places), np.sin(k * places))
        for k in range(1, count + 1)
    )
    variance = sum(
        effects[i] * covariance[i, j] * effects[j] for i in range(count) for j in range(count)
    )
    factor = EDGE_FACTORS.get(name, 1) + (name == "peak") * PEAK_FACTOR_OF_ONE_DRAW / draws
    return math.sqrt(variance * (2 if two_sided else 1)) * factor


def matched_logs(test):
    """The real spectrum and the draws, cut to one length from the top."""
    size = min(map(len, [test["real"], *test["draws"]]))
    return np.log(test["real"][-size:]), np.log([draw[-size:] for draw in test["draws"]])


def _one_statistic(name, steps, two_sided, groups):
    real = np.array([float(statistic(name, torch.tensor(own))) for own, _ in steps])
    drawn = [np.array([float(statistic(name, x)) for x in torch.tensor(d)]) for _, d in steps]
    centres, count = np.array([each.mean() for each in drawn]), sum(map(len, drawn))
    expected, shift = np.median(centres), np.median(real - centres)
    of_one_group = [modelled_scatter(name, d.mean(0), two_sided, len(d)) for _, d in steps]
    model = np.median(of_one_group * np.sqrt(groups)) ** 2
    squares = sum(((each - each.mean()) ** 2).sum() for each in drawn)
    blend = (MODEL_DRAWS * model + squares) / (MODEL_DRAWS + count - len(steps))
    scatter = math.sqrt(max(model, blend) * (1 + 1 / count))
    negligible = NEGLIGIBLE
    if name in DEPTHS:
        negligible += NEGLIGIBLE_TILT * math.exp(min(expected, expected + shift))
    if name == "peak":
        p = stats.t.sf((shift - negligible) / scatter, PEAK_FREEDOM)
    else:
        spacings = min(len(draws) * max(len(own) // 8, 4) for own, draws in steps)
        freedom = min(FREEDOM, FREEDOM_OF_A_SPACING * spacings)
        p = 2 * stats.t.sf((abs(shift) - negligible) / scatter, freedom)
    return {"expected": expected, "shift": shift, "scatter": scatter, "p": p / SHARES[name]}


def tested(tests, n_steps, two_sided):
    """The columns of one matrix and spectrum in a window, before the matrices are set together."""
    tests = [test for test in tests if len(matched_logs(test)[0]) >= MIN_VALUES]
    steps = [matched_logs(test) for test in tests]
    groups = [test["groups"] for test in tests]
    if len(steps) < n_steps / 2:
        return {}
    found = {name: _one_statistic(name, steps, two_sided, groups) for name in (*DEPTHS, *SHAPES)}
    depth, shape = (min(names, key=lambda x: found[x]["p"]) for names in (DEPTHS, SHAPES))
    shown = depth if found[depth]["p"] < LEVEL else 4
    sharp = [min(found[x]["scatter"] for x in names) <= MAX_SCATTER for names in (DEPTHS, SHAPES)]
    effect = np.median([np.abs(own - draws.mean(0)).mean() for own, draws in steps])
    return {
        "hill_depth": 1 / shown,
        "hill_observed": 1 + math.exp(found[shown]["expected"] + found[shown]["shift"]),
        "hill_null": 1 + math.exp(found[shown]["expected"]),
        "p": min(1.0, found[depth]["p"]),
        "verdict": SAME if sharp[0] or effect < NEGLIGIBLE else INCONCLUSIVE,
        "shape_statistic": shape,
        "shape_ratio": math.exp(found[shape]["shift"]),
        "spectrum_p": min(1.0, found[shape]["p"]),
        "spectrum_verdict": SAME if sharp[1] else INCONCLUSIVE,
    }


def control_false_discoveries(family):
    """In place, over the matrices of one spectrum and null."""
    for prefix in ("", "spectrum_"):
        if rows := [row for row in family if row[f"{prefix}p"] is not None]:
            found = stats.false_discovery_control([row[f"{prefix}p"] for row in rows])
            for row, q in zip(rows, found, strict=True):
                row[f"{prefix}q"] = q
                if q < LEVEL:
                    row[f"{prefix}verdict"] = DIFFERS
