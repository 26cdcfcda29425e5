"""Analyses a file of weights with one tool, and prints the seconds and each matrix's alpha.

python benchmarks/block_tools.py TOOL FILE NULLS   (NULLS is 0 or 1)

Only the tool's own calls are timed, after a small matrix has warmed it up. The other tools go
through numpy, which has no bfloat16, so they get the same values in float32.
"""

import json
import logging
import sys
import time
import warnings

import torch
from safetensors.torch import load_file
from torch import nn


def rg(model, nulls):
    import rgcore

    fits = rgcore.inspect(model, **{} if nulls else {"nulls": []}).fits
    return dict(zip(fits.matrix, fits.alpha, strict=True))


def weightwatcher(model, nulls):
    from weightwatcher import WeightWatcher

    logging.getLogger("weightwatcher").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    table = WeightWatcher(model=model).analyze(**{"randomize": True} if nulls else {})
    return dict(zip(table.longname, table.alpha, strict=True))


def diffract(model, nulls):
    """In its fastest profile, which keeps nothing on disk."""
    from diffract import Session

    fields = ["pl_alpha", "pl_ks", "stable_rank", *["esd_rand_max"] * bool(nulls)]
    with Session(profile="ram") as session:
        session.models.add(model, model_id="block")
        session.compute.apply(*fields)
        table = session.results.export_metrics("pl_alpha", export_format="pandas")
    return dict(zip(table.parameter_name, table.pl_alpha, strict=True))


def as_module(weights, dtype):
    layers = nn.ModuleDict()
    for name in list(weights):
        weight = weights.pop(name).to(dtype, copy=True)
        layers[name] = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layers[name].weight = nn.Parameter(weight)
    return layers


if __name__ == "__main__":
    name, file, nulls = sys.argv[1:]
    tool = {"rg": rg, "weightwatcher": weightwatcher, "diffract": diffract}[name]
    dtype = torch.bfloat16 if tool is rg else torch.float32
    tool(as_module({"small": torch.randn(128, 192)}, dtype), int(nulls))
    model = as_module(load_file(file), dtype)
    start = time.perf_counter()
    alphas = tool(model, int(nulls))
    seconds = time.perf_counter() - start
    alphas = {key.removesuffix(".weight"): float(alpha) for key, alpha in alphas.items()}
    print(json.dumps({"seconds": seconds, "alphas": alphas}))
