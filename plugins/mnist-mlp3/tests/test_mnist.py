import gzip
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import rgcore


def write_digits(folder):
    """The four IDX files, of 6 x 6 pixels of noise."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for prefix, count in (("train", 480), ("t10k", 100)):
        images, labels = rng.integers(0, 256, (count, 6, 6)), np.arange(count) % 10
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + b"".join(n.to_bytes(4) for n in array.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())
    return folder


def load(**options):
    dataset = rgcore.choose("dataset", {"use": "mnist"} | options).build()
    return dataset, dataset.load()


def test_the_shipped_splits():
    dataset, identity = load()
    assert (identity["train_images"], identity["test_images"]) == (60_000, 10_000)
    epoch = list(itertools.islice(dataset.batches(1, 128, 0), 430))
    assert [len(labels) for _, labels in epoch] == [128] * 429 + [88]
    pixels = torch.cat([images for images, _ in dataset.probe("val")])
    assert len(pixels) == 5000 and abs(pixels.mean()) < 0.01 and abs(pixels.std() - 1) < 0.01
    seen = {row.numpy().tobytes() for images, _ in epoch for row in images}
    assert len(seen) == 55_000 and not any(row.numpy().tobytes() in seen for row in pixels)


def test_gzip_and_torchvisions_layout_are_the_same_data():
    digits = write_digits(Path("plain"))
    for file in list(write_digits(Path("data/MNIST/raw")).iterdir()):
        file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes()))
        if "train" in file.name:
            file.unlink()
    assert load(path="data")[1] == load(path=str(digits))[1]


def test_random_labels_change_only_the_training_labels():
    path = str(write_digits(Path("data")))
    (real, identity), (random, control), (again, _) = (
        load(path=path, labels=labels) for labels in ("real", "random", "random")
    )
    assert identity == load(path=path)[1] and control == identity | {
        "control": {"labels": "random"}
    }
    for split in ("val", "test"):
        torch.testing.assert_close(*(list(x.probe(split)) for x in (real, random)), rtol=0, atol=0)
    (images, labels), (same, shuffled) = (next(x.batches(1, 440, 0)) for x in (real, random))
    assert images.equal(same) and labels.bincount().equal(shuffled.bincount())
    assert (labels == shuffled).float().mean() < 0.16

    def labelled(batches):
        return {
            (x.numpy().tobytes(), int(y)) for batch in batches for x, y in zip(*batch, strict=True)
        }

    # An image keeps its label in every epoch, under every seed, and in the training probe.
    fixed = labelled([(same, shuffled)])
    assert labelled([next(again.batches(2, 440, 3))]) == fixed >= labelled(random.probe("train"))


@pytest.mark.parametrize(("keep", "cause"), [(0, "not an IDX file"), (200, "does not hold")])
def test_a_broken_file_is_named(keep, cause):
    file = write_digits(Path("data")) / "train-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(rgcore.InputError, match=f"train-images.*{cause}"):
        load(path="data")


@pytest.mark.slow
def test_the_start_of_the_pilot_learns():
    short = {
        "train.max_steps": 60,
        "capture": "none",
        "analysis.spectra": [],
        "schedule": "constant",
    }
    assert rgcore.run("specs/mnist_muon.toml", "run", short).metrics.val_accuracy.iloc[-1] > 0.94


def test_tanh_in_place_of_relu():
    options = {"use": "mlp3", "hidden": [5, 4], "activation": "tanh"}
    network = rgcore.choose("model", options).build(rgcore.DataInfo("features", 6, 3)).module
    inputs = torch.linspace(-2, 2, 12).view(2, 6)
    expected = network.fc3(network.fc2(network.fc1(inputs).tanh()).tanh())
    assert network(inputs).equal(expected)
