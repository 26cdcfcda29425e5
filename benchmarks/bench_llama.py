"""A Llama under rg and in the plain transformers loop, each in a process of its own.

Each speed is the mean over the same number of steps. Our peak memory includes evaluating, a
checkpoint, and saving the best and the final weights; theirs, only the steps.
"""

import json
import os
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tomli_w
from measuring import BASELINE, PYTHON, RG, process, versus

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers")
KEYS += ("num_attention_heads", "num_key_value_heads")


class Case(NamedTuple):
    """A model with GPT-2's vocabulary and a tied head, and how it is trained."""

    sizes: tuple[int, ...]  # for KEYS
    context: int
    batch: int
    accumulate: int
    steps: int
    speed_target: str
    memory_target: str

    @property
    def config(self):
        return dict(zip(KEYS, self.sizes, strict=True)) | {"tie_word_embeddings": True}


CASES = {
    "width 128": Case((128, 384, 4, 4, 4), 256, 4, 4, 8, "2x", "1x"),
    # SmolLM2's shapes. Its weights take 541 MB, so that is what a second copy would add.
    "135M": Case((576, 1536, 30, 9, 3), 128, 4, 1, 10, "1x", "under +541 MB"),
}


def _theirs(case):
    sizes = (case.context, case.batch, case.accumulate, case.steps)
    finished = process(*PYTHON, BASELINE / "plain_llama.py", json.dumps(case.config), *sizes)
    return float(finished.output), finished.megabytes


def _ours(case):
    data = {"use": "python-stdlib", "train_tokens": 500_000, "context": case.context}
    train = {"steps": case.steps, "batch_size": case.batch, "accumulate": case.accumulate}
    spec = {
        "data": data | {"probe_batches": 1, "bleu_prompts": 0},
        "model": {"use": "transformers", "type": "llama", "config": case.config},
        "optimizer": {"use": "adamw", "lr": 3e-4},
        "train": train | {"eval_every": case.steps, "clip_norm": 1.0, "device": "cpu"},
        "capture": "none",
        "analysis": {"spectra": []},
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "spec.toml").write_text(tomli_w.dumps(spec))
        os.sync()  # so that it does not pay for an earlier command's writes
        finished = process(*RG, "run", f"{scratch}/spec.toml", "--out", f"{scratch}/run")
        seconds = json.loads(Path(scratch, "run/manifest.json").read_text())["seconds"]["train"]
    return case.steps * case.accumulate * case.batch * case.context / seconds, finished.megabytes


def llama(repeat):
    for name, case in CASES.items():
        rounds = [(*_theirs(case), *_ours(case)) for _ in range(repeat)]
        their_speed, their_peak, speed, peak = map(median, zip(*rounds, strict=True))
        yield versus(name, their_speed, speed, "tokens/s", case.speed_target)
        yield versus(f"{name}, peak memory", their_peak, peak, "MB", case.memory_target)
