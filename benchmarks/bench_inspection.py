"""`inspect` beside WeightWatcher: the same numbers, the time, and the memory."""

import logging
import tempfile
import warnings
from pathlib import Path

import torch
from measuring import RG, alone, median_seconds, process, versus
from safetensors.torch import save_file

import rgcore

GPT2, OTHER_FAMILY = "openai-community/gpt2", "distilbert/distilbert-base-uncased"
LLAMA_STYLE = "HuggingFaceTB/SmolLM2-135M-Instruct"  # stored in bfloat16
EIGENVALUE_FLOOR = 1e-5  # WeightWatcher's


def _watcher(model):
    import weightwatcher

    logging.getLogger("weightwatcher").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    return weightwatcher.WeightWatcher(model=model)


def _weights_of(model, table):
    """The layers that WeightWatcher has analysed."""
    modules = dict(model.named_modules())
    return {name: modules[name].weight for name in table.longname}


def inspection(repeat):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(GPT2)
    weights = _weights_of(model, _watcher(model).describe())
    rgcore.inspect({"warm-up": torch.randn(64, 64)})
    theirs, ours = median_seconds(
        lambda: _watcher(model).analyze(), lambda: rgcore.inspect(weights, nulls=[]), repeat=repeat
    )
    yield versus(f"GPT-2, {len(weights)} layers, no shuffle", theirs, ours, target="3x")
    theirs, ours = median_seconds(
        lambda: _watcher(model).analyze(ERG=True, randomize=True),
        lambda: rgcore.inspect(weights),
        repeat=repeat,
    )
    yield versus("with the ERG gap, traps and a null", theirs, ours, target="10x")
    yield alone("rg inspect of GPT-2, whole process", process(*RG, "inspect", GPT2).seconds)


def agreement(repeat):
    from transformers import AutoModel, AutoModelForCausalLM

    families = {GPT2: AutoModelForCausalLM, OTHER_FAMILY: AutoModel, LLAMA_STYLE: AutoModel}
    for name, family in families.items():
        model = family.from_pretrained(name, dtype="auto")
        weights = _weights_of(model, _watcher(model).describe())
        run = rgcore.inspect(weights, nulls=[])  # as stored, which decides the modes that we drop
        theirs = _watcher(model.float()).analyze(ERG=True)
        both = theirs.merge(run.fits, left_on="longname", right_on="matrix", suffixes=("_ww", ""))
        gaps = (both.alpha / both.alpha_ww - 1).abs()
        equal = (gaps < 1e-6) & (both.n_tail == both.num_pl_spikes)
        free = both.xmin > EIGENVALUE_FLOOR  # dropping values below a tail leaves it as it is
        yield alone(f"{name}: layers", len(both), "")
        yield alone("  with alpha above 10", int((both.alpha > 10).sum()), "")
        yield alone("  with equal tail", int((both.n_tail == both.num_pl_spikes).sum()), "")
        yield alone("  with equal alpha and tail", int(equal.sum()), "")
        yield alone("  with equal ERG gap", int((both.erg_gap == both.ERG_gap).sum()), "")
        yield alone("  where its floor does not bind", int(free.sum()), "")
        yield alone("  unequal there", int((free & ~equal).sum()), "", "0")
        yield alone("  largest relative difference in alpha there", float(gaps[free].max()), "")


def memory(repeat):
    """GPT-2's shapes with random entries, and ten times as many blocks and embeddings."""
    shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12 + [(50_257, 768)]
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 10):
            file = Path(folder, "model.safetensors")
            save_file({f"w{i}": torch.randn(s) for i, s in enumerate(shapes * copies)}, file)
            finished = process(*RG, "inspect", file)
            size = f"{file.stat().st_size / 1e9:.1f} GB"
            yield alone(f"rg inspect of {size}, peak memory", finished.megabytes, "MB")
            yield alone(f"rg inspect of {size}", finished.seconds)
