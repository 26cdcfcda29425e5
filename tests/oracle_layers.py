"""What the tables of a comparison of two models should hold."""

import numpy as np
import torch
from made_sweeps import records
from oracle_summaries import FIGURES, grouped, present


def _distance(weight, base):
    if weight.shape != base.shape:
        return None
    ours, theirs = (torch.linalg.svdvals(each.double()) ** 2 for each in (weight, base))
    return float((ours - theirs).abs().sum() / theirs.sum())


def layer_tables(runs, weights, matched):
    """`runs` and `weights` are by name, the base first. `matched` has (counterpart, rule)."""
    base, model = runs
    fits = {name: {row["matrix"]: row for row in records(run.fits)} for name, run in runs.items()}
    label = {"model": model, "versus": base, "spectrum": "weight-esd"}
    layers, types = [], []
    for name, (other, rule) in matched.items():
        ours, theirs = fits[model][name], fits[base][other]
        row = label | {"matrix": name, "versus_matrix": other, "matched_by": rule}
        row |= {"type": ours["type"], "block": ours["block"]}
        row["distance"] = _distance(weights[model][name], weights[base][other])
        for key in ("shape", "status", *(key for key in FIGURES if key in ours)):
            row |= {key: ours[key], f"versus_{key}": theirs[key]}
            row |= {f"{key}_change": ours[key] - theirs[key]} if key in FIGURES else {}
        layers.append(row)
    for (kind,), rows in grouped(layers, "type").items():
        for key in (key for key in FIGURES if key in rows[0]):
            changes = np.array(present(rows, f"{key}_change"))
            types.append(
                label
                | {"type": kind, "figure": key, "layers": len(rows)}
                | {"median": np.median(present(rows, key)), "median_change": np.median(changes)}
                | {"versus_median": np.median(present(rows, f"versus_{key}"))}
                | {"higher": (changes > 0).sum(), "lower": (changes < 0).sum()}
            )
    taken = {model: set(matched), base: {other for other, _ in matched.values()}}
    unmatched = [
        {"model": owner, "versus": other, "spectrum": "weight-esd", "matrix": name}
        | {"shape": row["shape"], "reason": lambda cell, other=other: cell.startswith(other)}
        for owner, other in ((model, base), (base, model))
        for name, row in fits[owner].items()
        if name not in taken[owner]
    ]
    models = [
        {"model": name, "kind": "inspection", "step": 0, "status": "complete"}
        | {"matrices": len(weights[name]), "folder": str(run.path)}
        for name, run in runs.items()
    ]
    return {"models": models, "layers": layers, "types": types, "unmatched": unmatched}
