"""Times a baseline's training loop, as it is or under torch.compile, and prints tokens a second.

python benchmarks/training_loops.py gpt LOOP PRECISION BLOCKS HEADS
python benchmarks/training_loops.py llama LOOP CONFIG_JSON CONTEXT BATCH ACCUMULATE

LOOP is "plain" or "compiled". A compiled loop holds the model and its loss in one graph, so that
the compiler can fuse the head. `fullgraph` makes any graph break an error. Compiling happens in the
first step, which is part of the warm-up and is not timed.
"""

import importlib
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from measuring import TRAINING_STEPS, WARM_UP_STEPS
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

# A compiled kernel has its number of threads built in, so each number gets a cache of its own.
CACHE = Path.home() / ".cache" / "rg-benchmarks" / f"inductor-{torch.get_num_threads()}-threads"


def steady_speed(train: Callable[[], object], tokens_in_a_step: int) -> float:
    """Tokens a second over the optimizer's steps after the warm-up."""
    ends = []
    register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter()))
    train()
    assert len(ends) == TRAINING_STEPS, len(ends)
    seconds = ends[-1] - ends[WARM_UP_STEPS - 1]
    return (TRAINING_STEPS - WARM_UP_STEPS) * tokens_in_a_step / seconds


def gpt(loop: str, precision: str, blocks: str, heads: str) -> float:
    plain = importlib.import_module("plain_gpt")  # `measuring` has put it on the path

    def train() -> None:
        if loop == "compiled":
            _train_compiled_gpt(plain, int(blocks), int(heads), precision)
        else:
            assert precision == "float32", "The plain loop has no other precision."
            plain.tokens_per_second(int(blocks), int(heads), TRAINING_STEPS)

    return steady_speed(train, plain.ACCUMULATE * plain.BATCH * plain.CONTEXT)


def _train_compiled_gpt(plain, blocks: int, heads: int, precision: str) -> None:
    """The baseline's model and step. Its loss is no function there, so the step is restated."""
    words = nn.Parameter(0.02 * torch.randn(plain.VOCAB, plain.WIDTH))
    places = nn.Parameter(0.02 * torch.randn(plain.CONTEXT, plain.WIDTH))
    layers = [plain.Block(heads) for _ in range(blocks)]
    body = nn.Sequential(*layers, nn.LayerNorm(plain.WIDTH, bias=False))
    parameters = [words, places, *body.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=3e-4, betas=(0.9, 0.95), fused=True)

    @torch.compile(fullgraph=True)
    def loss_of(text: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            logits = F.linear(body(F.embedding(text[:, :-1], words) + places), words)
            return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    for _ in range(TRAINING_STEPS):
        optimizer.zero_grad()
        for text in torch.randint(plain.VOCAB, (plain.ACCUMULATE, plain.BATCH, plain.CONTEXT + 1)):
            (loss_of(text) / plain.ACCUMULATE).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()


def llama(loop: str, config: str, context: str, batch: str, accumulate: str) -> float:
    plain = importlib.import_module("plain_llama")
    sizes = (int(context), int(batch), int(accumulate))
    model_class = _compiled_llama if loop == "compiled" else plain.LlamaForCausalLM

    def train() -> None:
        with mock.patch.object(plain, "LlamaForCausalLM", model_class):
            plain.tokens_per_second(json.loads(config), *sizes, TRAINING_STEPS)

    return steady_speed(train, math.prod(sizes))


def _compiled_llama(config) -> nn.Module:
    """Its graph returns the loss alone, so the compiler need not keep the logits for a caller."""
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM(config)
    forward = model.forward

    @torch.compile(fullgraph=True)
    def loss_of(**batch: torch.Tensor) -> torch.Tensor:
        return forward(**batch).loss

    model.forward = lambda **batch: SimpleNamespace(loss=loss_of(**batch))
    return model


if __name__ == "__main__":
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE)
    models = {"gpt": gpt, "llama": llama}
    print(models[sys.argv[1]](*sys.argv[2:]))
