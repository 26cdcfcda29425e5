"""Splits, batches and probes of a folder of IDX files.

The folder has files for "train" and for "test". The validation split is held out of the training
files, and what is left of those is called the *pool*.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgcore import Batch, DataInfo, Dataset, InputError, Split

from . import idx

SPLIT_SEED = 20_260_807  # not the run's seed, so that all runs have the same splits
# Of MNIST's pixels, on a scale from 0 to 1.
MEAN = 0.1307
DEVIATION = 0.3081
PROBE_BATCH = 1000


class IdxDataset(Dataset):
    """Images and labels from a folder of IDX files, split for training, validation and test."""

    def __init__(self, folder: Path, validation: int | None, random_labels: bool) -> None:
        self._image_files = {
            split: idx.find(folder, split, "images") for split in ("train", "test")
        }
        self._images: dict[str, Tensor] = {}  # only `load` reads them, so that a check is quick

        self._labels: dict[str, Tensor] = {}
        shapes = {}
        for split, file in self._image_files.items():
            labels = idx.read(idx.find(folder, split, "labels"))
            shape = idx.shape(file)
            if labels.shape != shape[:1]:
                raise InputError(f"{file} has {shape[0]} images for {labels.size} labels.")
            self._labels[split] = torch.from_numpy(labels).long()
            shapes[split] = shape

        image_shape = shapes["train"][1:]
        if image_shape != shapes["test"][1:]:
            raise InputError(f"The training and test images in {folder} differ in size.")
        classes = max(int(labels.max()) for labels in self._labels.values()) + 1
        # Images have one channel, unless the file gives them an axis more.
        input_shape = (1, *image_shape) if len(image_shape) == 2 else tuple(image_shape)
        self.info = DataInfo("features", math.prod(image_shape), classes, input_shape=input_shape)

        self._validation, self._pool = _hold_out(len(self._labels["train"]), validation)
        self._has_random_labels = random_labels
        self._targets = dict(self._labels)
        if random_labels:
            self._targets["train"] = _shuffled_within(self._labels["train"], self._pool)

    def batches_per_epoch(self, batch_size: int) -> float:
        return math.ceil(len(self._pool) / batch_size)

    def load(self) -> dict[str, Any]:
        """Read the images, and return the counts and digests that identify the data."""
        identity: dict[str, Any] = {"validation": len(self._validation)}
        for split, file in self._image_files.items():
            images = idx.read(file)
            self._images[split] = torch.from_numpy(images).view(len(images), -1)
            digest = hashlib.sha256(images.data)
            digest.update(self._labels[split].byte().numpy().data)
            identity[f"{split}_images"] = len(images)
            identity[f"{split}_sha256"] = digest.hexdigest()
        if self._has_random_labels:
            identity["control"] = {"labels": "random"}
        return identity

    def batches(self, seed: int, batch_size: int, start: int) -> Iterator[Batch]:
        # Each epoch's order has a seed of its own, so a resumed run can start at any batch.
        first_epoch, skip = divmod(start, int(self.batches_per_epoch(batch_size)))
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(len(self._pool))
            for indices in self._pool[order].split(batch_size)[skip:]:
                yield self._batch("train", indices)
            skip = 0

    def probe(self, split: Split) -> Iterator[Batch]:
        indices = {
            "train": self._pool[: len(self._validation)],
            "val": self._validation,
            "test": torch.arange(len(self._labels["test"])),
        }[split]
        source = "test" if split == "test" else "train"
        return (self._batch(source, part) for part in indices.split(PROBE_BATCH))

    def _batch(self, source: str, indices: Tensor) -> Batch:
        """Standardised pixels, [examples, pixels], and their targets."""
        pixels = self._images[source].index_select(0, indices).float()
        pixels.div_(255).sub_(MEAN).div_(DEVIATION)
        return pixels, self._targets[source][indices]


def _hold_out(count: int, validation: int | None) -> tuple[Tensor, Tensor]:
    """Divide the indices of the training images into the validation split and the pool."""
    held_out = validation or max(1, count // 12)
    if held_out >= count:
        raise InputError(f"Holding out {held_out:,} of {count:,} images leaves none to train on.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(SPLIT_SEED))
    return order[:held_out], order[held_out:]


def _shuffled_within(labels: Tensor, pool: Tensor) -> Tensor:
    """Shuffle the labels of the pool among themselves, so that each class keeps its size."""
    permutation = torch.from_numpy(np.random.default_rng(SPLIT_SEED).permutation(len(pool)))
    shuffled = labels.clone()
    shuffled[pool] = labels[pool[permutation]]
    return shuffled
