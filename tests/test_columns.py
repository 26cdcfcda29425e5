"""Every cell of every CSV that rg writes, against the plain formulas in oracle_*.py.

A table, column or row that has no oracle fails, so a new one needs its formula here.
"""

import csv
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from made_sweeps import SEEDS, make_sweep, read_run
from oracle_contests import contest
from oracle_layers import layer_tables
from oracle_spectra import FLOWS, TESTS, fit_row, stored_spectra
from oracle_summaries import comparison, present, summaries
from oracle_training import Replay, dense
from oracle_verdicts import DIFFERS, SAME
from safetensors.torch import save_file
from support import gaussian, rg, with_singular_values

import rgcore

WINDOW = 10
# The columns that tell a table's rows apart.
KEYS = {
    "metrics": ("step",),
    "timing": ("step",),
    "fits": ("step", "matrix", "spectrum"),
    "summary": ("matrix", "spectrum"),
    "verdicts": ("last_step", "matrix", "spectrum", "null"),
    "events": ("step", "event"),
    "skipped": ("tensor",),
    "retraction": ("step", "factor"),
    "runs": ("arm", "seed"),
    "differences": ("key", "arm"),
    "arms": ("arm", "checkpoint", "metric"),
    "contrasts": ("arm", "versus", "checkpoint", "metric"),
    "spectra": ("arm", "spectrum", "matrix"),
    "blocks": ("arm", "spectrum", "block"),
    "curves": ("arm", "spectrum", "type", "figure", "step"),
    "tuned": ("family",),
    "winners": ("family", "versus", "metric"),
    "target": ("arm",),
    "models": ("model",),
    "layers": ("model", "spectrum", "matrix"),
    "types": ("model", "spectrum", "type", "figure"),
    "unmatched": ("model", "spectrum", "matrix"),
}
# The tests of plugins/reports, plugins/health and plugins/inspect have the formulas of these.
CHECKED_BY_PLUGINS = ("findings", "unusual", "health", "alerts")
# Relative and absolute. Training is in float32, and the analysis in float64.
TRAINED = ("metrics", "retraction")
FLOAT32, FLOAT64 = (1e-4, 5e-7), (1e-5, 1e-12)


def text(value):
    return "" if value is None else str(value)


def agrees(cell, expected, tolerance):
    """`expected` is a number, text, None for a blank, or a test of the cell."""
    if callable(expected):
        return expected(cell)
    if expected is None or isinstance(expected, str | bool):
        return cell == text(expected)
    relative, absolute = tolerance
    return cell != "" and math.isclose(float(cell), expected, rel_tol=relative, abs_tol=absolute)


def check(folder, tables):
    """The folder has these CSV files and no others, with these cells and no others."""
    files = [file for file in folder.rglob("*.csv") if not file.parent.name.startswith(".")]
    stems = [file.stem for file in files if file.stem not in CHECKED_BY_PLUGINS]
    assert sorted(stems) == sorted(tables)
    wrong = {}
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open(newline="") as file:
            written = list(reader := csv.DictReader(file))
        columns = {column for row in rows for column in row} - {"nulls"} | {*KEYS[name]}
        assert set(reader.fieldnames) <= columns, f"{name}.csv has a column with no oracle"
        expected = {tuple(text(row[key]) for key in KEYS[name]): row for row in rows}
        labels = [tuple(row[key] for key in KEYS[name]) for row in written]
        assert sorted(labels) == sorted(expected), f"{name}.csv has other rows"
        for label, row in zip(labels, written, strict=True):
            for column in columns:
                cell, value = row.get(column, ""), expected[label].get(column)
                if not agrees(cell, value, FLOAT32 if name in TRAINED else FLOAT64):
                    wrong.setdefault(f"{name}.{column}", f"{label}: {cell!r}, not {value!r}")
    assert not wrong, "\n".join(f"{column} at {where}" for column, where in sorted(wrong.items()))


def label(step, earlier, matrix, spectrum, weight):
    parts = matrix.removesuffix(".weight").split(".", 2)
    in_block, lagged = len(parts) == 3, spectrum in ("update-esd", *FLOWS)
    return {"step": step, "matrix": matrix, "spectrum": spectrum} | {
        "step_before": earlier if lagged else None,
        "type": parts[-1],
        "block": int(parts[1]) if in_block else None,
        "shape": "x".join(map(str, weight.shape)),
        "dtype": "float32",
    }


