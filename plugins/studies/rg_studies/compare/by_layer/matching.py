"""Pairs the matrices of two models, whose names may differ.

A wrapper or a task's head often adds a prefix to every name, and another kind of model may keep
only the places within a block. So three rules are tried in turn: the name, a suffix of the name,
and the block with the layer type. No rule is applied where it gives a choice.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rgcore import FitRow

Layers = Mapping[str, FitRow]  # by matrix
Link = tuple[str, str]  # one of our matrices, and one of theirs


class Counterpart(NamedTuple):
    """The other model's matrix, and the rule that found it."""

    matrix: str
    matched_by: str


def match(ours: Layers, theirs: Layers) -> dict[str, Counterpart]:
    """The counterpart of each of our matrices that has one."""
    found = {name: Counterpart(name, "name") for name in ours if name in theirs}
    for rule_name, rule in (("suffix", _by_suffix), ("block and type", _by_place)):
        taken = {counterpart.matrix for counterpart in found.values()}
        our_rest = {name: row for name, row in ours.items() if name not in found}
        their_rest = {name: row for name, row in theirs.items() if name not in taken}
        for name, other in _unambiguous(set(rule(our_rest, their_rest))):
            found[name] = Counterpart(other, rule_name)
    return found


def _unambiguous(links: set[Link]) -> list[Link]:
    """The links whose two matrices are in no other link."""
    our_counts = Counter(name for name, _ in links)
    their_counts = Counter(other for _, other in links)
    return [(name, other) for name, other in links if our_counts[name] == their_counts[other] == 1]


def _by_suffix(ours: Layers, theirs: Layers) -> Iterator[Link]:
    yield from _suffixes(ours, theirs)
    for other, name in _suffixes(theirs, ours):
        yield name, other


def _suffixes(longer: Layers, shorter: Layers) -> Iterator[tuple[str, str]]:
    """Each name in `longer`, with any name in `shorter` that ends it and has its shape."""
    for name, row in longer.items():
        parts = name.split(".")
        for start in range(1, len(parts)):
            suffix = ".".join(parts[start:])
            other = shorter.get(suffix)
            if other is not None and other.columns.get("shape") == row.columns.get("shape"):
                yield name, suffix


def _by_place(ours: Layers, theirs: Layers) -> Iterator[Link]:
    names_by_place = defaultdict(list)
    for other, row in theirs.items():
        names_by_place[row.columns.get("block"), row.columns.get("type")].append(other)

    for name, row in ours.items():
        block = row.columns.get("block")
        if block is not None:
            for other in names_by_place[block, row.columns.get("type")]:
                yield name, other
