"""What summary.csv, verdicts.csv and a comparison's tables should hold, from the plain rows."""

import itertools
import math
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
from oracle_fits import tail_length
from oracle_spectra import FLOWS
from oracle_verdicts import (
    DIFFERS,
    INCONCLUSIVE,
    SAME,
    control_false_discoveries,
    matched_logs,
    tested,
)
from scipy import stats
from statsmodels.stats.multitest import multipletests

FOLLOWED = (
    *("erg_gap", "effective_rank", "num_traps", "max_angle", "trimmed_alpha", "cauchy_distance"),
    *("overlap_left", "overlap_right", "relative_update"),
    *("tail_excess", "norm", "spectral_norm", "stable_rank"),
)
FIGURES = ("alpha", "alpha_hill", *FOLLOWED)
JUDGED = (
    *("null", "null_alpha_median", "null_alpha_low", "null_alpha_high"),
    *("spectrum_effect", "null_effect", "scale_ratio", "hill_depth", "hill_observed", "hill_null"),
    *("p", "q", "shape_statistic", "shape_ratio", "spectrum_p", "spectrum_q"),
)


def grouped(rows, *keys):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def present(rows, key):
    return [row[key] for row in rows if row.get(key) is not None]


def windows_of(fits, size):
    """Counted back from the last step, and then cut where a matrix's spectrum has changed."""
    steps, windows = sorted({row["step"] for row in fits}), []
    while steps:
        inside = [x for x in steps[-size:] if 4 * (x - steps[0]) >= 3 * (steps[-1] - steps[0])]
        steps = steps[: -len(inside)]
        series = grouped([row for row in fits if row["step"] in inside], "matrix", "spectrum")
        left = list(series.values())
        while left:
            states = [_last_state(rows) for rows in left]
            windows.insert(0, states)
            left = [rows[: -len(state)] for rows, state in zip(left, states, strict=True)]
            left = [rows for rows in left if rows]
    return windows


def _last_state(rows):
    def is_like_the_last(row):
        steady = [key for key in ("alpha_hill", "effective_rank") if row.get(key)]
        ratios = [row[key] / rows[-1][key] for key in steady if rows[-1].get(key)]
        return row["status"] == rows[-1]["status"] and all(0.8 <= x <= 1.25 for x in ratios)

    return list(itertools.takewhile(is_like_the_last, rows[::-1]))[::-1]


def summaries(fits, window):
    verdicts, summary = [], []
    for series in windows_of(fits, window):
        summary, in_window = [], []
        for rows in series:
            row = _describe(rows) | dict.fromkeys(JUDGED)
            row |= {"verdict": INCONCLUSIVE, "spectrum_verdict": INCONCLUSIVE}
            judged = [row | _judged(rows, null) for null in rows[0]["nulls"]] or [row]
            in_window += judged
            summary.append(judged[0])
        for family in grouped(in_window, "spectrum", "null").values():
            control_false_discoveries(family)
        verdicts += in_window
    return {"summary": summary, "verdicts": verdicts}


def _describe(rows):
    statuses, alphas = [row["status"] for row in rows], present(rows, "alpha")
    (status,) = set(statuses)
    described = {key: rows[0][key] for key in ("matrix", "spectrum", "type", "block")} | {
        "status": status,
        "reason": [row["reason"] for row in rows if row["status"] == status][-1],
        "first_step": rows[0]["step"],
        "last_step": rows[-1]["step"],
        "n_steps": len(rows),
        "n_ok": statuses.count("ok"),
        "bound_hits": statuses.count("at-bound"),
        "alpha_mean": np.mean(alphas) if alphas else None,
        "alpha_std": np.std(alphas, ddof=1) if len(alphas) > 1 else None,
    }
    for key in ("alpha", "ks", "n_tail", "n_values", "decades", "alpha_hill", *FOLLOWED):
        described[f"{key}_median"] = np.median(found) if (found := present(rows, key)) else None
    described["tail"] = tail_length(described["n_tail_median"], described["decades_median"])
    return described | {f"{k}_last": rows[-1].get(k) for k in ("alpha", *FOLLOWED)}


def _judged(rows, null):
    tests = [row["nulls"][null] for row in rows if null in row["nulls"]]
    columns = {"null": null} | _null_alpha(tests) | _effects(tests)
    return columns | tested(tests, len(rows), two_sided=rows[0]["spectrum"] in FLOWS)


