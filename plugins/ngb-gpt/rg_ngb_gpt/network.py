"""The transformer, up to but not including its head's product."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from rgcore.kernels import Linear, attention

from . import Gpt

DEVIATION = 0.02  # of the initial weights
MAX_PLAIN_WINDOW = 512  # tokens; beyond this the fused kernel is always used


class KeyValueCache:
    """One block's keys and values of the tokens so far, for generating text."""

    def __init__(self) -> None:
        self.length = 0
        self._keys_and_values: tuple[Tensor, Tensor] | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add the keys and values of new tokens, and return those of all tokens."""
        if self._keys_and_values is not None:
            earlier_keys, earlier_values = self._keys_and_values
            keys = torch.cat([earlier_keys, keys], dim=2)
            values = torch.cat([earlier_values, values], dim=2)
        self._keys_and_values = (keys, values)
        self.length = keys.shape[2]
        return keys, values


class Attention(nn.Module):
    """Causal self-attention, with q, k and v as separate matrices."""

    def __init__(self, config: Gpt) -> None:
        super().__init__()
        self.heads = config.heads
        self.head_dim = config.width // config.heads
        self.dropout = config.dropout
        self.q = Linear(config.width, config.width, bias=False)
        self.k = Linear(config.width, config.width, bias=False)
        self.v = Linear(config.width, config.width, bias=False)
        self.out = Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        q = self._split_heads(self.q(x))
        k = self._split_heads(self.k(x))
        v = self._split_heads(self.v(x))

        # After the prompt, tokens come one at a time, and each may see all that is cached.
        is_causal = cache is None or cache.length == 0
        if cache is not None:
            k, v = cache.extend(k, v)

        dropout = self.dropout if self.training else 0.0
        if is_causal and dropout == 0 and _is_plain_faster(q):
            mixed = _plain_attention(q, k, v)
        else:
            mixed = attention(q, k, v, dropout_p=dropout, is_causal=is_causal)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        """[batch, time, width] to [batch, heads, time, width / heads]."""
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


def _is_plain_faster(q: Tensor) -> bool:
    """In bfloat16 on the CPU, the plain formula is twice as fast as the fused kernel."""
    return q.is_cpu and q.dtype == torch.bfloat16 and q.shape[2] <= MAX_PLAIN_WINDOW


def _plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention by its formula, softmax(q k^T / sqrt(head size)) v."""
    time, head_size = q.shape[2:]
    future = q.new_full((time, time), -math.inf).triu_(1)
    # [batch * heads, time, time]
    scores = torch.baddbmm(future, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=head_size**-0.5)
    mixed = scores.softmax(2) @ v.flatten(0, 1)
    return mixed.view(q.shape)


class Block(nn.Module):
    """Attention and then a perceptron, each after a norm and added to its input."""

    def __init__(self, config: Gpt) -> None:
        super().__init__()
        width = config.width
        self.attn_norm = nn.LayerNorm(width, bias=False)
        self.attn = Attention(config)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        up = Linear(width, 4 * width, bias=False)
        down = Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(OrderedDict(up=up, gelu=nn.GELU("tanh"), down=down))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x), cache))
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
        self._initialise(config.blocks)

    def _initialise(self, blocks: int) -> None:
        """As in GPT-2, matrices that add to the residual stream start smaller in a deeper model."""
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                adds_to_stream = name.endswith(("out.weight", "down.weight"))
                shrink = math.sqrt(2 * blocks) if adds_to_stream else 1
                nn.init.normal_(parameter, std=DEVIATION / shrink)

    def hidden(self, tokens: Tensor, caches: list[KeyValueCache] | None = None) -> Tensor:
        """The head's inputs: [batch, time] to [batch, time, width].

        With `caches`, one for each block, give a prompt first, and then one token at a time.
        """
        start = caches[0].length if caches else 0
        positions = self.positions.weight[start : start + tokens.shape[1]]
        x = self.dropout(self.embedding(tokens) + positions)
        for index, block in enumerate(self.blocks):
            cache = caches[index] if caches else None
            x = block(x, cache)
        return self.norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        """The full logits, which rg itself never builds."""
        return self.head(self.hidden(tokens))

    def continue_greedily(self, prompts: Tensor, count: int) -> Tensor:
        """The next `count` tokens of each prompt, each the likeliest in its turn."""
        caches = [KeyValueCache() for _ in self.blocks]
        generated = []
        latest = prompts
        for _ in range(count):
            last_hidden = self.hidden(latest, caches)[:, -1:]
            latest = self.head(last_hidden).argmax(2)  # [batch, 1]
            generated.append(latest)
        return torch.cat(generated, dim=1)
