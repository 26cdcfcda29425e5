"""Finds the runs in some folders, and reads what a comparison needs to know of each.

Only data is read: nothing that a spec names is loaded.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from rgcore import DamagedError, InputError, Run, open_run
from rgcore.base.console import Row
from rgcore.base.files import user_path
from rgcore.seams.runs import AnalysisRecord, Manifest, is_run, recipes
from rgcore.seams.specs import flatten

from ..sweep.folder import SweepFolder, chosen_on, named_arm

UNTRAINED = "not trained by rg"  # the status of a recording or an inspection
CONTROL = "control"  # the part of a data set's identity that arms may differ in
NULL_TEST = "version of the null test"
CODE = "code of "  # before a plugin's name, in the key for its digest

# What shows that a folder was a run, although its manifest is empty or gone.
_TRACES_OF_A_RUN = ("log/metrics.jsonl", "analysis/1/settings.json")


@attrs.define(kw_only=True)
class Member:
    """A run, or the place where one should be."""

    path: Path
    status: str
    note: str = ""  # why it is left out of the figures; if it is complete, of the spectra's
    seed: int | None = None
    arm: str = ""
    sweep: Path | None = None
    family: str = ""  # the arms of one family differ in their settings alone
    chosen_on: frozenset[int] = frozenset()  # the seeds on which a qualification chose its arm
    is_named: bool = False  # by the user, and not found within a folder

    @property
    def has_ended(self) -> bool:
        return self.status in ("complete", "diverged")


@attrs.define(kw_only=True)
class Trained(Member):
    """A member that rg has trained, to any step, and whose files can be read."""

    seed: int
    run: Run
    metrics: list[Row]

    @property
    def manifest(self) -> Manifest:
        return self.run.record

    @property
    def pools_spectra(self) -> bool:
        """Whether its spectra may be averaged with those of the rest of its arm."""
        return self.status == "complete" and not self.note

    @functools.cached_property
    def analysis(self) -> AnalysisRecord:
        return self.run.analysis

    @functools.cached_property
    def recipe(self) -> dict[str, Any]:
        """What makes two runs the same experiment, apart from their seeds, data and code."""
        manifest = self.manifest
        training = {
            key: value
            for key, value in recipes.recipe(manifest.spec).items()
            if not key.startswith(("seed", "capture.", "data."))
        }
        length = {
            "steps": manifest.steps,
            "horizon": manifest.horizon,
            "steps_per_epoch": manifest.steps_per_epoch,
        }
        control = flatten(manifest.data["details"].get(CONTROL, {}), "data")
        return training | length | control | manifest.feedback

    @property
    def settings(self) -> dict[str, Any]:
        """Its recipe and its analysis, with the values that its spec has.

        The recipe holds only the part of the analysis that an intervention has read, so two equal
        specs would seem to differ there.
        """
        spec = self.manifest.spec
        feedback = self.manifest.feedback
        training = {key: value for key, value in self.recipe.items() if key not in feedback}
        analysis = flatten(recipes.deciding(spec["analysis"]), "analysis")
        return analysis | training | {"capture.dtype": recipes.captured_dtype(spec["capture"])}

    @property
    def training_code(self) -> dict[str, str]:
        """The digests of the plugins that trained it."""
        return {CODE + name: digests for name, digests in self.manifest.code.items()}

    @property
    def analysis_code(self) -> dict[str, str]:
        """The digests of the plugins that analysed it."""
        return {CODE + name: digest for name, digest in self.analysis.code.items()}

    @functools.cached_property
    def analysis_recipe(self) -> dict[str, Any]:
        """What decides the figures of its spectra."""
        settings = recipes.deciding(self.analysis.settings, ("bootstrap", "drop_largest"))
        keys = flatten(settings, "analysis")
        keys["capture.dtype"] = recipes.captured_dtype(self.manifest.spec["capture"])
        keys[NULL_TEST] = self.analysis.test
        return keys | self.analysis_code


def trained(members: Iterable[Member]) -> list[Trained]:
    return [member for member in members if isinstance(member, Trained)]


def complete(members: Iterable[Member]) -> list[Trained]:
    return [member for member in trained(members) if member.status == "complete"]


def ended(members: Iterable[Member]) -> list[Trained]:
    """The runs that are complete, or have diverged."""
    return [member for member in trained(members) if member.has_ended]


def has_finite_loss(row: Row) -> bool:
    """Whether a row of metrics has a finite validation loss. Old runs stored NaN as a blank."""
    return row["val_loss"] is not None and math.isfinite(row["val_loss"])


def find(folders: Sequence[Path]) -> list[Member]:
    """Every run in these folders, once."""
    members: dict[Path, Member] = {}
    for folder in map(user_path, folders):
        found = list(_search(folder, visited=set()))
        if not found:
            state = "holds no run or sweep" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}.")
        for member in found:
            member.is_named = member.path == folder
            members.setdefault(member.path, member)
    return list(members.values())


def _search(folder: Path, visited: set[Path]) -> Iterator[Member]:
    """Looks at any depth, but not within a run, which may hold earlier copies that were set aside.

    `visited` keeps a link from leading round in a circle.
    """
    if not folder.is_dir() or folder.resolve() in visited:
        return
    visited.add(folder.resolve())

    sweep = SweepFolder(folder)
    if sweep.exists():
        yield from _members_of(sweep)
        return

    member = _read(folder)
    if member.status != "missing":
        _look_up_arm(member)
        yield member
        return

    for child in sorted(folder.iterdir()):
        yield from _search(child, visited)


def _look_up_arm(member: Member) -> None:
    """A run that is named apart from its sweep keeps its arm's name, and the seeds that chose it.

    Its `sweep` stays unset, so that it is pooled with other runs of its recipe.
    """
    path = member.path.resolve()
    sweep = SweepFolder(path.parent.parent)
    with contextlib.suppress(DamagedError):  # the run can be compared without that record
        member.arm = sweep.arm_of(path)
        if member.arm:
            member.chosen_on = chosen_on(sweep.record()["settings"])


def _members_of(sweep: SweepFolder) -> Iterator[Member]:
    settings = sweep.record()["settings"]
    for task in sweep.tasks():
        member = _read(task.folder)
        error = task.error()
        if member.status != "complete" and error is not None:
            member.status = "failed"
            member.note = error
        member.seed = task.seed
        member.arm = task.arm
        member.sweep = sweep.path.resolve()
        member.family = named_arm(settings, task.arm)
        member.chosen_on = chosen_on(settings)
        yield member


def _read(path: Path) -> Member:
    if not is_run(path):
        if any((path / name).is_file() for name in _TRACES_OF_A_RUN):
            return Member(path=path, status="damaged", note="its manifest.json is empty or gone")
        return Member(path=path, status="missing")

    try:
        run = open_run(path).snapshot()
        metrics = run.rows("metrics")
    except DamagedError as error:
        return Member(path=path, status="damaged", note=str(error))
    if run.kind != "training":
        return Member(path=path, status=UNTRAINED)

    status, note = _status_and_note(run.record, metrics)
    seed = run.spec["seed"]
    return Trained(path=path, status=status, note=note, seed=seed, run=run, metrics=metrics)


def _status_and_note(manifest: Manifest, metrics: Sequence[Row]) -> tuple[str, str]:
    """A run counts as complete only if its metrics bear its manifest out."""
    if manifest.status != "complete":
        return manifest.status, manifest.error or f"at step {manifest.step:,}"
    if not metrics or metrics[-1]["step"] != manifest.steps:
        return "damaged", "its metrics stop short of its last step"
    for row in metrics:
        if not has_finite_loss(row):
            return "diverged", f"its validation loss is not finite at step {row['step']:,}"
    return "complete", ""
