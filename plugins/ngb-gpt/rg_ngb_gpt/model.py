"""The GPT as rg sees it: its matrices, loss and metrics."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from rgcore import Batch, DataInfo, Dataset, InputError, MatrixInfo, Model
from rgcore.kernels import head_loss, head_scores, last_product

from . import Gpt
from .dataset import TokenDataset
from .network import Network

TYPES = ("attn.q", "attn.k", "attn.v", "attn.out", "mlp.up", "mlp.down")
# Tokens x width x blocks in one pass. Each takes about 70 bytes of activations.
CPU_PASS = 2**21
GPU_PASS = 2**24
PROMPTS_AT_A_TIME = 64


class LanguageModel(Model):
    """The network with its loss, its scores and the roles of its matrices."""

    def __init__(self, config: Gpt, data: DataInfo) -> None:
        if data.kind != "tokens":
            raise InputError(f"gpt models tokens, and this data set holds {data.kind}.")
        self.config = config
        self.network = Network(config, data.classes, data.input_size)
        super().__init__(self.network, _matrices(config))

    def batches_per_pass(self, batch: Batch) -> int:
        budget = CPU_PASS if self._device.type == "cpu" else GPU_PASS
        activations = batch[0].numel() * self.config.width * self.config.blocks
        return max(1, budget // activations)

    def loss(self, batch: Batch) -> Tensor:
        # A compiled pass has no second derivatives, so only training takes it.
        forward = self._training_pass if self.network.training else self.network.hidden
        hidden = forward(batch[0]).flatten(0, 1)  # [tokens, width]
        hidden, weight = last_product(self.network.head, hidden)
        return head_loss(hidden, weight, batch[1].flatten())

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        scores = []  # each [2, tokens]: the loss, and whether the likeliest token was right
        for tokens, targets in batches:
            hidden = self.network.hidden(tokens).flatten(0, 1)
            hidden, weight = last_product(self.network.head, hidden)
            scores.append(head_scores(hidden, weight, targets.flatten()))
        loss, accuracy = torch.cat(scores, dim=1).cpu().double().mean(1)
        return {"loss": float(loss), "perplexity": float(loss.exp()), "accuracy": float(accuracy)}

    def monitor(self, dataset: Dataset) -> dict[str, float]:
        """The BLEU score of greedy continuations of the test prompts."""
        if not isinstance(dataset, TokenDataset):
            return {}
        prompts, references = dataset.prompts()
        if len(prompts) == 0:
            return {}
        from sacrebleu.metrics.bleu import BLEU

        continuations = [
            self.network.continue_greedily(part.to(self._device), references.shape[1])
            for part in prompts.split(PROMPTS_AT_A_TIME)
        ]
        decode = dataset.tokenizer.decode
        generated_texts = [decode(row) for row in torch.cat(continuations).tolist()]
        reference_texts = [decode(row) for row in references.tolist()]
        bleu = BLEU(tokenize="13a", effective_order=True, force=True)
        return {"bleu": bleu.corpus_score(generated_texts, [reference_texts]).score}

    @property
    def _device(self) -> torch.device:
        return self.network.embedding.weight.device

    @functools.cached_property
    def _training_pass(self) -> Callable[[Tensor], Tensor]:
        if self.config.compile and self._device.type == "cuda":
            return torch.compile(self.network.hidden, dynamic=False, mode="reduce-overhead")
        return self.network.hidden


def _matrices(config: Gpt) -> dict[str, MatrixInfo]:
    """The role, type and block of each matrix. A tied head is listed once, as the embedding."""
    matrices = {
        "embedding.weight": MatrixInfo("embedding", "embedding"),
        "positions.weight": MatrixInfo("embedding", "positions"),
    }
    for block in range(config.blocks):
        for kind in TYPES:
            matrices[f"blocks.{block}.{kind}.weight"] = MatrixInfo("hidden", kind, block)
    if not config.tied:
        matrices["head.weight"] = MatrixInfo("head", "head")
    return matrices
