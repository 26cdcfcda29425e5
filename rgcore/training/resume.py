"""Whether a spec may continue a stored run. Nothing here imports torch."""

from pathlib import Path

import attrs

from ..base.errors import InputError
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..plugin.training import Dataset
from ..spec.draft import Draft, flatten
from ..spec.sections import CADENCE_KEYS, AnalysisSpec, Spec
from ..spec.structure import Table, code_of, unstructure, walk
from ..store.folder import RunFolder
from ..store.manifest import BUNDLED, digest
from ..store.recipe import analysis_behind, deciding, differences, recipe

MAX_RATES_COMPARED = 10_000
# Keys of [analysis] whose default has moved since the first null test, each as (then, now).
MOVED_DEFAULTS = {
    "nulls": (
        [{"use": "rotated-update"}, {"use": "shuffled-weights"}, {"use": "shuffled-update"}],
        [{"use": "rotated-update"}, {"use": "random-signs"}],
    ),
    "null_draws": (3, "auto"),
    "fitter": ({"use": "clauset", "alpha_min": 1.01, "alpha_max": 10}, {"use": "clauset"}),
}


class ResumeCheck:
    """A run on disk, as a spec that wants to continue it sees it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        if self.manifest.horizon is None or self.manifest.steps_per_epoch is None:
            raise InputError(f"{folder.path} was not trained by rg run, so it cannot be resumed.")
        self._horizon, self._per_epoch = self.manifest.horizon, self.manifest.steps_per_epoch

    def continuation(self, spec: Spec, changed_code: bool) -> Spec:
        """The spec to go on with, or a refusal. `changed_code` lets edited plugins pass."""
        self._check_recipe(spec)
        spec = self._with_horizon(spec)
        if not changed_code:
            self._check_code(spec)
        steps, reached = spec.train.last_step(self._per_epoch), self.manifest.step
        if steps != self.manifest.steps and steps <= reached:
            raise InputError(
                f"{self.folder.path} has reached step {reached}; train.max_steps must be later."
            )
        return spec

    def has_ended(self, spec: Spec) -> bool:
        """Whether this spec leaves nothing to train."""
        status, steps = self.manifest.status, spec.train.last_step(self._per_epoch)
        return status == "diverged" or (status == "complete" and self.manifest.steps == steps)

    def check_identity(self, part: str, now: Table) -> None:
        """Of the "data" or the "model"."""
        if (was := getattr(self.manifest, part))["identity"] != now["identity"]:
            changes = "\n".join(differences(flatten(was, part), flatten(now, part)))
            raise InputError(
                f"The {part} is not what {self.folder.path} was started with:\n{changes}"
            )

    def merged_analysis(self, spec: Spec) -> Table:
        """What `rg analyze` has changed stays, unless the spec has changed that key too."""
        current, asked = self.manifest.spec["analysis"], unstructure(spec.analysis)
        before = self.manifest.launch_analysis or asked
        changed = {key for key in before | asked if before.get(key) != asked.get(key)}
        if self.folder.analysis(self.manifest.analysis).record.test == 1:  # the spec is as it was
            changed -= {k for k, pair in MOVED_DEFAULTS.items() if (before[k], asked[k]) == pair}
        cadence = set(CADENCE_KEYS)
        changed |= {"device", *(cadence if changed & cadence else ())}
        kept = {key: value for key, value in current.items() if key not in changed}
        return kept | {key: value for key, value in asked.items() if key in changed}

    def pending_analysis(self, spec: Spec, registry: Registry) -> AnalysisSpec | None:
        """For an ended run: the analysis that this spec asks for, unless it is there already."""
        table = unstructure(spec.for_analysis()) | {"analysis": self.merged_analysis(spec)}
        wanted = Draft(table, str(self.folder.path)).check(AnalysisSpec, registry)
        return None if self.has_analysis(wanted) else wanted

    def has_analysis(self, spec: AnalysisSpec) -> bool:
        record = self.folder.analysis(self.manifest.analysis).record
        same = record.settings == deciding(unstructure(spec.analysis))
        return same and not record.edited(code_of(spec.analysis))

    def _with_horizon(self, spec: Spec) -> Spec:
        """With no horizon given, a new `max_steps` must not rewrite the rates already used."""
        train, per_epoch, was = spec.train, self._per_epoch, self._horizon
        stored = f"{self.folder.path} has a horizon of {was:,} steps"
        if (now := train.horizon(per_epoch)) == was:
            return spec
        if train.steps or train.epochs:
            raise InputError(f"{stored}, and train.steps or train.epochs now gives {now:,}.")
        if (one_epoch := attrs.evolve(train, epochs=1.0)).horizon(per_epoch) == was:
            return attrs.evolve(spec, train=one_epoch)  # it began with that default, and keeps it
        old, new = (spec.schedule.build(steps, per_epoch) for steps in (was, now))
        done = min(self.manifest.step, now)
        updates = range(done - 1, -1, -1 - done // MAX_RATES_COMPARED)
        if any(old(update, 1.0, 0.1) != new(update, 1.0, 0.1) for update in updates):
            raise InputError(
                f"{stored}, and one of {now:,} would have given other rates. "
                f"Add train.steps = {was} to go on at the last rate."
            )
        return spec

    def _check_recipe(self, spec: Spec) -> None:
        manifest, table = self.manifest, unstructure(spec)
        was = recipe(manifest.spec) | manifest.feedback
        now = recipe(table) | analysis_behind(table, manifest.spectra_read)
        # Data may move: its identity is checked once it is loaded.
        paths = {key for key, value in walk(spec.data, "data") if _holds_paths(value)}
        was, now = ({k: v for k, v in each.items() if k not in paths} for each in (was, now))
        if changes := "\n".join(differences(was, now)):
            free = "the analysis" + " that no intervention reads" * bool(manifest.feedback)
            raise InputError(
                f"{self.folder.path} was started with another recipe:\n{changes}\n"
                f"A resume may change only train.max_steps, the device, the threads and {free}."
            )

    def _check_code(self, spec: Spec) -> None:
        """What is bundled with rg gives the same numbers in every release, whatever its source."""
        launch = self.manifest.launch
        was = dict.fromkeys(launch.bundled, BUNDLED) | launch.own_code
        parts = _training_components(spec, self.manifest.spectra_read)
        now = {part.plugin: BUNDLED for part in parts if not part.code} | code_of(*parts)
        changed = [name for name in now if name in was and was[name] != now[name]]
        # A bundled plugin of 0.3.0 has a digest, which an unedited copy of it still matches.
        changed = [name for name in changed if launch.code.get(name) != now[name]]
        if changed:
            changes = "\n".join(
                f"  {name}: was {was[name]}, is now {now[name]}" for name in changed
            )
            raise InputError(
                f"A plugin's code has changed since {self.folder.path} was trained:\n{changes}\n"
                "Train afresh; or pass --allow-changed-code if the change leaves the numbers alone."
            )


def training_code(spec: Spec, spectra_read: list[str]) -> dict[str, str]:
    """A digest of each plugin whose code decides the weights, unless it is bundled with rg."""
    return code_of(*_training_components(spec, spectra_read))


def _training_components(spec: Spec, spectra_read: list[str]) -> list[Component]:
    """With those that they hold, such as an intervention's retraction."""
    parts = [spec.data, spec.model, spec.optimizer, spec.schedule, *spec.interventions]
    read = [each for each in spec.analysis.spectra if each.label in spectra_read]
    if read:
        parts += [*read, spec.analysis.fitter]
    return [value for part in parts for _, value in walk(part) if isinstance(value, Component)]


def data_record(spec: Spec, dataset: Dataset) -> Table:
    """Loads the data set, and says what it is."""
    details = dataset.load()
    return {"use": spec.data.use, "identity": digest(details), "details": details}


def _holds_paths(value: object) -> bool:
    return any(isinstance(x, Path) for x in (value if isinstance(value, tuple) else (value,)))
