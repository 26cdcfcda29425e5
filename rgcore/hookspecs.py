"""Every hook that a plugin can implement, apart from those of the kinds that plugins declare."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .plugin.hooks import hook_group, hookspec

if TYPE_CHECKING:
    from .contracts.training import Model, Optimizer
    from .plugin.kinds import Kind
    from .plugin.registry import Registry
    from .spec.draft import Draft
    from .spec.loading import NamedSpec
    from .spec.sections import Spec
    from .store.run import Run
    from .training.experiment import Experiment
    from .training.state import StateKeeper
    from .training.watcher import LoopWatcher
    from .writing.writer import RunWriter


@hook_group
class ComponentHooks:
    """Each returns `{name: ConfigClass}`. A config class has the `build` that is given here.

    A component that has no options needs no config class. Offer the component's own class, whose
    constructor then takes the arguments of `build`. Or offer its name, as in ".spectra:Mine", and
    that module of the plugin's package is imported only when the component is built.
    """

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
    def rg_trackers(self) -> dict[str, type] | None:
        """`build() -> Tracker`"""


@hook_group
class ExtensionHooks:
    """These add to what a spec or the command line can say."""

    @hookspec
    def rg_commands(self) -> dict[str, click.Command] | None:
        """Subcommands of `rg`."""

    @hookspec
    def rg_kinds(self) -> dict[str, Kind] | None:
        """New kinds of component, by name. Any plugin may then offer components of them."""

    @hookspec
    def rg_tables(self) -> dict[str, type] | None:
        """New top-level tables of the spec, each with the attrs class that checks it.

        A run stores such a table with its spec. It must not decide the run's weights, since it may
        differ when the run is resumed, and between runs that are pooled. A hook that is given the
        run reads the table, with its defaults filled in, as `run.spec.get(NAME)`.
        """

    @hookspec(firstresult=True)
    def rg_adapt(self, kind: str, target: Any, keys: Collection[str]) -> type | None:
        """A config class for what a spec names by its import path. `keys` are its options."""


@hook_group
class RunHooks:
    """These follow a run's life. Each is given a `Run`, and none can change its numbers."""

    @hookspec
    def rg_run_started(self, run: Run) -> None:
        """A run, recording or inspection has begun in its folder, or goes on there."""

    @hookspec
    def rg_run_finished(self, run: Run) -> None:
        """A run's tables have been written: it has ended, or been analysed or reported again.

        This is the place to derive further files, with `run.write_file`.
        """

    @hookspec
    def rg_terminal_summary(self, run: Run) -> None:
        """A command has finished with a run: print what the user should know of it."""


@hook_group
class ApplicationHooks:
    """These are between the host and rg's own applications, and may change in any release."""

    @hookspec
    def rg_defaults(self) -> dict[str, Any] | None:
        """The components that a spec gets where it names none, by dotted key."""

    @hookspec
    def rg_derived_files(self) -> list[str] | None:
        """The files that it adds to every run. A user's file of such a name stops a new run."""

    @hookspec
    def rg_temporary_run_finished(self, run: Run) -> None:
        """A run in a temporary folder has ended. It gets no page, but a script reads its tables."""

    @hookspec
    def rg_libraries(self) -> list[str] | None:
        """The distributions whose versions a run records, since they may change its results."""

    @hookspec(firstresult=True)
    def rg_choose_spec(
        self, draft: Draft, changes: Mapping[str, Any], arm: str | None, registry: Registry
    ) -> Spec | None:
        """The one `Spec` that `rg run` is to train, of a `Draft` that stands for several."""

    @hookspec(firstresult=True)
    def rg_list_specs(
        self, draft: Draft, changes: Mapping[str, Any], arm: str | None, registry: Registry
    ) -> list[NamedSpec] | None:
        """Every `NamedSpec` that a `Draft` stands for, which `rg check` then checks."""

    @hookspec(firstresult=True)
    def rg_sweep_panels(
        self,
        folders: Sequence[Path],
        kinds: Sequence[str],
        column: str | None,
        spectrum: str | None,
        across: str | None,
    ) -> list[Any] | None:
        """The plots that `rg figure` lays out for folders that hold many runs."""

    @hookspec(firstresult=True)
    def rg_loop_watcher(self, experiment: Experiment, writer: RunWriter) -> LoopWatcher | None:
        """An object that the training loop tells of every step, and that changes nothing."""

    @hookspec(firstresult=True)
    def rg_state_keeper(self, model: Model, optimizer: Optimizer) -> StateKeeper | None:
        """An object that checkpoints what these two keep outside their `state_dict()`."""