def _null_alpha(tests):
    """The median of the draws' alphas, and a 99% prediction interval, in log(alpha - 1)."""
    logs = np.log(np.concatenate([test["alphas"] for test in tests]) - 1)
    ends = {"median": np.median(logs)} if len(logs) else {}
    if len(logs) > 2:
        half = stats.t.ppf(0.995, len(logs) - 1) * logs.std(ddof=1) * math.sqrt(1 + 1 / len(logs))
        ends |= {"low": ends["median"] - half, "high": ends["median"] + half}
    return {f"null_alpha_{name}": 1 + math.exp(end) for name, end in ends.items()}


def _effects(tests):
    ratios, chance = [], []
    for own, logs in map(matched_logs, tests):
        ratios.append(own - logs.mean(0))
        if (count := len(logs)) > 2:
            distances = np.abs(logs - logs.mean(0)).mean(1) * math.sqrt((count + 1) / (count - 1))
            chance.append(stats.gmean(distances))
    return {
        "spectrum_effect": np.median([np.abs(ratio).mean() for ratio in ratios]),
        "null_effect": np.median(chance) if chance else None,
        "scale_ratio": math.exp(np.median([np.median(ratio) for ratio in ratios])),
    }


def outcomes(tables):
    """One run's figures, by (checkpoint, metric)."""
    final, best = tables["metrics"][-1], min(tables["metrics"], key=lambda row: row["val_loss"])
    scores = [key for key in final if key.endswith(("_loss", "_accuracy", "_bleu"))]
    scores.remove("batch_loss")
    return (
        {("best", key): best[key] for key in scores}
        | {("final", key): final[key] for key in scores}
        | {("run", key): final[key] for key in final if key.startswith(("clip_", "max_"))}
        | {("run", f"{row['event']}_step"): row["step"] for row in tables.get("events", [])}
        | {("final", key): final[key] for key in final if key.startswith("plugin_")}
        | {("run", "best_step"): best["step"]}
        | {("run", "drift"): final["val_loss"] - best["val_loss"]}
    )


def interval(values):
    mean, count = np.mean(values), len(values)
    if count == 1:
        return {"mean": mean, "low": None, "high": None, "n": 1}
    half = stats.t.ppf(0.975, count - 1) * np.std(values, ddof=1) / math.sqrt(count)
    return {"mean": mean, "low": mean - half, "high": mean + half, "n": count}


def t_test(differences):
    """scipy's. Differences that are all 0 have a p of 1, and other equal ones have no test."""
    row = interval(differences)
    if row["n"] == 1:
        return row | {"p": None}
    if not any(differences):
        return row | {"p": 1}
    if np.allclose(differences, differences[0], rtol=1e-10, atol=0):
        return row | {"low": None, "high": None, "p": None}
    return row | {"p": stats.ttest_1samp(differences, 0).pvalue}


def correct(rows, key="p", floor=0):
    """statsmodels' Holm, over these rows."""
    tested = [row for row in rows if row[key] is not None]
    with mock.patch("gc.collect"):  # which would take statsmodels a tenth of a second a call
        corrected = multipletests([row[key] for row in tested], method="holm")[1] if tested else []
    for row in rows:
        reading = "one seed: no interval" if row["n"] == 1 else "the same in every seed: no test"
        row |= {"p_holm": None, "reading": reading}
    for row, p in zip(tested, np.maximum(corrected, floor), strict=True):
        side = "lower" if row["mean"] < 0 else "higher"
        row |= {"p_holm": p, "reading": side if p < 0.05 else "no detectable difference"}


def _with_perplexities(rows, suffix=""):
    """A language model's loss has a second row."""
    for row in rows:
        yield row
        if row["metric"].endswith("_loss"):
            ends = {k: math.exp(row[k]) for k in ("mean", "low", "high") if row[k] is not None}
            yield row | ends | {"metric": row["metric"].replace("loss", "perplexity") + suffix}


