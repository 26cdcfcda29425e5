"""Anybody's map-style torch Dataset, read in the training process and with no DataLoader.

A Dataset may draw random numbers, as an augmentation does. So the global generators are seeded
before each batch from its place in the run, and put back afterwards. A resumed run then sees the
same examples, and an evaluation changes nothing.
"""

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from rgcore import Batch, DataInfo, Dataset, InputError, Split, is_out_of_memory, progress

from ..calls import Call
from .copies import Fingerprints, check_copies, fingerprint
from .examples import Example, as_example, layout_of, named_tensors
from .splits import DATA_SEED, SPLITS, Selection, SplitDataset, check_size, split_named

SCAN_BYTES = 2**24  # of examples, in each batch of the scan
SCAN_EXAMPLES = 1024
TRIAL_EXAMPLES = 16
_LABEL_KEYS = ("labels", "label")  # of a dict


class _Scan(NamedTuple):
    """What one pass over all of the examples finds."""

    sha256: str
    classes: int  # one more than the largest label or token
    fingerprints: Fingerprints


def build_dataset(call: Call, own: Mapping[str, Any]) -> Dataset:
    """Build the user's data. `own` are the options that are rg's."""
    with _seeded([DATA_SEED]):  # so that a `random_split` in it is the same in every run
        built = call()
    if isinstance(built, Dataset):
        if own:
            raise InputError(f"data.{min(own)} has no effect, since {call.name} makes its splits.")
        return built
    return TorchDataset(call.name, _parts(call.name, built), **own)


