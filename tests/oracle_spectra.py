"""What fits.csv should hold, from the weights by full SVDs.

Null draws are random, so they come from the run's own files, once they have kept what their null
must keep.
"""

import hashlib
import json
import math
from urllib.parse import unquote

import numpy as np
import oracle_fits
import plain_spectra as plain
import torch
from scipy import special, stats
from scipy.spatial.distance import jensenshannon

from rgcore.kernels import tail_excess

EPS = float(np.finfo(np.float32).eps)
FLOWS = ("relative-flow", "log-flow", "core-flow", "grassmann-angles")
TESTS = {
    "random-signs": ("weight-esd", "update-esd"),
    "shuffled-weights": ("weight-esd",),
    "shuffled-update": ("update-esd",),
    "shuffled-gradient": ("gradient-esd",),
    "rotated-update": FLOWS,
    "gaussian-update": ("update-esd", *FLOWS),
}


def stored_spectra(folder, step):
    number = json.loads((folder / "manifest.json").read_text())["analysis"]
    (file,) = (x for x in folder.glob(f"analysis/{number}/spectra/*.npz") if int(x.stem) == step)
    with np.load(file) as archive:
        return {tuple(map(unquote, key.split("/"))): archive[key] for key in archive}


def noise(matrix):
    """The largest singular value that rounding to float32 could give."""
    return 2 * EPS * float(matrix.norm()) * sum(1 / math.sqrt(side) for side in matrix.shape)


def esd(matrix, floor):
    values = plain.weight_esd(matrix)
    return values[values > floor**2]


def spectrum(name, before, after, gradient):
    if name == "weight-esd":
        return esd(after, noise(after))
    if name == "gradient-esd":
        return esd(gradient, noise(gradient))
    update = esd(after - before, max(noise(before), noise(after)))
    core, angles = plain.core_and_angles(before, after)
    relative = plain.relative_flow(before, after)
    return {
        "update-esd": update,
        "relative-flow": relative,
        "log-flow": plain.log_deviation(relative)[-2 * len(update) :],
        "core-flow": core[-2 * len(update) :],
        "grassmann-angles": angles[-len(update) :],
    }[name]


def check_draws(stored, key, real, before, after):
    """`key` is (matrix, spectrum, null, draw)."""
    matrix, name, null, draw = key
    values = stored[key]
    assert len(values) != len(real) or not np.allclose(values, real, rtol=1e-4, atol=0), key
    if name not in FLOWS:  # the Frobenius norm
        np.testing.assert_allclose(values.sum(), real.sum(), rtol=1e-4, err_msg=str(key))
        return
    # An update D moves no mode further than ||D|| ||pinv(W0)||, whatever its direction.
    update, along = after - before, 0.0
    if null == "rotated-update":  # which keeps the part along W0, and turns only the rest
        along = float((update * before).sum() / before.square().sum())
    size = torch.linalg.matrix_norm(update - along * before, 2 if along else "fro")
    reach = abs(along) + float(size / torch.linalg.svdvals(before)[-1])
    if name == "relative-flow":
        assert np.abs(np.sqrt(values) - 1).max() <= reach, key
    elif name == "grassmann-angles":
        assert np.sin(np.sqrt(values.max())) <= reach, key
    elif name == "log-flow" or before.shape[0] == before.shape[1]:
        same = plain.log_deviation(stored[matrix, "relative-flow", null, draw])[-len(values) :]
        np.testing.assert_allclose(values, same, rtol=1e-6, atol=1e-12, err_msg=str(key))


def weightwatcher(weight, shuffled, fit):
    values, (m, n) = plain.weight_esd(weight)[::-1], weight.shape
    rank = len(esd(weight, noise(weight)))
    logs = np.log(values / values.mean())
    bulk = math.sqrt(m) + math.sqrt(n)
    edge = bulk**2 + 2.02 * bulk * (1 / math.sqrt(m) + 1 / math.sqrt(n)) ** (1 / 3)
    kurtosis = 3 / float((weight != 0).double().mean()) - 3  # of Gaussian entries among zeros
    edge += 2 * kurtosis * bulk**2 / math.sqrt(m * n)
    edge *= float(weight.square().mean())
    row = {
        "rank_loss": len(values) - rank,
        "log_norm": math.log10(values.sum()),
        "log_spectral_norm": math.log10(values[0]),
        "stable_rank": values.sum() / values[0],
        "entropy": stats.entropy(values[:rank]) / math.log(rank),
        "effective_rank": math.exp(stats.entropy(np.sqrt(values))),
        "detx_num": next((k for k in range(1, len(logs)) if logs[:k].sum() < 0), len(logs)),
    }
    if shuffled is not None:
        row["num_traps"] = int((shuffled > edge).sum())
        row["mp_softrank"] = edge / values[0]
        padded = np.pad(shuffled[::-1], (0, rank))[:rank]
        row["rand_distance"] = jensenshannon(values[:rank], padded)
    if fit["alpha"]:
        row["alpha_weighted"] = fit["alpha"] * math.log10(values[0])
        row["log_alpha_norm"] = special.logsumexp(fit["alpha"] * np.log(values)) / math.log(10)
        row["erg_gap"] = row["detx_num"] - fit["n_tail"]
    return row


