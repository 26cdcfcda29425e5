"""One state of a model, as a reader gives it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from ..contracts.weights import *  # noqa: F403
from ..contracts.weights import Tensors

if TYPE_CHECKING:
    from torch import nn


@attrs.frozen(eq=False)
class Checkpoint:
    """One state of a model."""

    label: str  # what messages and tables call it
    tensors: Tensors  # by name
    files: tuple[Path, ...] = ()  # all that it is read from
    step: int | None = None  # if it stores one
    config: Mapping[str, Any] = attrs.Factory(dict)  # what was saved with it, by file name
    metrics: Sequence[Mapping[str, Any]] = ()  # rows of metrics.csv, each with a "step"
    module: nn.Module | None = None  # if it is live

    @classmethod
    def of(cls, label: str, state: Any, files: Sequence[Path] = ()) -> Checkpoint:
        """From nested dicts and lists of tensors, arrays or `StoredTensor`s.

        It names the tensors, marks optimizer state, and finds the step if the state has one.
        """
        from .state_dicts import named_tensors, stored_step  # torch loads here

        return cls(label, named_tensors(label, state), tuple(files), stored_step(state))
