"""TensorBoard and Weights & Biases trackers for rg."""

from importlib.util import find_spec
from typing import Literal

import attrs

import rgcore

RG_API_VERSION = (1, 2)


def _check_installed(library: str) -> None:
    """Refuse a missing library without importing it.

    It runs while the spec is read, so that `rg check` reports it too.
    """
    if find_spec(library) is None:
        rgcore.require(library, library)


@attrs.frozen
class TensorBoard:
    """An event file in the run folder. Needs the "tensorboard" extra."""

    def __attrs_post_init__(self) -> None:
        _check_installed("tensorboard")

    def build(self) -> rgcore.Tracker:
        from .event_file import EventFile

        return EventFile()


@attrs.frozen(kw_only=True)
class Wandb:
    """The Weights & Biases run that your job has open, or a new one. Needs the "wandb" extra."""

    project: str | None = rgcore.option(None, 'By default WANDB_PROJECT, or "rg".')
    entity: str | None = rgcore.option(None, "The team or user; by default W&B's choice.")
    name: str | None = rgcore.option(None, "By default WANDB_NAME, or the run folder's name.")
    group: str | None = rgcore.option(None, "By default WANDB_RUN_GROUP, or the arm of a sweep.")
    tags: tuple[str, ...] = rgcore.option((), "Labels of the run.")
    mode: Literal["online", "offline", "disabled"] | None = rgcore.option(
        None, "By default WANDB_MODE, or online."
    )
    prefix: str = rgcore.option("rg/", "Starts each name, if rg logs to your job's own W&B run.")
    own_rows: bool = rgcore.option(
        False,
        "Log to your job's own W&B run without waiting for the job to log. "
        "Leave this off if the job passes step= to wandb.log.",
    )

    def __attrs_post_init__(self) -> None:
        _check_installed("wandb")

    def build(self) -> rgcore.Tracker:
        from .wandb_run import WandbRun

        return WandbRun(self)


@rgcore.hookimpl
def rg_trackers() -> dict[str, type]:
    return {"tensorboard": TensorBoard, "wandb": Wandb}
