"""The transformer, up to but not including its head's product."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from rgcore.kernels import Linear, attention

from . import Gpt

DEVIATION = 0.02
MAX_PLAIN_WINDOW = 512
Past = list[Tensor]  # one block's keys and values so far; empty at first


class Attention(nn.Module):
    """Causal self-attention, with q, k and v as separate matrices."""

    def __init__(self, config: Gpt) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.dropout
        self.q, self.k, self.v, self.out = (
            Linear(config.width, config.width, bias=False) for _ in range(4)
        )

    def forward(self, x: Tensor, past: Past | None) -> Tensor:
        # [batch, heads, time, width / heads]
        q, k, v = (
            f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        continuing = bool(past)  # with one new token, which sees everything
        if past:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        if past is not None:
            past[:] = k, v
        dropout = self.dropout if self.training else 0.0
        short = q.shape[2] <= MAX_PLAIN_WINDOW
        if q.is_cpu and q.dtype == torch.bfloat16 and short and not (continuing or dropout):
            mixed = _plain_attention(q, k, v)
        else:
            mixed = attention(q, k, v, dropout_p=dropout, is_causal=not continuing)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In bfloat16 on the CPU, twice as fast as the fused kernel."""
    future = q.new_full((q.shape[2], q.shape[2]), -math.inf).triu_(1)
    scores = torch.baddbmm(future, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[3] ** -0.5)
    return (scores.softmax(2) @ v.flatten(0, 1)).view(q.shape)


class Block(nn.Module):
    """Attention and then a perceptron, each after a norm and added to its input."""

    def __init__(self, config: Gpt) -> None:
        super().__init__()
        width = config.width
        self.attn_norm, self.attn = nn.LayerNorm(width, bias=False), Attention(config)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        up, down = Linear(width, 4 * width, bias=False), Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(OrderedDict(up=up, gelu=nn.GELU("tanh"), down=down))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, past: Past | None) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x), past))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Network(nn.Module):
    """A GPT-2 without biases."""

    def __init__(self, config: Gpt, vocabulary: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, config.width)
        self.positions = nn.Embedding(context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.width, bias=False)
        self.head: nn.Module = Linear(config.width, vocabulary, bias=False)
        if config.tied:
            self.head.weight = self.embedding.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                writes_to_stream = name.endswith(("out.weight", "down.weight"))
                shrink = math.sqrt(2 * config.blocks) if writes_to_stream else 1
                nn.init.normal_(parameter, std=DEVIATION / shrink)

    def hidden(self, tokens: Tensor, pasts: list[Past] | None = None) -> Tensor:
        """[batch, time] to [batch, time, width]. With `pasts`: a prompt, then a token at a time."""
        start = pasts[0][0].shape[2] if pasts and pasts[0] else 0
        places = self.positions.weight[start : start + tokens.shape[1]]
        x = self.dropout(self.embedding(tokens) + places)
        for index, block in enumerate(self.blocks):
            x = block(x, pasts[index] if pasts else None)
        return self.norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        """The full logits, which rg itself never builds."""
        return self.head(self.hidden(tokens))

    def continue_greedily(self, prompts: Tensor, count: int) -> Tensor:
        pasts: list[Past] = [[] for _ in self.blocks]
        tokens = [prompts]
        for _ in range(count):
            tokens.append(self.head(self.hidden(tokens[-1], pasts)[:, -1:]).argmax(2))
        return torch.cat(tokens[1:], dim=1)