class TorchDataset(SplitDataset):
    """Batches of a Dataset's examples, which are stacked as a DataLoader would stack them."""

    def __init__(
        self,
        name: str,
        parts: Mapping[Split, Any],
        validation: int | None = None,
        test: int | None = None,
        classes: int | None = None,
    ) -> None:
        self._name = name
        self._parts = parts
        with _seeded([DATA_SEED]):
            first = self._example("train", 0)
        self._layout = layout_of(first)
        self._holds_tokens = _holds_tokens(first)
        self._example_bytes = sum(each.nbytes for each in named_tensors(first).values())

        sizes = {part: len(examples) for part, examples in parts.items()}
        check_size(sum(sizes.values()), self._example_bytes, "Use a subset, or smaller examples.")
        super().__init__(sizes, validation, test)
        self._check_repeats()

        inputs = _inputs_of(first)
        self.info = DataInfo(
            "tokens" if self._holds_tokens else "features",
            inputs.numel(),
            classes or self._scan.classes,
            input_shape=tuple(inputs.shape),
            is_flat=inputs.ndim == 1,
        )

    def load(self) -> dict[str, Any]:
        scan = self._scan
        if scan.classes > self.info.classes:
            raise InputError(
                f"data.classes is {self.info.classes}, but {self._name} has the label "
                f"{scan.classes - 1}. Classes count from 0."
            )
        self.splits = check_copies(self.splits, scan.fingerprints, are_mistakes=False)
        return {
            "examples": self.split_sizes(),
            "classes": self.info.classes,
            "layout": self._layout,
            "sha256": scan.sha256,
        }

    def read(self, examples: Selection, seed: Sequence[int]) -> Batch:
        rows = []
        with _seeded(seed):
            for index in examples.indices.tolist():
                example = self._example(examples.part, index)
                if layout_of(example) != self._layout:
                    problem = (
                        f"it has {layout_of(example)}, and the first has {self._layout}. "
                        "Pad, crop or convert the examples, so that they can be stacked."
                    )
                    raise self._fault(examples.part, index, problem)
                rows.append(example)
        return _stacked(rows)

    def _example(self, part: Split, index: int) -> Example:
        try:
            return as_example(self._parts[part][index])
        except InputError as error:
            raise self._fault(part, index, str(error)) from None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise self._fault(part, index, f"reading it raised {cause}") from error

    def _fault(self, part: Split, index: int, problem: str) -> InputError:
        which = f"{part} example" if len(self._parts) > 1 else "example"
        return InputError(f"data: {which} {index} of {self._name}: {problem}")

    def _check_repeats(self) -> None:
        for part, indices in self.splits.values():
            trial = Selection(part, indices[:TRIAL_EXAMPLES])
            if _digest(self.read(trial, [DATA_SEED])) != _digest(self.read(trial, [DATA_SEED])):
                raise InputError(
                    f"data: {self._name} gives other values when it is read again, so a run could "
                    "not be repeated or resumed. For augmentation, draw from the global generator "
                    "of torch, numpy or random, which rg seeds."
                )

    @functools.cached_property
    def _scan(self) -> _Scan:
        digest = hashlib.sha256()
        largest = 0
        fingerprints = {}
        size = min(max(1, SCAN_BYTES // max(1, self._example_bytes)), SCAN_EXAMPLES)
        for part, examples in self._parts.items():
            digest.update(part.encode())
            fingerprints[part] = np.zeros(len(examples), np.uint64)
            with progress(f"Reading the {part} examples", len(examples)) as advance:
                for start in range(0, len(examples), size):
                    stop = min(start + size, len(examples))
                    chosen = Selection(part, np.arange(start, stop))
                    batch = self.read(chosen, [DATA_SEED, start])
                    self._check_values(chosen, batch)
                    digest.update(_digest(batch))
                    fingerprints[part][start:stop] = _fingerprints(batch)
                    largest = max(largest, _largest_class(batch, self._holds_tokens))
                    advance(stop)
        return _Scan(digest.hexdigest(), largest + 1, fingerprints)

    def _check_values(self, examples: Selection, batch: Example) -> None:
        if isinstance(batch, dict):  # only the model knows what a NaN or a -100 means there
            return
        inputs, labels = batch
        faults = {
            "its input has a NaN or an infinity.": ~inputs.isfinite(),
            "its label is negative. Classes count from 0.": labels < 0,
        }
        for problem, is_faulty in faults.items():
            if is_faulty.any():
                row = int(is_faulty.nonzero()[0, 0])
                raise self._fault(examples.part, int(examples.indices[row]), problem)


def _parts(name: str, built: Any) -> dict[Split, Any]:
    """The Dataset of each split that the user has given."""
    given = built if isinstance(built, Mapping) else {"train": built}
    parts = {split_named(str(key)): examples for key, examples in given.items()}
    if "train" not in parts or None in parts or len(parts) < len(given):
        raise InputError(
            f"data: {name} gives a dict with the keys {list(given)}. It needs "
            '"train", and may have "val" and "test".'
        )
    for examples in parts.values():
        _check_is_indexed(name, examples)
    return {split: parts[split] for split in SPLITS if split in parts}


def _check_is_indexed(name: str, examples: Any) -> None:
    gives = f"data: {name} gives a {type(examples).__name__}"
    if isinstance(examples, DataLoader):
        raise InputError(f"{gives}. Return its dataset, since rg makes the batches itself.")
    # `random_split` returns a list of Subsets.
    holds_splits = isinstance(examples, list) and any(isinstance(each, Subset) for each in examples)
    if holds_splits or isinstance(examples, tuple | Tensor | np.ndarray):
        raise InputError(
            f"{gives}. For arrays, return TensorDataset(inputs, labels). For several splits, "
            'return a dict with "train", "val" and "test".'
        )
    is_indexed = hasattr(examples, "__len__") and hasattr(examples, "__getitem__")
    if isinstance(examples, IterableDataset) or not is_indexed:
        raise InputError(f"{gives}, and rg needs a Dataset with __len__ and __getitem__.")
    if len(examples) == 0:
        raise InputError(f"{gives} with no examples.")


def _inputs_of(example: Example) -> Tensor:
    tensors = named_tensors(example)
    return tensors.get("input_ids", next(iter(tensors.values())))


def _labels_of(example: Example) -> list[Tensor]:
    tensors = named_tensors(example)
    return [tensors[key] for key in _LABEL_KEYS if key in tensors]


def _holds_tokens(example: Example) -> bool:
    """Whether the task is to predict tokens. A text with a single label is classified instead."""
    has_token_inputs = not isinstance(example, dict) or "input_ids" in example
    return has_token_inputs and all(label.ndim > 0 for label in _labels_of(example))


def _largest_class(batch: Example, holds_tokens: bool) -> int:
    """The largest label or token, or 0 if the batch has none."""
    members = _labels_of(batch)
    if holds_tokens:
        members.append(_inputs_of(batch))
    return max((int(each.max()) for each in members if not each.is_floating_point()), default=0)


def _stacked(rows: Sequence[Any]) -> Example:
    if isinstance(rows[0], dict):
        return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
    inputs, labels = zip(*rows, strict=True)
    return torch.stack(inputs), torch.stack(labels)


def _digest(batch: Example) -> bytes:
    digest = hashlib.sha256()
    for tensor in named_tensors(batch).values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _fingerprints(batch: Example) -> list[np.uint64]:
    members = [tensor.numpy() for _, tensor in sorted(named_tensors(batch).items())]
    return [fingerprint(*example) for example in zip(*members, strict=True)]


@contextlib.contextmanager
def _seeded(keys: Sequence[int]) -> Iterator[None]:
    """Seed the global generators of torch, numpy and Python, and put them back afterwards."""
    seeds = np.random.SeedSequence(keys).generate_state(3).tolist()
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds[0])
            np.random.seed(seeds[1])  # noqa: NPY002
            random.seed(seeds[2])
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