def train_and_check(spec, folder):
    run = rgcore.run(spec, folder)
    replay, settings, fits = Replay(run, spec), spec["analysis"], []
    for step in range(0, spec["train"]["steps"] + 1, settings["every"]):
        stored = stored_spectra(run.path, step)
        for matrix in settings["matrices"]:
            before, after = (dense(replay.stored[at], matrix) for at in (max(0, step - 1), step))
            gradient, analysed = replay.gradients[max(1, step)].get(matrix), after
            applied = settings
            if gradient is None:  # factors are analysed in a basis of their own column space
                applied = settings | {"nulls": []}  # none holds for orthonormal factors
                stored[matrix, "weight-esd", "shuffled-weights", "0"] = None  # so no traps
                analysed = torch.linalg.svd(after).U[:, : replay.sct["rank"]].T @ after
            for spectrum in settings["spectra"] if step else ["weight-esd"]:
                row = label(step, step - 1, matrix, spectrum, after)
                fits.append(fit_row(row, applied, spec["seed"], stored, before, analysed, gradient))
    tables = replay.tables | {"fits": fits} | summaries(fits, WINDOW)
    timing = [
        {"step": row["step"], "seconds": lambda cell: float(cell) >= 0} for row in tables["metrics"]
    ]
    check(run.path, tables | {"timing": timing})
    # Once checked, the run's own digits go on to a comparison, whose intervals magnify rounding.
    metrics = pd.read_csv(run.path / "metrics.csv").to_dict("records")
    return tables | {"metrics": metrics, "folder": str(run.path.resolve())}


def check_compared_alone(spec, tables):
    rg("compare", "run", "--out", "comparison")
    runs = {spec["seed"]: tables}
    tuning = contest({"run": {"run": (spec["optimizer"]["lr"], runs)}})
    check(Path("comparison"), comparison({"run": runs}, perplexities=False) | tuning)


def base_spec(steps, seed=7, **analysis):
    return {
        "seed": seed,
        "optimizer": {"use": "sgd", "lr": 0.1, "min_lr": 0.04, "weight_decay": 0.01},
        "schedule": {"use": "warmup-cosine", "warmup_steps": 3},
        "train": {"steps": steps, "batch_size": 64, "eval_every": 4, "clip_norm": 1.5},
        "capture": {"every": 1},
        "analysis": {"spectra": ["weight-esd"], "nulls": [*TESTS], "null_draws": 3} | analysis,
    }


def perceptron(digits):
    return {
        "data": {"use": "mnist", "path": str(digits)},
        "model": {"use": "mlp3", "hidden": [20, 20]},
    }


@pytest.mark.slow
def test_a_run_with_every_spectrum_and_null(digits):
    spectra = ["weight-esd", "update-esd", "gradient-esd", *FLOWS]
    spec = base_spec(23, every=1, matrices=["fc1.weight", "fc2.weight"], spectra=spectra)
    spec["analysis"] |= {"drop_largest": 2, "metrics": ["weightwatcher", "traps", "overlap"]}
    tables = train_and_check(spec | perceptron(digits), "run")
    check_compared_alone(spec, tables)
    # Each window is the last quarter of the run up to its end. A change of state cuts some again.
    whole = {(0, 0), (1, 1), (2, 2), (3, 3), (4, 5), (6, 8), (9, 12), (13, 17), (18, 23)}
    spans = {(row["first_step"], row["last_step"]) for row in tables["verdicts"]}
    assert whole < spans
    for first, last in spans:
        assert any(start <= first <= last <= end for start, end in whole)
    assert 0 < tables["metrics"][-1]["clip_fraction"] < 1
    assert max(present(tables["fits"], "alpha")) > 10
    for column in ("verdict", "spectrum_verdict"):
        assert {DIFFERS, SAME} <= set(present(tables["verdicts"], column))
    assert present(tables["fits"], "cauchy_distance") and present(tables["fits"], "overlap_left")
    assert len(set(present(tables["verdicts"], "hill_depth"))) == 3


def test_a_run_with_factors_and_a_range_on_alpha(digits):
    spec = base_spec(12, every=1, matrices=["fc1.weight", "fc2.weight"]) | perceptron(digits)
    spec["analysis"]["fitter"] = {"use": "clauset", "alpha_max": 3.0}
    sct = {"use": "sct", "layers": ["fc2"], "rank": 10, "init": "dense"}
    spec["interventions"] = [sct | {"every": 3, "check_every": 2, "latch": 0.01}]
    tables = train_and_check(spec, "run")
    check_compared_alone(spec, tables)
    assert tables["events"][0]["step"] > 1
    kinds = {(row["status"], row["alpha"] is not None) for row in tables["fits"]}
    assert {("ok", True), ("at-bound", True)} <= kinds


