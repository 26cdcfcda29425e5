"""Finds the held-out examples that are also trained on, and so would flatter a model's scores."""

import hashlib
from collections.abc import Mapping

import numpy as np

from rgcore import InputError, Split, note

from .splits import Selection

Fingerprints = Mapping[Split, np.ndarray]  # one for each example of each part


def fingerprint(*arrays: np.ndarray) -> np.uint64:
    """A number that only equal examples share."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return np.uint64(int.from_bytes(digest.digest()[:8], "little"))


def check_copies(
    splits: Mapping[Split, Selection], fingerprints: Fingerprints, are_mistakes: bool
) -> dict[Split, Selection]:
    """Report the copies of training examples in the other splits, and return the splits to use.

    If copies `are_mistakes`, as among photos, they leave the splits that rg has drawn. Discrete
    data repeats by nature, and a split that the user has made may be a benchmark, so those stay.
    The training split never changes, since the length of an epoch is known before the data is read.
    """
    trained_on = fingerprints["train"][splits["train"].indices]
    checked = dict(splits)
    for split in ("val", "test"):
        part, indices = splits[split]
        is_copy = np.isin(fingerprints[part][indices], trained_on)
        if not is_copy.any():
            continue

        finding = (
            f"the {split} split shares {is_copy.sum():,} of its {len(indices):,} examples with the "
            "train split"
        )
        is_drawn_by_rg = part == "train"
        if not (are_mistakes and is_drawn_by_rg):
            note(f"Warning: {finding}, so its scores may be too good.")
        elif is_copy.all():
            raise InputError(f"data: {finding}. Remove the duplicates from the data.")
        else:
            note(f"The data has duplicates: {finding}. rg scores only the others.")
            checked[split] = Selection(part, indices[~is_copy])
    return checked
