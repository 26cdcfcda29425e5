"""What a recording keeps of its weights at each sample, to know its own job after a restart.

A digest says whether two sets of weights have the same bits. About a thousand of their entries,
always from the same places, say how near they are when the bits differ.
"""

import base64
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs
import numpy as np
import torch
import xxhash
from torch import Tensor

from rgcore.base.journal import Journal
from rgcore.seams.writer import RunFolder

DIGESTS = "digests.jsonl"
ENTRIES = 1024  # of all the tensors together
MIN_ENTRIES_OF_A_TENSOR = 4
MIN_SIGNS = 256  # fewer cannot tell a weak likeness from none
FLOAT32_ROUNDING = 2**-21  # of a few operations, relative to the weights
_STRIDE = 2_654_435_761  # a prime, so that the places are all different and in no one column


@attrs.frozen(eq=False)
class Fingerprint:
    """A digest and some entries of one step's weights. Releases up to 0.3.0 kept no entries."""

    digest: int
    entries: dict[str, np.ndarray]  # float32, by tensor

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], tensors_on_all_ranks: int) -> Self:
        """Each tensor gives as many entries as it would if one rank had all the tensors."""
        count = max(MIN_ENTRIES_OF_A_TENSOR, ENTRIES // max(tensors_on_all_ranks, 1))
        entries = {}
        for name, tensor in tensors.items():
            places = torch.arange(min(count, tensor.numel())) * _STRIDE % tensor.numel()
            entries[name] = tensor.reshape(-1)[places].real.float().numpy()
        return cls(digest_of(tensors.items()) % 2**64, entries)

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """Join the ranks' fingerprints. The result is the same however the tensors were divided."""
        digest = 0
        entries: dict[str, np.ndarray] = {}
        for part in parts:
            digest += part.digest
            entries |= part.entries
        return cls(digest % 2**64, entries)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        entries = {
            name: np.frombuffer(base64.b64decode(text), dtype="<f4")
            for name, text in record.get("entries", {}).items()
        }
        return cls(int(record["digest"], 16), entries)

    def to_record(self) -> dict[str, Any]:
        entries = {
            name: base64.b64encode(values.astype("<f4").tobytes()).decode()
            for name, values in self.entries.items()
        }
        return {"digest": f"{self.digest:016x}", "entries": entries}

    def matches(self, loaded: Self) -> bool:
        """Whether `loaded` are these weights, but for the rounding of a checkpoint."""
        if self.digest == loaded.digest:
            return True
        own, theirs = self._paired(loaded)
        if not len(own):
            return False
        if torch.equal(own, theirs):
            # Digests of different sets of matrices cannot be equal, so there the entries decide.
            return self.entries.keys() != loaded.entries.keys()
        # A schedule-free optimizer computes its weights anew from the checkpoint.
        if self.distance(loaded) < FLOAT32_ROUNDING * float(own.norm()):
            return True
        roundings = (own.to(dtype).float() for dtype in (torch.bfloat16, torch.float16))
        return any(torch.equal(rounded, theirs) for rounded in roundings)

    def distance(self, other: Self) -> float:
        """The distance of their entries. It is infinite if they share none, or one is NaN."""
        own, theirs = self._paired(other)
        distance = float(torch.dist(own.double(), theirs.double()))
        if not len(own) or math.isnan(distance):
            return math.inf
        return distance

    def is_related(self, other: Self) -> bool | None:
        """Whether more of their signs agree than chance allows. None if there are too few."""
        own, theirs = self._paired(other)
        agreements = (own.sign() * theirs.sign()).nan_to_num()  # 1, -1, or 0 for no sign
        count = int(agreements.count_nonzero())
        if count < MIN_SIGNS:
            return None
        # For unrelated weights the sum has a mean of 0 and a standard deviation of sqrt(count).
        return float(agreements.sum()) > 4 * math.sqrt(count)

    def _paired(self, other: Self) -> tuple[Tensor, Tensor]:
        """The entries that both have, in one order."""
        own = [np.empty(0, np.float32)]
        theirs = [np.empty(0, np.float32)]
        for name in sorted(self.entries.keys() & other.entries.keys()):
            count = min(len(self.entries[name]), len(other.entries[name]))
            own.append(self.entries[name][:count])
            theirs.append(other.entries[name][:count])
        return torch.from_numpy(np.concatenate(own)), torch.from_numpy(np.concatenate(theirs))


def digest_of(tensors: Iterable[tuple[str, Tensor]]) -> int:
    """The sum of the named tensors' digests, so that their order and division do not matter."""
    total = 0
    for name, tensor in tensors:
        data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        total += xxhash.xxh3_64_intdigest(name.encode() + xxhash.xxh3_64_digest(data))
    return total


def stored_fingerprints(folder: RunFolder) -> dict[int, Fingerprint]:
    """The recording's fingerprints, by step and ascending."""
    journal = Journal(folder.path / DIGESTS)
    return {record["step"]: Fingerprint.from_record(record) for record in journal}
