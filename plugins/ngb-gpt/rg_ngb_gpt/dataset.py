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

# These are not the run's seed, so that all runs are scored on the same windows.
PROBE_SEEDS = {"train": 21_001, "val": 22_001, "test": 23_001, "bleu": 24_001}
PROBE_WINDOWS = 4  # in each batch of a probe
PROMPT_TOKENS = 64
CONTINUATION_TOKENS = 32


class TokenDataset(Dataset):
    """Windows of tokens from a corpus, which is tokenized once into a cache."""

    def __init__(self, config: Corpus, source: Source) -> None:
        self._config = config
        self._source = source
        self.tokenizer = open_tokenizer(config.tokenizer)
        self.info = DataInfo(
            "tokens", config.context, self.tokenizer.size, self.tokenizer.vocabulary
        )
        self._splits: dict[str, np.ndarray] = {}

    def batches_per_epoch(self, batch_size: int) -> float:
        return self._config.train_tokens / (batch_size * self._config.context)

    def load(self) -> dict[str, Any]:
        """Open the splits, and return what identifies them and the probes."""
        config = self._config
        if config.bleu_prompts:  # what BLEU lacks should stop the run now, not at its first test
            require("sacrebleu", "gpt")
            self.tokenizer.decode([0])

        self._splits, infos = open_splits(config, self._source, self.tokenizer)
        probes = {
            "context": config.context,
            "probe_batches": config.probe_batches,
            "bleu_prompts": config.bleu_prompts,
        }
        return {"tokenizer": self.tokenizer.name, **infos, "probes": probes}

    def batches(self, seed: int, batch_size: int, start: int) -> Iterator[Batch]:
        # Each batch has a seed of its own, so a resumed run can start at any of them.
        for index in itertools.count(start):
            windows = self._windows("train", [seed, index], batch_size, self._config.context + 1)
            yield _inputs_and_targets(windows)

    def probe(self, split: Split) -> Iterator[Batch]:
        count = self._config.probe_batches * PROBE_WINDOWS
        windows = self._windows(split, [PROBE_SEEDS[split]], count, self._config.context + 1)
        return (_inputs_and_targets(part) for part in windows.split(PROBE_WINDOWS))

    def prompts(self) -> tuple[Tensor, Tensor]:
        """Test prompts, and how each really goes on. A short context shortens both."""
        length = min(self._config.context, PROMPT_TOKENS + CONTINUATION_TOKENS)
        windows = self._windows("test", [PROBE_SEEDS["bleu"]], self._config.bleu_prompts, length)
        prompt_length = 2 * length // 3
        return windows[:, :prompt_length], windows[:, prompt_length:]

    def _windows(self, split: str, seed: list[int], count: int, length: int) -> Tensor:
        """Windows from random places in a split, as [count, length]."""
        tokens = self._splits[split]
        starts = np.random.default_rng(seed).integers(len(tokens) - length + 1, size=(count, 1))
        windows = tokens[starts + np.arange(length)]
        return torch.from_numpy(np.asarray(windows, dtype=np.int64))


def _inputs_and_targets(windows: Tensor) -> Batch:
    """Each token's target is the next one, so a window has one token more than the context."""
    return windows[:, :-1], windows[:, 1:]
