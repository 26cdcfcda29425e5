"""Analyses a file of weights with one tool, and prints the seconds and each matrix's figures.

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
    return figures(fits.matrix, alpha=fits.alpha, spectral_norm=fits.spectral_norm)


def rg_quick(model, nulls):
    import rgcore

    health = rgcore.inspect(model, quick=True).health
    return figures(health.matrix, spectral_norm=health.spectral_norm)


def weightwatcher(model, nulls):
    from weightwatcher import WeightWatcher

    logging.getLogger("weightwatcher").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    table = WeightWatcher(model=model).analyze(**{"randomize": True} if nulls else {})
    return figures(table.longname, alpha=table.alpha, spectral_norm=table.sv_max)


def diffract(model, nulls):
    """In its fastest profile, which keeps nothing on disk."""
    from diffract import Session

    fields = ["pl_alpha", "pl_ks", "stable_rank", *["esd_rand_max"] * bool(nulls)]
    with Session(profile="ram") as session:
        session.models.add(model, model_id="block")
        session.compute.apply(*fields)
        table = session.results.export_metrics("pl_alpha", export_format="pandas")
    return figures(table.parameter_name, alpha=table.pl_alpha)


def figures(names, **columns):
    """By figure, and then by the matrix's name in the file."""
    names = [name.removesuffix(".weight") for name in names]
    return {
        figure: dict(zip(names, map(float, values), strict=True))
        for figure, values in columns.items()
    }


def as_module(weights, dtype):
    layers = nn.ModuleDict()
    for name in list(weights):
        weight = weights.pop(name).to(dtype, copy=True)
        layers[name] = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layers[name].weight = nn.Parameter(weight)
    return layers


if __name__ == "__main__":
    name, file, nulls = sys.argv[1:]
    tools = {"rg": rg, "rg --quick": rg_quick, "weightwatcher": weightwatcher, "diffract": diffract}
    tool = tools[name]
    dtype = torch.bfloat16 if tool in (rg, rg_quick) else torch.float32
    tool(as_module({"small": torch.randn(128, 192)}, dtype), int(nulls))
    model = as_module(load_file(file), dtype)
    start = time.perf_counter()
    found = tool(model, int(nulls))
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, **found}))
