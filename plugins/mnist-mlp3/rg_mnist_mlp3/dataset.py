"""Splits, batches and probes of a folder of IDX files."""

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

SPLIT_SEED = 20_260_807
MEAN, DEVIATION = 0.1307, 0.3081
PROBE_BATCH = 1000


class IdxDataset(Dataset):
    """Images and labels from a folder of IDX files, split for training, validation and test."""

    def __init__(self, folder: Path, validation: int | None, random_labels: bool) -> None:
        self._files = {split: idx.find(folder, split, "images") for split in ("train", "test")}
        self._labels, shapes = {}, {}
        for split, images in self._files.items():
            labels = idx.read(idx.find(folder, split, "labels"))
            shapes[split] = idx.shape(images)
            if labels.shape != shapes[split][:1]:
                raise InputError(
                    f"{images} has {shapes[split][0]} images for {labels.size} labels."
                )
            self._labels[split] = torch.from_numpy(labels).long()
        if shapes["train"][1:] != shapes["test"][1:]:
            raise InputError(f"The training and test images in {folder} differ in size.")
        count = shapes["train"][0]
        held_out = validation or max(1, count // 12)
        if held_out >= count:
            raise InputError(
                f"Holding out {held_out:,} of {count:,} images leaves none to train on."
            )
        order = torch.randperm(count, generator=torch.Generator().manual_seed(SPLIT_SEED))
        self._validation, self._pool = order[:held_out], order[held_out:]
        classes = max(int(labels.max()) for labels in self._labels.values()) + 1
        self.info = DataInfo("features", math.prod(shapes["train"][1:]), classes)
        self._images: dict[str, Tensor] = {}
        self._random_labels, self._targets = random_labels, dict(self._labels)
        if random_labels:  # shuffled, so that each class keeps its size
            places = torch.from_numpy(
                np.random.default_rng(SPLIT_SEED).permutation(len(self._pool))
            )
            self._targets["train"] = self._labels["train"].clone()
            self._targets["train"][self._pool] = self._labels["train"][self._pool[places]]

    def batches_per_epoch(self, batch_size: int) -> float:
        return math.ceil(len(self._pool) / batch_size)

    def load(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"validation": len(self._validation)}
        for split, file in self._files.items():
            images = idx.read(file)
            self._images[split] = torch.from_numpy(images).view(len(images), -1)
            digest = hashlib.sha256(images.data)
            digest.update(self._labels[split].byte().numpy().data)
            identity |= {f"{split}_images": len(images), f"{split}_sha256": digest.hexdigest()}
        return identity | ({"control": {"labels": "random"}} if self._random_labels else {})

    def batches(self, seed: int, batch_size: int, start: int) -> Iterator[Batch]:
        first_epoch, skip = divmod(start, int(self.batches_per_epoch(batch_size)))
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(len(self._pool))
            for members in self._pool[order].split(batch_size)[skip:]:
                yield self._batch("train", members)
            skip = 0

    def probe(self, split: Split) -> Iterator[Batch]:
        source, members = {
            "train": ("train", self._pool[: len(self._validation)]),
            "val": ("train", self._validation),
            "test": ("test", torch.arange(len(self._labels["test"]))),
        }[split]
        return (self._batch(source, part) for part in members.split(PROBE_BATCH))

    def _batch(self, source: str, members: Tensor) -> Batch:
        pixels = self._images[source].index_select(0, members).float()
        return pixels.div_(255).sub_(MEAN).div_(DEVIATION), self._targets[source][members]
