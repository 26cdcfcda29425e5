"""The plain transformers loop on a Llama: the baseline of speed and memory. Do not tune it.

python plain_llama.py CONFIG_JSON CONTEXT BATCH ACCUMULATE STEPS      prints tokens per second
"""

import json
import sys
import timeit

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCAB = 50_257


def tokens_per_second(config: dict, context: int, batch: int, accumulate: int, steps: int) -> float:
    model = LlamaForCausalLM(LlamaConfig(**config, vocab_size=VOCAB, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)  # as Trainer's is

    def step() -> None:
        for text in torch.randint(VOCAB, (accumulate, batch, context)):
            (model(input_ids=text, labels=text).loss / accumulate).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return steps * accumulate * batch * context / timeit.timeit(step, number=steps)


if __name__ == "__main__":
    print(tokens_per_second(json.loads(sys.argv[1]), *map(int, sys.argv[2:])))
