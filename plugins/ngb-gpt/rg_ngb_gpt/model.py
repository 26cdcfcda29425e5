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
CPU_PASS, GPU_PASS = 2**21, 2**24
PROMPTS_AT_A_TIME = 64


class LanguageModel(Model):
    """The network with its loss, its scores and the roles of its matrices."""

    def __init__(self, config: Gpt, data: DataInfo) -> None:
        if data.kind != "tokens":
            raise InputError(f"gpt models tokens, and this data set holds {data.kind}.")
        self.config, self.network = config, Network(config, data.classes, data.input_size)
        matrices = {
            f"{name}.weight": MatrixInfo("embedding", name) for name in ("embedding", "positions")
        }
        for block in range(config.blocks):
            for kind in TYPES:
                matrices[f"blocks.{block}.{kind}.weight"] = MatrixInfo("hidden", kind, block)
        if not config.tied:
            matrices["head.weight"] = MatrixInfo("head", "head")
        super().__init__(self.network, matrices)

    def batches_per_pass(self, batch: Batch) -> int:
        budget = CPU_PASS if self._device.type == "cpu" else GPU_PASS
        return max(1, budget // (batch[0].numel() * self.config.width * self.config.blocks))

    def loss(self, batch: Batch) -> Tensor:
        # A compiled pass has no second derivatives, so only training takes it.
        forward = self._training_pass if self.network.training else self.network.hidden
        hidden = forward(batch[0]).flatten(0, 1)
        return head_loss(*last_product(self.network.head, hidden), batch[1].flatten())

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        scores = []
        for tokens, targets in batches:
            hidden = self.network.hidden(tokens).flatten(0, 1)
            scores.append(head_scores(*last_product(self.network.head, hidden), targets.flatten()))
        loss, accuracy = torch.cat(scores, dim=1).cpu().double().mean(1)
        return {"loss": float(loss), "perplexity": float(loss.exp()), "accuracy": float(accuracy)}

    def monitor(self, dataset: Dataset) -> dict[str, float]:
        if not isinstance(dataset, TokenDataset):
            return {}
        prompts, references = dataset.prompts()
        if not len(prompts):
            return {}
        from sacrebleu.metrics.bleu import BLEU

        continuations = [
            self.network.continue_greedily(part.to(self._device), references.shape[1])
            for part in prompts.split(PROMPTS_AT_A_TIME)
        ]
        ours, theirs = (
            [dataset.tokenizer.decode(row) for row in tokens.tolist()]
            for tokens in (torch.cat(continuations), references)
        )
        bleu = BLEU(tokenize="13a", effective_order=True, force=True)
        return {"bleu": bleu.corpus_score(ours, [theirs]).score}

    @property
    def _device(self) -> torch.device:
        return self.network.embedding.weight.device

    @functools.cached_property
    def _training_pass(self) -> Callable[[Tensor], Tensor]:
        if self.config.compile and self._device.type == "cuda":
            return torch.compile(self.network.hidden, dynamic=False, mode="reduce-overhead")
        return self.network.hidden
