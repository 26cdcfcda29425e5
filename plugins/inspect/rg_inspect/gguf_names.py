"""The names that matrices get when a model is converted to GGUF, by the library's own table."""

import functools
import re
from collections import defaultdict

# The numbers in a name are those of its block and, for an expert, its own.
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_BLOCK = "{bid}"  # stands for the block's number in the library's table
# A model that was saved without its head lacks one of these.
_BODY_PREFIXES = ("model.", "transformer.")
_SPLIT_PARTS = ("q", "k", "v", "gate", "up")  # that --split adds to a fused matrix's name


def gguf_names(name: str) -> set[str]:
    """What the matrix may be called in GGUF, where its name depends on the architecture."""
    stem = name.removesuffix(".weight")
    numbers = _NUMBER.findall(stem)
    pattern = _NUMBER.sub(_BLOCK, stem, count=1)

    # GGUF stacks the experts, and rg names each member of a stack by a number at the end.
    ending = ".weight"
    if len(numbers) == 2 and "experts" in stem:
        pattern = re.sub(r"\.[0-9]+(?![^.])", "", pattern)
        ending = f".{numbers[1]}.weight"

    names = {converted + ending for converted in _look_up(pattern)}
    fused, _, part = pattern.rpartition(".")
    if not names and part in _SPLIT_PARTS:
        names = {f"{converted}.{part}{ending}" for converted in _look_up(fused)}
    if numbers:
        return {converted.replace(_BLOCK, numbers[0]) for converted in names}
    return names


def _look_up(pattern: str) -> set[str]:
    """By the longest ending of the pattern that the table has, since a wrapper adds a prefix."""
    parts = pattern.split(".")
    for start in range(len(parts)):
        ending = ".".join(parts[start:])
        if _BLOCK in pattern and _BLOCK not in ending:
            break
        for prefix in ("", *_BODY_PREFIXES):
            if prefix + ending in _table():
                return _table()[prefix + ending]
    return set()


@functools.cache
def _table() -> dict[str, set[str]]:
    """GGUF's names, by the name in the source. It is empty without the optional gguf library."""
    try:
        import gguf
    except ImportError:
        return {}

    table = defaultdict(set)
    for mappings in (gguf.TensorNameMap.mappings_cfg, gguf.TensorNameMap.block_mappings_cfg):
        for tensor, source_names in mappings.items():
            for source_name in source_names:
                table[source_name].add(gguf.TENSOR_NAMES[tensor])
    return dict(table)
