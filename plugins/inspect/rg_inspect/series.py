"""From paths, model ids and weights in memory to a series of checkpoints."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from rgcore import Checkpoint
from rgcore.base.console import note
from rgcore.base.errors import InputError
from rgcore.seams.specs import Registry

from .finder import Finder
from .modules import gathered, live_checkpoint
from .steps import known_steps, pattern


def open_checkpoints(weights: Sequence[Any], registry: Registry) -> dict[int, Checkpoint]:
    """By step, in rising order, from modules, state dicts, paths, model ids and lists of them."""
    given: list[Any] = []
    for item in weights:
        given += item if _is_series(item) else [item]
    if not given:
        raise InputError("inspect needs a module, a state dict, a path or a model id.")
    checkpoints = _open_each(given, Finder(registry))

    steps = known_steps(checkpoints)
    if steps and steps == sorted(steps):
        return dict(zip(steps, checkpoints, strict=True))

    # The user's order stands, unless it is only the shell's, which puts 10 before 9.
    names = [os.fspath(item) for item in given if isinstance(item, str | os.PathLike)]
    if len(names) == len(given) > 1 and _is_shell_order(names):
        if steps:
            return dict(sorted(zip(steps, checkpoints, strict=True)))
        has_decimals = any(re.search(r"[0-9]\.[0-9]", os.path.basename(name)) for name in names)
        if not has_decimals:
            checkpoints.sort(key=lambda checkpoint: re.sub("[0-9]+", _padded, checkpoint.label))
    if names:
        first = checkpoints[0].label
        last = checkpoints[-1].label
        if len(checkpoints) == 2:
            note(f"Comparing {first} (step 0) with {last} (step 1).")
        else:
            note(f"No steps that rise are known, so they count from 0 ({first}) upwards ({last}).")
    return dict(enumerate(checkpoints))


def _open_each(given: Sequence[Any], finder: Finder) -> list[Checkpoint]:
    """A path may give several checkpoints. Weights in memory are labelled by their type."""
    checkpoints = []
    for index, item in enumerate(given):
        label = type(item).__name__
        if len(given) > 1:
            label += f" {index}"
        if isinstance(item, str | os.PathLike):
            checkpoints += finder.open(os.fspath(item))
        elif isinstance(item, nn.Module):
            checkpoints.append(attrs.evolve(live_checkpoint(item), label=label))
        else:
            checkpoints.append(Checkpoint.of(label, gathered(item)))
    return checkpoints


def _is_series(item: Any) -> bool:
    """A list of bare tensors is one model's parameters."""
    kinds = (Mapping, nn.Module, str, os.PathLike)
    return isinstance(item, list | tuple) and all(isinstance(each, kinds) for each in item)


def _is_shell_order(names: list[str]) -> bool:
    """As a glob expands, with 10 before 9. Most locales pass over punctuation and case."""
    by_letters = sorted(names, key=lambda name: re.sub(r"[\W_]", "", name).lower())
    alike = Counter(map(pattern, names)).most_common(1)[0][1]
    return alike > len(names) / 2 and names in (sorted(names), by_letters)


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
