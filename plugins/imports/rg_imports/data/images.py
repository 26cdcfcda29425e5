"""A folder of images, with a subfolder for each class. The pixels are decoded once, into memory."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rgcore import Batch, DataInfo, InputError, Split, check_memory, progress

from .copies import check_copies, fingerprint
from .folders import find_images
from .pixels import MAX_16_BIT, Size, read_pixels
from .splits import Selection, SplitDataset, check_size

FILES_AT_A_TIME = 256  # so that a bad file, or Ctrl-C, need not wait for all the others
THREADS = 8
_8_TO_16_BIT = MAX_16_BIT // 255
_SMALLER = "Set a smaller data.size, or use a subset."


class ImageFolder(SplitDataset):
    """Batches of [examples, channels, height, width], standardised by the training split."""

    def __init__(
        self, root: Path, size: Size | None, channels: int, validation: int | None, test: int | None
    ) -> None:
        parts = find_images(root)
        self._class_names = list(parts["train"])
        label_of = {name: label for label, name in enumerate(self._class_names)}
        self._files: dict[Split, list[Path]] = {}
        self._labels: dict[Split, np.ndarray] = {}
        for part, classes in parts.items():
            files: list[Path] = []
            labels: list[int] = []
            for name, members in classes.items():
                files += members
                labels += [label_of[name]] * len(members)
            self._files[part] = files
            self._labels[part] = np.array(labels, np.int64)
        sizes = {part: len(files) for part, files in self._files.items()}
        super().__init__(sizes, validation, test)

        self._size = size
        self._channels = channels
        self._first_file = self._files["train"][0]
        first = read_pixels(self._first_file, size, channels)
        self._count = sum(sizes.values())
        check_size(self._count, first.nbytes, _SMALLER)
        self.info = DataInfo(
            "features", first.size, len(label_of), input_shape=first.shape, is_flat=False
        )
        self._pixels: dict[Split, np.ndarray] = {}  # only `load` reads them, so a check is quick

    def load(self) -> dict[str, Any]:
        """Decode the images. The identity is of the pixels, and not of the files."""
        work = f"Holding {self._count:,} images"
        check_memory(self._count * self.info.input_size, work, _SMALLER)
        digest = hashlib.sha256()
        fingerprints = {}
        for part in self._files:
            self._pixels[part] = self._decode(part)
            digest.update(part.encode())
            digest.update(self._pixels[part].data)
            digest.update(self._labels[part].data)
            fingerprints[part] = np.array([fingerprint(image) for image in self._pixels[part]])
        self.splits = check_copies(self.splits, fingerprints, are_mistakes=True)

        means, deviations = self._channel_statistics()
        self._means = torch.tensor(means).view(-1, 1, 1)
        self._deviations = torch.tensor(deviations).view(-1, 1, 1)
        return {
            "examples": self.split_sizes(),
            "classes": self._class_names,
            "shape": list(self.info.input_shape),
            "mean": means,
            "std": deviations,
            "sha256": digest.hexdigest(),
        }

    def read(self, examples: Selection, seed: Sequence[int]) -> Batch:
        stored = self._pixels[examples.part][examples.indices]
        pixels = torch.from_numpy(stored.astype(np.float32))
        pixels.div_(np.iinfo(stored.dtype).max).sub_(self._means).div_(self._deviations)
        return pixels, torch.from_numpy(self._labels[examples.part][examples.indices])

    def _decode(self, part: Split) -> np.ndarray:
        """All of a part's images, as uint8; or as uint16, if any of them has 16 bits."""
        files = self._files[part]
        stored: np.ndarray = np.zeros((len(files), *self.info.input_shape), np.uint8)
        with (
            ThreadPoolExecutor(THREADS) as pool,
            progress(f"Reading the {part} images", len(files)) as advance,
        ):
            for start in range(0, len(files), FILES_AT_A_TIME):
                decoded = pool.map(self._read_file, files[start : start + FILES_AT_A_TIME])
                for index, pixels in enumerate(decoded, start):
                    if pixels.itemsize > stored.itemsize:
                        stored = _widened(stored)
                    if pixels.itemsize < stored.itemsize:
                        pixels = _widened(pixels)
                    stored[index] = pixels
                advance(index + 1)
        return stored

    def _read_file(self, file: Path) -> np.ndarray:
        pixels = read_pixels(file, self._size, self._channels)
        if pixels.shape != self.info.input_shape:
            _, height, width = self.info.input_shape
            raise InputError(
                f"data.path: the images differ in size. {self._first_file} is {width} wide and "
                f"{height} high, and {file} is {pixels.shape[2]} wide and {pixels.shape[1]} high. "
                "Set data.size, such as to 64, to scale and crop them all."
            )
        return pixels

    def _channel_statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation in the training split, with white as 1.

        The sums are of whole numbers, so that every machine finds the same identity.
        """
        part, indices = self.splits["train"]
        stored = self._pixels[part]
        white = int(np.iinfo(stored.dtype).max)
        count = len(indices) * self.info.input_size // self._channels

        means = []
        deviations = []
        for channel in range(self._channels):
            total = 0
            squares = 0
            for index in indices:
                values = stored[index, channel].ravel().astype(np.int64)
                total += int(values.sum())
                squares += int(values @ values)
            deviation = math.sqrt(count * squares - total**2) / (count * white)
            means.append(total / (count * white))
            deviations.append(deviation or 1.0)  # a constant channel becomes 0
        return means, deviations


def _widened(pixels: np.ndarray) -> np.ndarray:
    """8-bit pixels on the 16-bit scale."""
    return np.multiply(pixels, _8_TO_16_BIT, dtype=np.uint16)
