"""A torch Dataset, named by its file."""

from pathlib import Path

import pytest
import torch

import rgcore
from rgcore.plugin.registry import Registry
from rgcore.testing import check

HEADER = """
import random
import numpy as np
import torch
from torch import nn
from torch.utils.data import *

X = np.random.default_rng(0).normal(size=(60, 12))
Y = np.arange(60) % 3
"""
AUGMENTED = """
class Data(Dataset):
    def __init__(self, noise=0.1):
        self.noise = noise
        self.inputs = X + np.random.normal(size=X.shape)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        noise = torch.randn(12).numpy() + np.random.normal() + random.random()
        return self.inputs[index] + self.noise * noise, Y[index]

def net(input_size, classes):
    return nn.Sequential(nn.Linear(input_size, 8), nn.Dropout(0.2), nn.Linear(8, classes))
"""
SPEC = {
    "data": "mine.py:Data",
    "model": "mine.py:net",
    "optimizer": "adamw",
    "capture": "none",
    "analysis": {"spectra": []},
    "train": {"steps": 9, "batch_size": 8},
}


def write(source):
    Path("mine.py").write_text(HEADER + source)


def train(out, changes=None, **choices):
    return rgcore.run(SPEC, out, changes, **choices)


def test_an_augmented_dataset_keeps_the_contract():
    write(AUGMENTED)
    _, config = Registry.discover().load("dataset", f"{Path.cwd()}/mine.py:Data", ())
    check("dataset", config())


def test_an_augmented_run_resumes_and_does_not_depend_on_evaluations():
    write(AUGMENTED)
    whole = train("whole", {"train.eval_every": 1})
    train("parts", {"train.max_steps": 5})
    resumed = train("parts", resume=True)
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)

    identity = whole.record.data["identity"]
    assert train("seed", {"seed": 5}).record.data["identity"] == identity
    assert train("noise", {"data.noise": 0.2}).record.data["identity"] != identity


@pytest.mark.parametrize(
    ("examples", "sizes", "classes"),
    [
        ("TensorDataset(torch.tensor(X), torch.tensor(Y))", [48, 6, 6], 3),
        ("list(zip(X.tolist(), Y[:, None]))", [48, 6, 6], 3),
        ("list(zip(X, Y > 1))", [48, 6, 6], 2),
        ("{'train': list(zip(X, Y))[:50], 'validation': list(zip(X, Y + 1))[50:]}", [45, 10, 5], 4),
    ],
)
def test_arrays_and_splits(examples, sizes, classes):
    write(f"{AUGMENTED}\ndef Data(): return {examples}")
    details = train("run").record.data["details"]
    assert list(details["examples"].values()) == sizes
    assert details["classes"] == classes


@pytest.mark.parametrize(
    ("examples", "shared"),
    [
        ("list(zip(X, Y))", None),
        ("list(zip(X, Y))[:3] * 20", "6 of its 6"),
        ("{'train': list(zip(X, Y)), 'val': list(zip(X, Y))}", "54 of its 60"),
    ],
)
def test_held_out_examples_that_are_trained_on_are_reported(examples, shared, capsys):
    write(f"{AUGMENTED}\ndef Data(): return {examples}")
    assert train("run").status == "complete"
    said = capsys.readouterr().err
    assert f"the val split shares {shared} examples" in said if shared else "shares" not in said


def test_tokens():
    write(
        "def Data(): return [(row[:-1], row[1:]) for row in torch.randint(20, (60, 7))]\n"
        "def net(classes): return nn.Sequential(nn.Embedding(classes, 8), nn.Linear(8, classes))"
    )
    assert "val_perplexity" in train("run").metrics


def test_texts_with_one_label_each_are_classified():
    write(
        "def Data():\n"
        "    rows = torch.randint(20, (60, 7))\n"
        "    return [{'input_ids': row, 'labels': label} for row, label in zip(rows, Y)]\n"
        "class net(nn.Module):\n"
        "    def __init__(self, classes):\n"
        "        super().__init__()\n"
        "        self.layers = nn.Sequential(nn.EmbeddingBag(20, 8), nn.Linear(8, classes))\n"
        "    def forward(self, input_ids, labels):\n"
        "        return nn.functional.cross_entropy(self.layers(input_ids), labels)\n"
    )
    assert train("run").record.data["details"]["classes"] == 3


def test_regression_by_dicts():
    write(
        "def Data(): return [{'x': row, 'y': row.sum()} for row in X]\n"
        "class net(nn.Module):\n"
        "    def __init__(self, input_size):\n"
        "        super().__init__()\n"
        "        self.layers = nn.Sequential(nn.Linear(input_size, 8), nn.Linear(8, 1))\n"
        "    def forward(self, x, y):\n"
        "        return (self.layers(x)[:, 0] - y).square().mean()\n"
    )
    losses = train("run", {"optimizer.lr": 0.05}).metrics.val_loss
    assert losses.iloc[-1] < losses.iloc[0]


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ("X, Y", "return TensorDataset"),
        ("random_split(list(zip(X, Y)), [50, 10])", "For several splits, return a dict"),
        ("DataLoader(list(zip(X, Y)))", "Return its dataset"),
        ("iter(zip(X, Y))", "__len__ and __getitem__"),
        ("[]", "no examples"),
        ("{'x': X, 'y': Y}", 'needs "train"'),
        ("list(zip(X, Y, Y))", "example 0 of Data: it is a tuple of 3"),
        ("list(zip(X, Y / 2))", "For regression"),
        ("list(zip(X, np.eye(3, dtype=int)[Y]))", r"label has the shape \[3\]"),
        ("list(zip(X, 'ab' * 30))", "label is a str"),
        ("list(zip(X, Y - 1))", "example 0 of Data: its label is negative"),
        ("[*zip(X, Y), (X[0] * np.nan, 0)]", "example 60 of Data: its input has a NaN"),
        ("[*zip(X, Y), (X[0, :5], 0)]", "example 60 of Data: .* can be stacked"),
        ("Subset(list(zip(X, Y)), range(61))", "example 60 of Data: reading it raised IndexError"),
        ("Subset(list(zip(X, Y)), range(10**8))", "over 10,000,000 examples"),
        ("Subset([(np.zeros(10**6), 0)], range(10**6))", "the limit is 16 GiB"),
        ("Unseeded()", "other values when it is read again"),
    ],
)
def test_mistakes(examples, cause):
    write(
        f"{AUGMENTED}\n"
        "class Unseeded(Data):\n"
        "    def __getitem__(self, index): return np.random.default_rng().normal(size=12), 0\n"
        f"def Data(): return {examples}"
    )
    with pytest.raises(rgcore.InputError, match=cause):
        train("run")


def test_too_few_classes_are_refused():
    write(AUGMENTED)
    with pytest.raises(rgcore.InputError, match="has the label 2"):
        train("run", {"data.classes": 2})
