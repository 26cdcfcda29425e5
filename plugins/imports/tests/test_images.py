"""Folders of images, as people really have them."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rgcore
from rgcore.testing import check

PICTURE = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = PICTURE[..., 0]
ORIENTATION = 0x0112  # EXIF's tag


def save(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PICTURE)).save(path, **options)


def fill(folder="pets", count=10, classes=("cat", "dog")):
    rng = np.random.default_rng(list(folder.encode()))
    for name, number in itertools.product(classes, range(count)):
        pixels = rng.integers(256, size=PICTURE.shape, dtype=np.uint8)
        save(f"{folder}/{name}/{number}.png", Image.fromarray(pixels))


def build(**options):
    return rgcore.choose("dataset", {"use": "images", "path": "pets"} | options).build()


def read_back(name, image, save_options=None, **options):
    """The only validation image, as [height, width, channels] with white as 255."""
    fill("pets/train")
    save(f"pets/val/dog/{name}", image, **(save_options or {}))
    data = build(**options)
    identity = data.load()
    [(inputs, labels)] = data.probe("val")
    assert labels.tolist() == [1]
    standardised = inputs[0].permute(1, 2, 0).double().numpy()
    return 255 * (standardised * identity["std"] + identity["mean"])


def test_it_keeps_the_contract():
    fill(count=20)
    check("dataset", {"use": "images", "path": "pets"})


def test_the_splits_are_disjoint_and_an_epoch_is_standardised():
    fill(count=20)
    data = build(test=6)
    assert data.load()["examples"] == {"train": 30, "val": 4, "test": 6}
    epoch = torch.cat([inputs for inputs, _ in itertools.islice(data.batches(0, 10, 0), 3)])
    torch.testing.assert_close(epoch.mean((0, 2, 3)), torch.zeros(3))
    torch.testing.assert_close(epoch.std((0, 2, 3), correction=0), torch.ones(3))
    held_out = [inputs for split in ("val", "test") for inputs, _ in data.probe(split)]
    assert len(torch.cat([epoch, *held_out]).unique(dim=0)) == 40


def test_no_copy_of_a_training_image_is_scored(capsys):
    fill(count=40)
    for file in sorted(Path("pets/cat").iterdir()):
        save(f"{file} copy.bmp", Image.open(file))
    data = build()
    sizes = data.load()["examples"]
    assert sizes["train"] == 96 and "rg scores only the others" in capsys.readouterr().err
    trained_on, _ = next(data.batches(0, 96, 0))
    for split in ("val", "test"):
        [(scored, _)] = data.probe(split)
        assert len(scored) == sizes[split] < 12
        assert torch.cdist(scored.flatten(1), trained_on.flatten(1)).min() > 1


def test_a_folder_of_nothing_but_copies_is_refused():
    for name, number in itertools.product(("cat", "dog"), range(10)):
        save(f"pets/{name}/{number}.png")
    with pytest.raises(rgcore.InputError, match="Remove the duplicates"):
        build().load()


def test_the_users_own_split_is_kept_whole_and_its_copies_are_reported(capsys):
    fill("pets/train")
    shutil.copytree("pets/train", "pets/val")
    assert build().load()["examples"]["val"] == 20
    assert "Warning: the val split shares 18 of its 20 examples" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.PNG", "a.bmp", "a.tiff", "a.ppm", "no-suffix", "a.jpg"])
def test_formats_are_known_by_their_content(name):
    as_png = {"format": "PNG"} if name in ("no-suffix", "a.jpg") else {}
    np.testing.assert_allclose(read_back(name, None, as_png), PICTURE, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
def test_grey(channels):
    found = read_back("a.png", Image.fromarray(GREY), channels=channels)
    np.testing.assert_allclose(found, np.dstack([GREY] * channels), atol=1e-3)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("options", [{}, {"size": [6, 8]}])
def test_16_bits_are_neither_clipped_nor_rounded(name, options):
    deep = GREY.astype(np.uint16) * 200 + 7
    found = read_back(name, Image.fromarray(deep), **options)
    np.testing.assert_allclose(found[..., 2] * 257, deep, atol=0.1)


def test_8_and_16_bit_copies_in_one_folder_are_equal():
    fill("pets/train")
    for name in ("a", "c"):
        save(f"pets/val/dog/{name}.png", Image.fromarray(GREY))
    save("pets/val/dog/b.png", Image.fromarray(GREY.astype(np.uint16) * 257))
    data = build()
    data.load()
    [(inputs, _)] = data.probe("val")
    assert len(inputs) == 3 and len(inputs.unique(dim=0)) == 1


def test_transparent_pixels_are_white():
    is_shown = GREY > 128
    image = Image.fromarray(np.dstack([PICTURE, 255 * is_shown.astype(np.uint8)]))
    expected = np.where(is_shown[..., None], PICTURE, 255)
    np.testing.assert_allclose(read_back("a.png", image), expected, atol=1e-3)


@pytest.mark.parametrize(("name", "mode"), [("a.gif", "P"), ("a.tif", "CMYK"), ("a.png", "1")])
def test_other_colour_modes(name, mode):
    image = Image.fromarray(PICTURE).convert(mode)
    np.testing.assert_allclose(read_back(name, image), image.convert("RGB"), atol=1e-3)


@pytest.mark.parametrize(("name", "tolerance"), [("a.png", 1e-3), ("a.tif", 1e-3), ("a.JPG", 6)])
def test_a_photo_is_turned_upright(name, tolerance):
    exif = Image.Exif()
    exif[ORIENTATION] = 6  # to be turned clockwise
    options = {"exif": exif} | ({"quality": 100, "subsampling": 0} if name == "a.JPG" else {})
    found = read_back(name, Image.fromarray(np.rot90(PICTURE)), options)
    np.testing.assert_allclose(found, PICTURE, atol=tolerance)


def test_size_scales_and_keeps_the_centre():
    wide = np.zeros((40, 120), np.uint8)
    wide[:, 30:90] = 200
    np.testing.assert_allclose(read_back("a.png", Image.fromarray(wide), size=4), 200, atol=1e-3)


def test_a_large_photo_is_both_turned_and_scaled():
    upright = np.zeros((1200, 600), np.uint8)
    upright[:600] = 255
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    found = read_back("a.jpeg", Image.fromarray(np.rot90(upright)), {"exif": exif}, size=[8, 4])
    np.testing.assert_allclose(found[:3], 255, atol=2)
    np.testing.assert_allclose(found[5:], 0, atol=2)


def test_the_identity_follows_the_pixels_and_labels_and_ignores_litter():
    fill()
    identity = build().load()
    for name in (".DS_Store", "cat/._0.png", "cat/Thumbs.db", "labels.CSV", "__MACOSX/cat/0.png"):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).write_text("litter")
    Path("pets/cat/0.png:Zone.Identifier").write_text("litter")
    shutil.copytree("pets/cat", "pets/.ipynb_checkpoints")
    shutil.copytree("pets", "moved")
    assert build(path="moved").load() == identity

    Path("moved/cat/9.png").rename("moved/dog/-9.png")  # the same pixels in the same order
    assert build(path="moved").load() != identity
    save("pets/cat/3.png")
    assert build().load() != identity


def test_split_folders_and_a_class_called_train():
    fill("pets/Train")
    fill("pets/valid", 3)
    fill("pets/test", 2, classes=["dog"])
    assert build().load()["examples"] == {"train": 20, "val": 6, "test": 2}
    with pytest.raises(rgcore.InputError, match=r"data\.validation has no effect"):
        build(validation=2)

    fill("vehicles", classes=("bus", "train"))
    assert build(path="vehicles").load()["classes"] == ["bus", "train"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "does not exist"),
        (["0.png"], "no subfolders with images"),
        (["cat/0.png"], "one class"),
        (["cat/0.png", "dog/0.png"], "leaves none to train on"),
        (["cat/0.png", "dog/0.png", "0.png"], "not in a class folder"),
        (["cat/0.png", "dog/0.png", "test/0.png"], "mixes split folders"),
        (["set1/cat/0.png", "set2/cat/0.png"], "not clear which"),
        (["train/cat/0.png", "train/dog/0.png", "test/0.png"], "not in a class folder"),
        (["train/cat/0.png", "train/dog/0.png", "val/Dogs/0.png"], 'Did you mean "dog"'),
        (["train/cat/0.png", "val/cat/0.png", "valid/cat/0.png"], "both the val split"),
        (["val/cat/0.png"], "no train folder"),
    ],
)
def test_a_layout_that_is_unclear_is_refused(files, cause):
    for name in files:
        save(f"pets/{name}")
    with pytest.raises(rgcore.InputError, match=cause):
        build()


def white_icon():
    return Image.fromarray(np.dstack([np.full_like(PICTURE, 255), GREY]))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: file.write_bytes(b""), "is not a JPEG"),
        (lambda file: file.write_bytes(Path("pets/cat/0.png").read_bytes()[:90]), "truncated"),
        (lambda file: file.symlink_to("gone"), "No such file"),
        (lambda file: save(file, Image.new("L", (5, 5))), "Set data.size"),
        (lambda file: save(file, Image.new("F", (8, 6))), "no fixed range"),
        (lambda file: save(file, white_icon()), "white on a transparent"),
        (lambda file: save(file, save_all=True, append_images=[white_icon()]), "several frames"),
    ],
)
def test_a_bad_file_is_named(write, cause):
    fill()
    write(Path("pets/dog/bad.tif"))
    with pytest.raises(rgcore.InputError, match=rf"bad\.tif.*{cause}"):
        build().load()


def test_a_link_in_a_circle_is_refused():
    fill("pets/train")
    Path("pets/train/dog/up").symlink_to("..")
    with pytest.raises(rgcore.InputError, match="link to a folder that holds it"):
        build()


def test_too_many_pixels_are_refused_before_they_are_read():
    fill(count=50)
    Path("pets/dog/0.png").write_text("never opened")
    with pytest.raises(rgcore.InputError, match="the limit is 16 GiB"):
        build(size=8192)


def test_a_convolution_trains_and_resumes_to_the_same_bits():
    fill(count=20)
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def net(in_channels, classes):\n"
        "    convolution = nn.Conv2d(in_channels, 4, 3)\n"
        "    return nn.Sequential(convolution, nn.Flatten(), nn.LazyLinear(classes))\n"
    )
    spec = {
        "data": {"use": "images", "path": "pets"},
        "model": "mine.py:net",
        "optimizer": "adamw",
        "capture": "none",
        "analysis": {"spectra": []},
        "train": {"steps": 9, "batch_size": 8},
    }
    whole = rgcore.run(spec, "whole").weights()
    rgcore.run(spec, "parts", {"train.max_steps": 5})
    Path("pets").rename("moved")
    resumed = rgcore.run(spec, "parts", {"data.path": "moved"}, resume=True)
    torch.testing.assert_close(resumed.weights(), whole, rtol=0, atol=0)

    save("moved/cat/0.png")
    with pytest.raises(rgcore.InputError, match="The data is not what"):
        rgcore.run(spec, "parts", {"data.path": "moved", "train.max_steps": 12}, resume=True)


@pytest.mark.skipif("mlp3" not in rgcore.installed("model"), reason="needs mlp3")
def test_the_perceptron_takes_images():
    fill()
    check("model", {"use": "mlp3", "hidden": [8, 8]}, data=build().info)