def test_an_inspection_with_a_bootstrap():
    matrix, files, weights = "blocks.3.mlp.up.weight", {}, {}
    for step in (100, 250):
        # Heavy tails, and one entry large enough to be a trap.
        weight = gaussian(60, 40, seed=step) * gaussian(40, seed=1).mul(0.5).exp()
        weight[0, 0] = 25
        tensors = {matrix: weight, "norm.bias": torch.ones(9), "ids": torch.eye(9).long()}
        files[step], weights[step] = f"step-{step}.safetensors", weight.double()
        save_file(tensors, files[step])
    settings = {"spectra": ["weight-esd", "update-esd"], "nulls": [*TESTS], "null_draws": 4}
    settings |= {"bootstrap": 20, "drop_largest": 1, "metrics": ["weightwatcher", "traps"]}
    rgcore.inspect(*files.values(), out="run", seed=5, **settings)
    fits = []
    for step, spectrum in ((100, "weight-esd"), (250, "weight-esd"), (250, "update-esd")):
        row = label(step, 100, matrix, spectrum, weights[step]) | {"checkpoint": files[step]}
        stored = stored_spectra(Path("run"), step)
        fits.append(fit_row(row, settings, 5, stored, weights[100], weights[step]))
    skipped = [
        {"step": 100, "tensor": "norm.bias", "reason": lambda cell: "vector" in cell},
        {"step": 100, "tensor": "ids", "reason": lambda cell: "not floating-point" in cell},
    ]
    check(Path("run"), {"fits": fits, "skipped": skipped} | summaries(fits, 1))
    for column in ("num_traps", "gof_p", "lr_lognormal", "lr_truncated_power_law"):
        assert any(present(fits, column)), column


def test_an_inspection_of_several_layers_with_one_draw():
    sigma = np.arange(1, 65) ** -0.5
    weights = {
        "noise": gaussian(32, 48),
        "pruned": gaussian(48, 40, seed=1) * (gaussian(48, 40, seed=2) > 0.8),
        "spiked": gaussian(32, 48, seed=3) + 0.3,
        "power": with_singular_values(sigma, 70).float(),
        "tiny": gaussian(7, 30),
    }
    weights = {f"blocks.{at}.mlp.{name}.weight": weights[name] for at, name in enumerate(weights)}
    save_file(weights, "w.safetensors")
    settings = {"spectra": ["weight-esd"], "nulls": ["random-signs", "shuffled-weights"]}
    settings["null_draws"] = 1
    rgcore.inspect("w.safetensors", out="run", **settings)
    stored, fits = stored_spectra(Path("run"), 0), []
    for name, weight in weights.items():
        row = label(0, None, name, "weight-esd", weight) | {"checkpoint": "w.safetensors"}
        fits.append(fit_row(row, settings, 1337, stored, None, weight.double()))
    tables = {"fits": fits} | summaries(fits, 1)
    check(Path("run"), tables)
    assert set(present(fits, "tail")) == {"short", "long"}
    assert any(row["p"] < row["q"] for row in tables["summary"] if row["p"])
    assert len(set(present(tables["summary"], "spectrum_verdict"))) == 3


def gpt_spec(seed, lr):
    matrices = [f"blocks.{b}.{kind}.weight" for b in (0, 1) for kind in ("attn.v", "mlp.up")]
    spec = base_spec(6, seed, every=3, matrices=matrices, drop_largest="auto")
    spec["optimizer"]["lr"] = lr
    spec["train"]["batch_size"] = 4
    spec["model"] = {"use": "gpt", "blocks": 2, "heads": 2, "width": 16}
    spec["data"] = {"use": "text", "path": "corpus", "tokenizer": "bytes", "context": 24}
    spec["data"] |= {"train_tokens": 500, "val_tokens": 200, "test_tokens": 300}
    spec["data"] |= {"probe_batches": 2, "bleu_prompts": 3}
    return spec


@pytest.mark.slow
def test_gpt_runs_and_their_comparison():
    Path("corpus").mkdir()
    for index in range(3):
        phrases = np.random.default_rng(index).choice(["a+b=", "a+b+c=", "a-c="], 200)
        Path(f"corpus/{index}.txt").write_text("".join(phrases))
    rates = {"slow": 0.1, "fast": 2.5, "middle": 0.4, "wild": 1e30}
    seeds = {"slow": (1, 2, 3), "fast": (1, 2), "middle": (2, 3)}
    arms = {
        arm: {s: train_and_check(gpt_spec(s, rates[arm]), f"runs/{arm}/seed-{s}") for s in own}
        for arm, own in seeds.items()
    }
    wild = rgcore.run(gpt_spec(1, rates["wild"]), "runs/wild")
    rg("compare", "runs", "--out", "comparison")
    tables = comparison(arms, perplexities=True)
    left_out = {"arm": "wild", "seed": 1, "status": "diverged", "used": False}
    left_out |= {"folder": str(wild.path.resolve()), "note": f"at step {wild.manifest['step']}"}
    tables["runs"].append(left_out)
    tried = arms | {"wild": {1: {"diverged": True}}}
    tables |= contest({"sgd": {arm: (rates[arm], runs) for arm, runs in tried.items()}})
    tables["differences"] = [{"key": "optimizer.lr", "arm": a, "value": rates[a]} for a in rates]
    check(Path("comparison"), tables)
    assert any(0 < bleu < 100 for bleu in present(tables["runs"], "final_test_bleu"))
    assert any(present(tables["runs"], "run_drift"))
    assert any(row["trimmed_alpha"] != row["alpha"] for row in tables["spectra"])
    assert set(present(tables["contrasts"], "n")) == {1, 2}
    assert len(set(present(tables["contrasts"], "reading"))) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("eval_every", [1, 3])
