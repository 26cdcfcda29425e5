"""Your own optimizers, models and data sets, by import path or file, and folders of images.

A config class is made from their signature, and checkpoints hold the state that they keep outside
their `state_dict()`.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import attrs

import rgcore
from rgcore import REQUIRED, option

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Images:
    """Your own images, in a folder that has a subfolder for each class."""

    path: Path = option(REQUIRED, "The folder. It may be divided into train, val and test first.")
    size: int | tuple[int, int] | None = option(
        None, "Scale and crop each image to a square, or to [height, width].", ge=1, le=2**13
    )
    channels: Literal[1, 3] = option(3, "3 for colour, or 1 for grey.")
    validation: int | None = option(
        None, "Images held out if there is no val folder; by default a tenth, up to 5,000.", ge=1
    )
    test: int | None = option(None, "The same, if there is no test folder.", ge=1)

    def build(self) -> rgcore.Dataset:
        from .data.images import ImageFolder

        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        return ImageFolder(self.path, size, self.channels, self.validation, self.test)


@rgcore.hookimpl
def rg_datasets() -> dict[str, type]:
    return {"images": Images}


@rgcore.hookimpl
def rg_adapt(kind: str, target: Any, keys: Collection[str]) -> type | None:
    from .configs import config_class  # torch loads here, not at discovery

    return config_class(kind, target, frozenset(keys))


@rgcore.hookimpl
def rg_state_keeper(model: rgcore.Model, optimizer: rgcore.Optimizer) -> Any:
    from .keeper import WholeState

    return WholeState(model, optimizer)
