"""A GPT training step in plain eager PyTorch, full logits: the speed baseline. Do not tune it.

python plain_gpt.py [BLOCKS] [HEADS]      prints tokens per second
"""

import sys
import timeit

import torch
from torch import nn
from torch.nn import functional as F

VOCAB, CONTEXT, WIDTH, BATCH, ACCUMULATE = 50_257, 256, 128, 4, 8


class Block(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkvo = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norms[0](x)
        q, k, v = (f(h).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in self.qkvo[:3])
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.qkvo[3](mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x)), approximate="tanh"))


def tokens_per_second(blocks: int, heads: int, steps: int = 3) -> float:
    words, places = (nn.Parameter(0.02 * torch.randn(n, WIDTH)) for n in (VOCAB, CONTEXT))
    body = nn.Sequential(*(Block(heads) for _ in range(blocks)), nn.LayerNorm(WIDTH, bias=False))
    parameters = [words, places, *body.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=3e-4, betas=(0.9, 0.95))

    def step() -> None:
        optimizer.zero_grad()
        for text in torch.randint(VOCAB, (ACCUMULATE, BATCH, CONTEXT + 1)):
            logits = F.linear(body(F.embedding(text[:, :-1], words) + places), words)
            (F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()) / ACCUMULATE).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return ACCUMULATE * BATCH * CONTEXT / min(timeit.repeat(step, number=1, repeat=steps))


if __name__ == "__main__":
    print(round(tokens_per_second(*map(int, sys.argv[1:] or (4, 4)))))
