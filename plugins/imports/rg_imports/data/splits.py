"""Splits, batches and probes of examples that can be read by their number."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rgcore import Batch, Dataset, InputError, Split

DATA_SEED = 20_270_104  # not the run's seed, so that all runs have the same splits and probes
MAX_EXAMPLES = 10**7
MAX_BYTES = 16 * 2**30  # every launch reads all of the data, to identify it
MAX_HELD_OUT = 5000  # examples in a split, unless the spec asks for more
# A probe's batch is kept small enough for the activations of large images, or of many tokens.
PROBE_EXAMPLES = 256
PROBE_INPUTS = {"features": 2**21, "tokens": 2**11}

SPLITS: tuple[Split, ...] = ("train", "val", "test")
_OPTION_OF_SPLIT: dict[Split, str] = {"val": "validation", "test": "test"}
_SPELLINGS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


class Selection(NamedTuple):
    """Some examples of one of the parts that the user has given."""

    part: Split
    indices: np.ndarray


def split_named(name: str) -> Split | None:
    """The split that a folder's name or a dict's key stands for, if any."""
    for split, spellings in _SPELLINGS.items():
        if name.lower() in spellings:
            return split
    return None


def check_size(examples: int, bytes_each: int, advice: str) -> None:
    """Refuse data past the limits, before it is read."""
    if examples > MAX_EXAMPLES:
        raise InputError(f"data: there are over {MAX_EXAMPLES:,} examples. Use a subset.")
    size = examples * bytes_each
    if size > MAX_BYTES:
        raise InputError(
            f"data: the {examples:,} examples come to {size / 2**30:,.1f} GiB, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. {advice}"
        )


class SplitDataset(Dataset):
    """The user gives a part for training, and perhaps parts for validation and for test.

    A split that has no part of its own is held out of the training part.
    """

    def __init__(
        self, sizes: Mapping[Split, int], validation: int | None, test: int | None
    ) -> None:
        self.splits = _make_splits(sizes, {"val": validation, "test": test})

    @abstractmethod
    def read(self, examples: Selection, seed: Sequence[int]) -> Batch:
        """These examples as a batch. Anything that is random about them must follow the seed."""

    def split_sizes(self) -> dict[str, int]:
        """The number of examples in each split."""
        return {split: len(self.splits[split].indices) for split in SPLITS}

    def batches_per_epoch(self, batch_size: int) -> int:
        # A short last batch is dropped, since batch normalisation fails on a single example.
        return max(1, len(self.splits["train"].indices) // batch_size)

    def batches(self, seed: int, batch_size: int, start: int) -> Iterator[Batch]:
        part, indices = self.splits["train"]
        per_epoch = self.batches_per_epoch(batch_size)
        # Each epoch's order has a seed of its own, so a resumed run can start at any batch.
        first_epoch, skip = divmod(start, per_epoch)
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(indices)
            for number in range(skip, per_epoch):
                chosen = order[number * batch_size : (number + 1) * batch_size]
                yield self.read(Selection(part, chosen), [seed, epoch, number])
            skip = 0

    def probe(self, split: Split) -> Iterator[Batch]:
        part, indices = self.splits[split]
        if split == "train":
            indices = indices[: len(self.splits["val"].indices)]

        fitting = PROBE_INPUTS[self.info.kind] // self.info.input_size
        size = min(max(1, fitting), PROBE_EXAMPLES)
        for start in range(0, len(indices), size):
            yield self.read(Selection(part, indices[start : start + size]), [DATA_SEED, start])


def _make_splits(
    sizes: Mapping[Split, int], asked: Mapping[Split, int | None]
) -> dict[Split, Selection]:
    """Every split is shuffled, so that its first examples are a fair sample of it."""
    splits = {}
    for part, size in sizes.items():
        order = np.random.default_rng(DATA_SEED).permutation(size)
        splits[part] = Selection(part, order)

    total = sizes["train"]
    default = min(max(1, total // 10), MAX_HELD_OUT)
    remaining = splits["train"].indices
    held_out = 0
    # The test split comes first, so that the size of the validation split cannot change it.
    for split in ("test", "val"):
        if split not in sizes:
            count = asked[split] or default
            splits[split] = Selection("train", remaining[:count])
            remaining = remaining[count:]
            held_out += count
        elif asked[split]:
            raise InputError(
                f"data.{_OPTION_OF_SPLIT[split]} has no effect, since the data has a {split} split "
                "of its own. Remove the key."
            )

    if held_out >= total:
        raise InputError(
            f"data: holding out {held_out:,} of {total:,} examples for validation and test leaves "
            "none to train on."
        )
    splits["train"] = Selection("train", remaining)
    return splits
