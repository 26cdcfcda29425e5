"""A data set and a model small enough to train in milliseconds."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import nn

from ..contracts.training import Batch, DataInfo, Dataset, MatrixInfo, Model, Split
from ..plugin.hooks import hookimpl
from .expect import gaussian

INFO = DataInfo("features", 72, 6)


class Clusters(Dataset):
    """Points scattered around one centre for each class."""

    info = INFO

    def batches_per_epoch(self, batch_size: int) -> float:
        return 4

    def load(self) -> dict[str, Any]:
        return {"classes": INFO.classes}

    def batches(self, seed: int, batch_size: int, start: int) -> Iterator[Batch]:
        return (self._batch(batch_size, seed + 10 * index) for index in itertools.count(start + 1))

    def probe(self, split: Split) -> list[Batch]:
        return [self._batch(96, 1 + ("train", "val", "test").index(split))]

    def _batch(self, size: int, seed: int) -> Batch:
        labels = torch.arange(size) % INFO.classes
        centres = gaussian(INFO.classes, INFO.input_size)
        return centres[labels] + gaussian(size, INFO.input_size, seed=seed), labels


@attrs.frozen
class ToyData:
    """The config of `Clusters`."""

    def build(self) -> Dataset:
        return Clusters()


@attrs.frozen
class ToyModel:
    """fc1 is wide, fc2 square, and fc3 the head."""

    def build(self, data: DataInfo) -> Model:
        layers = OrderedDict[str, nn.Module]()
        layers |= {"fc1": nn.Linear(data.input_size, 64), "relu": nn.ReLU()}
        layers |= {"fc2": nn.Linear(64, 64), "tanh": nn.Tanh(), "fc3": nn.Linear(64, data.classes)}
        matrices = {f"fc{i}.weight": MatrixInfo("head" if i == 3 else "hidden") for i in (1, 2, 3)}
        return Model(nn.Sequential(layers), matrices)


@hookimpl
def rg_datasets() -> dict[str, type]:
    return {"toy": ToyData}


@hookimpl
def rg_models() -> dict[str, type]:
    return {"toy": ToyModel}
