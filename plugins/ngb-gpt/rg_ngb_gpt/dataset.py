"""Random windows of a tokenized corpus, and its fixed probes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgcore import Batch, DataInfo, Dataset, Split, require

from . import Corpus
from .cache import open_splits
from .documents import Source
from .tokenizers import open_tokenizer

PROBE_SEEDS = {"train": 21_001, "val": 22_001, "test": 23_001, "bleu": 24_001}
PROBE_WINDOWS = 4
PROMPT_TOKENS, CONTINUATION_TOKENS = 64, 32


class TokenDataset(Dataset):
    """Windows of tokens from a corpus, which is tokenized once into a cache."""

    def __init__(self, config: Corpus, source: Source) -> None:
        self._config, self._source = config, source
        self.tokenizer = open_tokenizer(config.tokenizer)
        self.info = DataInfo(
            "tokens", config.context, self.tokenizer.size, self.tokenizer.vocabulary
        )
        self._splits: dict[str, np.ndarray] = {}

    def batches_per_epoch(self, batch_size: int) -> float:
        return self._config.train_tokens / (batch_size * self._config.context)

    def load(self) -> dict[str, Any]:
        config = self._config
        if config.bleu_prompts:  # what BLEU lacks should stop the run now, not at its first test
            require("sacrebleu", "gpt")
            self.tokenizer.decode([0])
        self._splits, counts = open_splits(config, self._source, self.tokenizer)
        probes = {key: getattr(config, key) for key in ("context", "probe_batches", "bleu_prompts")}
        return {"tokenizer": self.tokenizer.name, **counts, "probes": probes}

    def batches(self, seed: int, batch_size: int, start: int) -> Iterator[Batch]:
        for index in itertools.count(start):
            text = self._windows("train", [seed, index], batch_size, self._config.context + 1)
            yield text[:, :-1], text[:, 1:]

    def probe(self, split: Split) -> Iterator[Batch]:
        count = self._config.probe_batches * PROBE_WINDOWS
        windows = self._windows(split, [PROBE_SEEDS[split]], count, self._config.context + 1)
        return ((text[:, :-1], text[:, 1:]) for text in windows.split(PROBE_WINDOWS))

    def prompts(self) -> Batch:
        """Test prompts, and how each really goes on. A short context shortens both."""
        length = min(self._config.context, PROMPT_TOKENS + CONTINUATION_TOKENS)
        text = self._windows("test", [PROBE_SEEDS["bleu"]], self._config.bleu_prompts, length)
        return text[:, : 2 * length // 3], text[:, 2 * length // 3 :]

    def _windows(self, split: str, seed: list[int], count: int, length: int) -> Tensor:
        tokens = self._splits[split]
        starts = np.random.default_rng(seed).integers(len(tokens) - length + 1, size=(count, 1))
        return torch.from_numpy(np.asarray(tokens[starts + np.arange(length)], dtype=np.int64))
