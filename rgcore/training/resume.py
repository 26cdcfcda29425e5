"""Whether a spec may continue a stored run. Nothing here imports torch, so a refusal is quick."""

from pathlib import Path
from typing import Literal

import attrs

from ..base.errors import InputError
from ..contracts.training import Dataset
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.draft import Draft, flatten
from ..spec.sections import CADENCE_KEYS, AnalysisSpec, Spec
from ..spec.structure import Table, code_of, unstructure, walk
from ..store.folder import RunFolder
from ..store.manifest import BUNDLED, digest
from ..store.recipe import analysis_behind, deciding, differences, recipe

MAX_RATES_COMPARED = 10_000
_NULL_TEST_KEYS = ("nulls", "null_draws", "fitter")  # of [analysis]


class ResumeCheck:
    """Compares a run on disk with a spec that wants to continue it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.manifest = folder.manifest()
        if self.manifest.horizon is None or self.manifest.steps_per_epoch is None:
            raise InputError(f"{folder.path} was not trained by rg run, so it cannot be resumed.")
        self._horizon = self.manifest.horizon
        self._steps_per_epoch = self.manifest.steps_per_epoch

    @classmethod
    def if_resuming(cls, folder: RunFolder, resume: bool) -> "ResumeCheck | None":
        """None unless the user has asked to resume, and the folder holds a run."""
        if resume and folder.exists():
            return cls(folder)
        return None

    def continuation(self, spec: Spec, changed_code: bool) -> Spec:
        """The spec to go on with, or a refusal. `changed_code` lets edited plugins pass."""
        self._check_recipe(spec)
        spec = self._with_horizon(spec)
        if not changed_code:
            self._check_code(spec)

        last_step = spec.train.last_step(self._steps_per_epoch)
        reached = self.manifest.step
        if last_step != self.manifest.steps and last_step <= reached:
            raise InputError(
                f"{self.folder.path} has reached step {reached}; train.max_steps must be later."
            )
        return spec

    def has_ended(self, spec: Spec) -> bool:
        """Whether this spec leaves nothing to train."""
        if self.manifest.status == "diverged":
            return True
        last_step = spec.train.last_step(self._steps_per_epoch)
        return self.manifest.status == "complete" and self.manifest.steps == last_step

    def has_checkpoint(self) -> bool:
        """False if the run stopped before its first checkpoint. Raises if one has been lost."""
        folder = self.folder
        if folder.checkpoint.exists() and not folder.ledger.foreign([folder.checkpoint.name]):
            return True
        step = self.manifest.step
        if step > 0:
            raise InputError(
                f"{folder.checkpoint} is gone, so the run cannot go on from step {step}. "
                "Restore it; or, to train from step 0, pass --overwrite or move the run away."
            )
        return False

    def check_identity(self, part: Literal["data", "model"], now: Table) -> None:
        """Refuse data or a model other than the run was started with."""
        was = getattr(self.manifest, part)
        if was["identity"] != now["identity"]:
            changes = "\n".join(differences(flatten(was, part), flatten(now, part)))
            raise InputError(
                f"The {part} is not what {self.folder.path} was started with:\n{changes}"
            )

    # The analysis, which a resume may change.

    def with_added_fits(self, spec: Spec) -> Spec:
        """The spec, with any bootstrap or trimmed fit that `rg analyze` has added to the run."""
        merged = self._merged_analysis(unstructure(spec.analysis))
        analysis = attrs.evolve(
            spec.analysis, bootstrap=merged["bootstrap"], drop_largest=merged["drop_largest"]
        )
        return attrs.evolve(spec, analysis=analysis)

    def pending_analysis(self, spec: Spec, registry: Registry) -> AnalysisSpec | None:
        """For an ended run: the analysis that this spec asks for, unless it is there already."""
        asked = unstructure(spec.analysis)
        if self.folder.analysis(self.manifest.analysis).record.test == 1:
            asked = self._with_own_null_test(asked, registry)

        table = unstructure(spec.for_analysis()) | {"analysis": self._merged_analysis(asked)}
        wanted = Draft(table, str(self.folder.path)).check(AnalysisSpec, registry)
        return None if self.has_analysis(wanted) else wanted

    def has_analysis(self, spec: AnalysisSpec) -> bool:
        """Whether the run's analysis was made with these settings, and with this code."""
        record = self.folder.analysis(self.manifest.analysis).record
        same_settings = record.settings == deciding(unstructure(spec.analysis))
        return same_settings and not record.edited(code_of(spec.analysis))

    def _merged_analysis(self, asked: Table) -> Table:
        """The run's current [analysis], with the keys that the spec has changed since its launch.

        So what `rg analyze` has changed stays, unless the spec has changed the same key.
        """
        current = self.manifest.spec["analysis"]
        at_launch = self.manifest.launch_analysis or asked
        changed = {key for key in at_launch | asked if at_launch.get(key) != asked.get(key)}
        changed.add("device")
        if not changed.isdisjoint(CADENCE_KEYS):  # they exclude one another
            changed.update(CADENCE_KEYS)

        kept = {key: value for key, value in current.items() if key not in changed}
        return kept | {key: value for key, value in asked.items() if key in changed}

    def _with_own_null_test(self, asked: Table, registry: Registry) -> Table:
        """Where a spec leaves the null test at its defaults, take the stored run's own settings.

        This is for a run of an earlier test. Its defaults were others, so a spec that nobody has
        edited would seem to ask for a new analysis.
        """
        default_spec = Draft({"capture": "none"}, "").check(AnalysisSpec, registry)
        defaults = unstructure(default_spec.analysis)
        at_launch = self.manifest.launch_analysis or asked
        own = {key: at_launch[key] for key in _NULL_TEST_KEYS if asked[key] == defaults[key]}
        return asked | own

    # What decides the weights, which a resume may not change.

    def _with_horizon(self, spec: Spec) -> Spec:
        """With no horizon given, a new `max_steps` must not rewrite the rates already used."""
        train = spec.train
        was = self._horizon
        now = train.horizon(self._steps_per_epoch)
        if now == was:
            return spec

        stored = f"{self.folder.path} has a horizon of {was:,} steps"
        if train.steps or train.epochs:
            raise InputError(f"{stored}, and train.steps or train.epochs now gives {now:,}.")

        one_epoch = attrs.evolve(train, epochs=1.0)
        if one_epoch.horizon(self._steps_per_epoch) == was:
            return attrs.evolve(spec, train=one_epoch)  # it began with that default, and keeps it

        if not self._gives_same_rates(spec, now):
            raise InputError(
                f"{stored}, and one of {now:,} would have given other rates. "
                f"Add train.steps = {was} to go on at the last rate."
            )
        return spec

    def _gives_same_rates(self, spec: Spec, new_horizon: int) -> bool:
        """Whether the steps so far would have had their rates under the new horizon too."""
        old = spec.schedule.build(self._horizon, self._steps_per_epoch)
        new = spec.schedule.build(new_horizon, self._steps_per_epoch)
        done = min(self.manifest.step, new_horizon)
        stride = 1 + done // MAX_RATES_COMPARED
        updates = range(done - 1, -1, -stride)
        return all(old(update, 1.0, 0.1) == new(update, 1.0, 0.1) for update in updates)

    def _check_recipe(self, spec: Spec) -> None:
        manifest = self.manifest
        table = unstructure(spec)
        was = recipe(manifest.spec) | manifest.feedback
        now = recipe(table) | analysis_behind(table, manifest.spectra_read)

        # Data may move: its identity is checked once it is loaded.
        for key, value in walk(spec.data, "data"):
            if _holds_paths(value):
                was.pop(key, None)
                now.pop(key, None)

        changes = "\n".join(differences(was, now))
        if changes:
            free = "the analysis"
            if manifest.feedback:
                free += " that no intervention reads"
            raise InputError(
                f"{self.folder.path} was started with another recipe:\n{changes}\n"
                f"A resume may change only train.max_steps, the device, the threads and {free}."
            )

    def _check_code(self, spec: Spec) -> None:
        """Refuse edited plugins. Those bundled with rg give the same numbers in every release."""
        launch = self.manifest.launch
        was = dict.fromkeys(launch.bundled, BUNDLED) | launch.own_code
        components = _training_components(spec, self.manifest.spectra_read)
        now = {each.plugin: BUNDLED for each in components if not each.code}
        now |= code_of(*components)

        lines = []
        for name, code in now.items():
            # Release 0.3.0 stored digests of bundled plugins, which an unedited copy still matches.
            if name in was and code not in (was[name], launch.code.get(name)):
                lines.append(f"  {name}: was {was[name]}, is now {code}")
        if lines:
            changes = "\n".join(lines)
            raise InputError(
                f"A plugin's code has changed since {self.folder.path} was trained:\n{changes}\n"
                "Train afresh; or pass --allow-changed-code if the change leaves the numbers alone."
            )


def training_code(spec: Spec, spectra_read: list[str]) -> dict[str, str]:
    """A digest of each plugin whose code decides the weights, unless it is bundled with rg."""
    return code_of(*_training_components(spec, spectra_read))


def data_record(spec: Spec, dataset: Dataset) -> Table:
    """Load the data set, and describe it for the manifest."""
    details = dataset.load()
    return {"use": spec.data.use, "identity": digest(details), "details": details}


def _training_components(spec: Spec, spectra_read: list[str]) -> list[Component]:
    """The components that decide the weights, with those they hold, such as a retraction."""
    outer = [spec.data, spec.model, spec.optimizer, spec.schedule, *spec.interventions]
    spectra = [each for each in spec.analysis.spectra if each.label in spectra_read]
    if spectra:
        outer += [*spectra, spec.analysis.fitter]

    components: list[Component] = []
    for component in outer:
        components.extend(value for _, value in walk(component) if isinstance(value, Component))
    return components


def _holds_paths(value: object) -> bool:
    if isinstance(value, tuple):
        return any(isinstance(member, Path) for member in value)
    return isinstance(value, Path)