def test_a_comparison_of_tuned_families_with_a_target(eval_every):
    rng = np.random.default_rng(3)
    ends = {
        "near": {0.01: 1.3, 0.03: 1.0, 0.1: 1.0, 0.3: None},
        "edge": {0.1: 1.5, 0.3: 1.2},
        "plain": {0.2: 1.205},
        "slow": {0.1: 1.9, 0.2: 1.52, 0.4: 1.8},
        "slower": {0.1: 1.7},
    }
    drawn = {
        family: {lr: end and end + 0.01 * rng.standard_normal(3) for lr, end in own.items()}
        for family, own in ends.items()
    }
    # Without seed 1, the other of these two is the better.
    drawn["near"] |= {0.03: [1.0, 1.02, 1.001], 0.1: [1.021, 0.995, 1.012]}
    names = make_sweep(drawn, eval_every=eval_every)
    rg("compare", "sw", "--target", 1.52)
    families = {
        family: {arm: (lr, {s: read_run(arm, s) for s in SEEDS}) for lr, arm in own.items()}
        for family, own in names.items()
    }
    tried = {arm: runs for own in families.values() for arm, (_, runs) in own.items()}
    tuning, wild = contest(families, target=1.52), names["near"][0.3]
    arms = {arm: runs for arm, runs in tried.items() if arm != wild}
    tables = comparison(arms, False, followed=present(tuning["tuned"], "arm"))
    tables["runs"] += [
        {"arm": wild, "seed": seed, "status": "diverged", "used": False, "note": "at step 12"}
        | {"folder": run["folder"]}
        for seed, run in tried[wild].items()
    ]
    arrivals = tuning.pop("runs")
    tables["runs"] = [row | arrivals[row["arm"], row["seed"]] for row in tables["runs"]]
    tables["differences"] = [
        {"key": "optimizer.lr", "arm": arm, "value": lr}
        for own in names.values()
        for lr, arm in own.items()
    ]
    check(Path("sw/comparison"), tables | tuning)
    winners = tuning["winners"]
    assert set(present(winners, "bound")) == {"at least", "unknown"}
    assert {"lower", "no detectable difference"} <= set(present(winners, "reading"))
    assert ("sooner" in present(winners, "reading")) == (eval_every == 1)
    assert any(row["held_out_mean"] != pytest.approx(row["mean"]) for row in winners)
    assert {0, 3} < set(present(tuning["target"], "reached"))
    assert any(row["p"] < 0.05 <= row["p_holm"] for row in tables["contrasts"])


def test_a_comparison_of_two_inspections():
    names = [f"blocks.{block}.{kind}.weight" for block in range(3) for kind in ("up", "down")]
    base = {name: gaussian(30, 40, seed=seed) for seed, name in enumerate([*names, "head.weight"])}
    tuned = {f"body.{name}": base[name] + 0.1 * base[name].roll(1) for name in names}
    tuned[f"body.{names[0]}"], tuned["task.weight"] = gaussian(20, 40), gaussian(2, 40)
    runs = {
        name: rgcore.inspect(weights, out=name, nulls=[])
        for name, weights in {"base": base, "tuned": tuned}.items()
    }
    rg("compare", "base", "tuned", "--out", "out")
    matched = {f"body.{name}": (name, "suffix") for name in names}
    matched[f"body.{names[0]}"] = names[0], "block and type"
    check(Path("out"), layer_tables(runs, {"base": base, "tuned": tuned}, matched))


@pytest.mark.parametrize(
    "written", ["step,loss\n1,2.01\n", "step,loss\n1,\n", "step,loss,new\n1,2,\n", "step,loss\n"]
)
def test_the_check_misses_no_cell_column_row_or_file(written):
    tables = {"metrics": [{"step": 1, "loss": 2.0}]}
    Path("metrics.csv").write_text("step,loss\n1,2\n")
    check(Path(), tables)
    with pytest.raises(AssertionError):
        check(Path(), {})
    Path("metrics.csv").write_text(written)
    with pytest.raises(AssertionError):
        check(Path(), tables)
