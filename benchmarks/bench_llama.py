"""A Llama under rg, in the plain transformers loop, and in that loop under torch.compile."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tomli_w
import training_speeds

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers")
KEYS += ("num_attention_heads", "num_key_value_heads")


class Case(NamedTuple):
    """A model with GPT-2's vocabulary and a tied head, and how it is trained."""

    name: str
    sizes: tuple[int, ...]  # for KEYS
    context: int
    batch: int
    accumulate: int

    @property
    def config(self):
        return dict(zip(KEYS, self.sizes, strict=True)) | {"tie_word_embeddings": True}


SMALL = Case("width 128", (128, 384, 4, 4, 4), 256, 4, 4)
# SmolLM2's shapes. Its weights take 541 MB, so that is what a second copy would add.
LARGE = Case("135M", (576, 1536, 30, 9, 3), 128, 4, 1)


def _theirs(case, loop):
    sizes = (case.context, case.batch, case.accumulate)
    return training_speeds.of_baseline("llama", loop, json.dumps(case.config), *sizes)


def _ours(case):
    data = {"use": "python-stdlib", "train_tokens": 500_000, "context": case.context}
    train = {"batch_size": case.batch, "accumulate": case.accumulate}
    spec = {
        "data": data | {"probe_batches": 1, "bleu_prompts": 0},
        "model": {"use": "transformers", "type": "llama", "config": case.config},
        "optimizer": {"use": "adamw", "lr": 3e-4},
        "train": train | {"clip_norm": 1.0, "device": "cpu"},
        "capture": "none",
        "analysis": {"spectra": []},
    }
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "spec.toml")
        file.write_text(tomli_w.dumps(spec))
        return training_speeds.of_rg(file, {}, case.accumulate * case.batch * case.context)


def _beside(case, baselines, repeat):
    loops = {loop: partial(_theirs, case, loop) for loop in baselines}
    loops["rg"] = partial(_ours, case)
    return training_speeds.side_by_side(case.name, loops, repeat)


def llama(repeat):
    """The targets: twice the plain loop's speed, in no more memory."""
    return _beside(SMALL, ["plain", "compiled"], repeat)


def llama_135m(repeat):
    """The targets: the plain loop's speed, and no second copy of the weights."""
    return _beside(LARGE, ["plain"], repeat)


def llama_135m_compiled(repeat):
    """Apart from `llama_135m`, since its 30 blocks take minutes to compile."""
    return _beside(LARGE, ["compiled"], repeat)
