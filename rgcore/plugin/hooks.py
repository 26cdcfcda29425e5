"""Every hook that a plugin can implement. All but the last return `{name: ConfigClass}`."""

from collections.abc import Collection
from typing import Any

import click
import pluggy

API_VERSION = 1  # rises when a change breaks plugins
API_ADDITIONS = 3  # rises when the API gains something; a plugin may ask for (version, additions)

hookspec = pluggy.HookspecMarker("rgcore")
hookimpl = pluggy.HookimplMarker("rgcore")  # decorates each of a plugin's hooks


class Hooks:
    """One for each kind of component."""

    @hookspec
    def rg_datasets(self) -> dict[str, type] | None:
        """`build() -> Dataset`"""

    @hookspec
    def rg_models(self) -> dict[str, type] | None:
        """`build(data: DataInfo) -> Model`"""

    @hookspec
    def rg_optimizers(self) -> dict[str, type] | None:
        """`build(model: Model) -> Optimizer`"""

    @hookspec
    def rg_schedules(self) -> dict[str, type] | None:
        """`build(steps: int, steps_per_epoch: float) -> Schedule`"""

    @hookspec
    def rg_interventions(self) -> dict[str, type] | None:
        """`build(model: Model) -> Intervention`"""

    @hookspec
    def rg_retractions(self) -> dict[str, type] | None:
        """`build() -> Retraction`"""

    @hookspec
    def rg_sinks(self) -> dict[str, type] | None:
        """`build(folder: Path) -> Sink`"""

    @hookspec
    def rg_spectra(self) -> dict[str, type] | None:
        """`build() -> Spectrum`"""

    @hookspec
    def rg_nulls(self) -> dict[str, type] | None:
        """`build() -> Null`"""

    @hookspec
    def rg_fitters(self) -> dict[str, type] | None:
        """`build() -> Fitter`"""

    @hookspec
    def rg_metrics(self) -> dict[str, type] | None:
        """`build() -> Metric`"""

    @hookspec
    def rg_readers(self) -> dict[str, type] | None:
        """`build() -> Reader`"""

    @hookspec
    def rg_layouts(self) -> dict[str, type] | None:
        """`build() -> Layout`"""

    @hookspec
    def rg_executors(self) -> dict[str, type] | None:
        """`build(sweep: SweepInfo) -> Executor`"""

    @hookspec
    def rg_trackers(self) -> dict[str, type] | None:
        """`build() -> Tracker`"""

    @hookspec
    def rg_commands(self) -> dict[str, click.Command] | None:
        """Subcommands of `rg`."""

    @hookspec(firstresult=True)
    def rg_adapt(self, kind: str, target: Any, keys: Collection[str]) -> type | None:
        """A config class for what a spec names by its import path. `keys` are its options."""


HOOK_OF_KIND = {
    "dataset": "rg_datasets",
    "model": "rg_models",
    "optimizer": "rg_optimizers",
    "schedule": "rg_schedules",
    "intervention": "rg_interventions",
    "retraction": "rg_retractions",
    "sink": "rg_sinks",
    "spectrum": "rg_spectra",
    "null": "rg_nulls",
    "fitter": "rg_fitters",
    "metric": "rg_metrics",
    "reader": "rg_readers",
    "layout": "rg_layouts",
    "executor": "rg_executors",
    "tracker": "rg_trackers",
    "command": "rg_commands",
}
COMPONENT_KINDS = tuple(kind for kind in HOOK_OF_KIND if kind != "command")