def comparison(arms, perplexities, followed=None):
    """From {arm: {seed: a complete run's tables}}. `followed` are the arms with spectral curves."""
    figures = {arm: {s: outcomes(run) for s, run in runs.items()} for arm, runs in arms.items()}
    tables = {
        name: [] for name in ("runs", "differences", "arms", "contrasts", "spectra", "blocks")
    }
    for arm, runs in arms.items():
        for checkpoint, metric in next(iter(figures[arm].values())):
            found = interval(present(figures[arm].values(), (checkpoint, metric)))
            tables["arms"].append({"arm": arm, "checkpoint": checkpoint, "metric": metric} | found)
        for seed, found in figures[arm].items():
            row = {"arm": arm, "seed": seed, "status": "complete", "used": True, "note": None}
            row["folder"] = runs[seed]["folder"]
            tables["runs"].append(row | {"_".join(key): value for key, value in found.items()})
        rows = [{"arm": arm, "seed": s} | row for s, run in runs.items() for row in run["summary"]]
        for table, keys in {"spectra": ("matrix", "type", "block"), "blocks": ("block",)}.items():
            keys = ("arm", "spectrum", *keys)
            for label, members in grouped(rows, *keys).items():
                if table == "spectra" or members[0]["block"] is not None:
                    tables[table].append(dict(zip(keys, label, strict=True)) | _pooled(members))
    losses = {
        arm: np.mean(present(runs.values(), ("best", "val_loss"))) for arm, runs in figures.items()
    }
    ranking = sorted(arms, key=losses.get)
    for arm, other in itertools.combinations(ranking, 2):
        seeds = [seed for seed in figures[arm] if seed in figures[other]]
        for key in figures[arm][seeds[0]]:
            row = {"arm": arm, "versus": other, "checkpoint": key[0], "metric": key[1]}
            differences = [figures[arm][s][key] - figures[other][s][key] for s in seeds]
            tables["contrasts"].append(row | t_test(differences))
    spectral = _spectral({arm: arms[arm] for arm in ranking if arm in (followed or arms)})
    tables["contrasts"] += spectral.pop("contrasts")
    for rows in grouped(tables["contrasts"], "checkpoint", "metric").values():
        correct(rows)
    if perplexities:
        tables["arms"] = list(_with_perplexities(tables["arms"]))
        tables["contrasts"] = list(_with_perplexities(tables["contrasts"], "_ratio"))
    return tables | spectral


def _spectral(arms):
    """curves.csv, and the spectral rows of contrasts.csv before their correction."""
    values = [
        {"arm": arm, "seed": seed, "figure": figure, "value": fit[figure]}
        | {key: fit[key] for key in ("step", "matrix", "spectrum", "type")}
        for arm, runs in arms.items()
        for seed, run in runs.items()
        for fit in run["fits"]
        for figure in FIGURES
        if fit.get(figure) is not None
    ]
    by_type = values if len(set(present(values, "type"))) > 1 else []
    values = [row | {"type": None} for row in values] + by_type
    curves, contrasts = [], []
    for place, rows in grouped(values, "spectrum", "type", "figure").items():
        label = dict(zip(("spectrum", "type", "figure"), place, strict=True))
        for (arm, step), own in grouped(rows, "arm", "step").items():
            means = [np.mean(present(run, "value")) for run in grouped(own, "seed").values()]
            curves.append({"arm": arm, "step": step} | label | interval(means))
        last = max(present(rows, "step"))
        ends = {(r["arm"], r["seed"], r["matrix"]): r["value"] for r in rows if r["step"] == last}
        for arm, other in itertools.combinations(arms, 2):
            by_seed = defaultdict(list)
            for (owner, seed, matrix), value in ends.items():
                if owner == arm and (other, seed, matrix) in ends:
                    by_seed[seed].append(value - ends[other, seed, matrix])
            if by_seed:
                row = {"arm": arm, "versus": other, "checkpoint": "last"} | label
                row["metric"] = ":".join(part for part in place if part)
                contrasts.append(row | t_test(list(map(np.mean, by_seed.values()))))
    return {"curves": curves, "contrasts": contrasts}


def _pooled(rows):
    """Rows of summary.csv, averaged within each run and then over the runs."""
    fitted = [row for row in rows if row["status"] == "ok"]
    sources = {key: (rows, f"{key}_last") for key in ("alpha", *FOLLOWED)}
    sources["window_alpha"] = fitted, "alpha_median"
    sources["null_alpha"] = fitted, "null_alpha_median"
    columns = {}
    for name, (members, key) in sources.items():
        by_run = [present(run, key) for run in grouped(members, "seed").values()]
        if means := [np.mean(values) for values in by_run if values]:
            found = interval(means)
            columns[name] = found.pop("mean")
            columns |= {f"{name}_{end}": value for end, value in found.items()}
    counts = {f"{n} {status}" for status, n in Counter(row["status"] for row in rows).items()}
    columns["status"] = lambda cell: set(cell.split(", ")) == counts
    columns["short_tails"] = present(rows, "tail").count("short")
    for key in ("verdict", "spectrum_verdict"):
        differ, same, unsure = map(present(rows, key).count, (DIFFERS, SAME, INCONCLUSIVE))
        assert differ + same + unsure == len(rows)
        columns[key] = f"{differ} differ, {same} same as null, {unsure} inconclusive"
    return columns
