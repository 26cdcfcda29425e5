"""Pairs the matrices of two models, whose names may differ. `rg compare` uses this too.

A wrapper or a task's head often adds a prefix to every name, or replaces one. A GGUF file has names
of its own, and another kind of model may keep only the places within a block. So several rules are
tried in turn, each on the matrices that are left. No rule is applied where it gives a choice.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from .gguf_names import gguf_names

BY_NAME = "name"
BY_GGUF_NAME = "GGUF name"


class Layer(NamedTuple):
    """What is known of a matrix besides its name."""

    shape: Hashable
    type: str | None = None
    block: int | None = None


class Counterpart(NamedTuple):
    """The other model's matrix, and the rule that found it."""

    matrix: str
    matched_by: str


Layers = Mapping[str, Layer]  # by matrix
Link = tuple[str, str]  # one of our matrices, and one of theirs


def match(ours: Layers, theirs: Layers) -> dict[str, Counterpart]:
    """The counterpart of each of our matrices that has one."""
    found = {name: Counterpart(name, BY_NAME) for name in ours if name in theirs}
    our_rest = {name: layer for name, layer in ours.items() if name not in found}
    their_rest = {name: layer for name, layer in theirs.items() if name not in found}

    def accept(links: Iterable[Link], rule: str) -> None:
        for name, other in _unambiguous(set(links)):
            found[name] = Counterpart(other, rule)
            del our_rest[name]
            del their_rest[other]

    if our_rest and their_rest:
        accept(_by_suffix(our_rest, their_rest), "suffix")
        accept(_by_gguf_name(our_rest, their_rest), BY_GGUF_NAME)
        accept(_by_place(our_rest, their_rest), "block and type")
        accept(_by_prefix(our_rest, their_rest, found), "prefix")
    return {name: found[name] for name in ours if name in found}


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
    for name, layer in longer.items():
        parts = name.split(".")
        for start in range(1, len(parts)):
            suffix = ".".join(parts[start:])
            if suffix in shorter and shorter[suffix].shape == layer.shape:
                yield name, suffix


def _by_gguf_name(ours: Layers, theirs: Layers) -> Iterator[Link]:
    yield from _converted(ours, theirs)
    for other, name in _converted(theirs, ours):
        yield name, other


def _converted(source: Layers, converted: Layers) -> Iterator[tuple[str, str]]:
    """Each name in `source`, with the name that converting the model to GGUF gave it."""
    if not any(name.startswith("blk.") for name in converted):  # as GGUF names every block
        return
    for name, layer in source.items():
        for candidate in gguf_names(name):
            if candidate in converted and converted[candidate].shape == layer.shape:
                yield name, candidate


def _by_place(ours: Layers, theirs: Layers) -> Iterator[Link]:
    names_by_place = defaultdict(list)
    for other, layer in theirs.items():
        names_by_place[layer.block, layer.type].append(other)

    for name, layer in ours.items():
        if layer.block is not None:
            for other in names_by_place[layer.block, layer.type]:
                yield name, other


def _by_prefix(ours: Layers, theirs: Layers, found: Mapping[str, Counterpart]) -> Iterator[Link]:
    """Where matched names show that one prefix has replaced another, try that on the rest.

    This finds the matrices outside the blocks, such as bert.embeddings for model.embeddings.
    """
    replacements = {
        _prefixes(name, counterpart.matrix)
        for name, counterpart in found.items()
        if counterpart.matched_by not in (BY_NAME, BY_GGUF_NAME)
    }
    for our_prefix, their_prefix in replacements:
        for name in ours:
            other = their_prefix + name.removeprefix(our_prefix)
            if name.startswith(our_prefix) and other in theirs:
                yield name, other


def _prefixes(name: str, other: str) -> tuple[str, str]:
    """What is left of two names without the parts that they end with in common."""
    our_parts = name.split(".")
    their_parts = other.split(".")
    while our_parts and their_parts and our_parts[-1] == their_parts[-1]:
        our_parts.pop()
        their_parts.pop()
    return ".".join([*our_parts, ""]), ".".join([*their_parts, ""])