def sizes(matrix):
    norm = float(torch.linalg.matrix_norm(matrix))
    spectral_norm = float(torch.linalg.matrix_norm(matrix, 2))
    return {"norm": norm, "spectral_norm": spectral_norm, "stable_rank": norm**2 / spectral_norm**2}


def overlap(before, after, k):
    before, after = before.double().flatten(1), after.double().flatten(1)
    (u0, _, v0), (u1, _, v1) = (torch.linalg.svd(w, full_matrices=False) for w in (before, after))
    return {
        "overlap_left": float((u0[:, :k].T @ u1[:, :k]).square().sum() / k),
        "overlap_right": float((v0[:k] @ v1[:k].T).square().sum() / k),
        "relative_update": float((after - before).norm() / before.norm()),
    }


def fit_row(label, settings, seed, stored, before, after, gradient=None):
    """The row for `label`'s step, matrix and spectrum. "nulls" holds what the verdicts need."""
    matrix, name = label["matrix"], label["spectrum"]
    row = dict(label)
    if name == "update-esd" or name in FLOWS:
        rounding = 0.21 * EPS * math.hypot(before.norm(), after.norm())
        row["rounding_share"] = rounding / float((after - before).norm())
    if name == "grassmann-angles" and after.shape[0] == after.shape[1]:
        return row | oracle_fits.fit([]) | {"null_alpha": None, "nulls": {}}
    if name in FLOWS:
        row["condition_before"], row["condition_after"] = map(np.linalg.cond, (before, after))

    # The fit takes the stored values, since the least change can tip it to another xmin.
    values, expected = stored[matrix, name], spectrum(name, before, after, gradient)
    floor = 1e-6 * math.sqrt(expected[-1]) if name == "gradient-esd" else 1e-9
    np.testing.assert_allclose(values**0.5, expected**0.5, 1e-5, floor, err_msg=str(label))
    alpha_max = settings.get("fitter", {}).get("alpha_max", math.inf)
    row |= (fit := oracle_fits.fit(values, alpha_max))
    row |= oracle_fits.beside_alpha(values, fit)
    if name in ("log-flow", "core-flow") and after.shape[0] == after.shape[1]:
        law = stats.halfcauchy(scale=float(2 * (after - before).norm() / before.norm()))
        row["cauchy_distance"] = stats.kstest(expected, law.cdf).statistic
    if name == "update-esd" and "overlap" in settings.get("metrics", ()):
        row |= overlap(before, after, 8)
    if name == "grassmann-angles":
        row["max_angle"] = math.sqrt(expected[-1])
    if name == "update-esd":
        row |= sizes(after - before)
    if name == "gradient-esd":
        row |= sizes(gradient)
    if name == "weight-esd":
        row |= sizes(after)
        # Its windows are random. test_tail_excess.py holds the function to its plain formula.
        excess = tail_excess(after.float(), seed, matrix)
        row |= excess.columns() if excess else {}
        row |= weightwatcher(after, stored[matrix, name, "shuffled-weights", "0"], fit)
    if dropped := settings.get("drop_largest"):
        row["n_trimmed"] = oracle_fits.outliers(values, alpha_max) if dropped == "auto" else dropped
        trimmed = oracle_fits.fit(values[: len(values) - row["n_trimmed"]], alpha_max)
        row |= {f"trimmed_{k}": trimmed[k] for k in ("status", "alpha", "xmin", "ks", "n_tail")}
    if count := settings.get("bootstrap"):
        digest = hashlib.sha256(repr((seed, label["step"], matrix, name)).encode()).digest()
        rng = np.random.default_rng(int.from_bytes(digest))
        row |= oracle_fits.uncertainty(values, fit, count, rng)

    nulls = {}
    for null in (null for null in settings["nulls"] if name in TESTS[null]):
        keys = [(matrix, name, null, str(draw)) for draw in range(settings["null_draws"])]
        for key in keys:
            check_draws(stored, key, expected, before, after)
        draws = [stored[key] for key in keys]
        assert len({draw.tobytes() for draw in draws}) == len(draws)
        alphas = [oracle_fits.fit(draw, alpha_max)["alpha"] for draw in draws]
        nulls[null] = {"real": values, "draws": draws, "alphas": np.array([*filter(None, alphas)])}
        nulls[null]["groups"] = stored.get((matrix, name, null, "groups"), [1.0])[0]
    if not nulls:
        return row | {"null_alpha": None, "nulls": nulls}
    first = next(iter(nulls.values()))["alphas"]
    centre = 1 + np.exp(np.log(first - 1).mean()) if len(first) else None
    return row | {"null_alpha": centre, "nulls": nulls}
