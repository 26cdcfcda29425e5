"""A sweep on disk: sweep.json, and a run folder ARM/seed-N for each run."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from rgcore import InputError, note, safe_name
from rgcore.base.files import user_path
from rgcore.base.lease import Lease
from rgcore.base.links import refuse_links
from rgcore.seams.runs import RecordFile, recipes
from rgcore.seams.specs import unstructure

from ..arms import Study
from ..executor import JobIds
from .task import SweepTask

Record = dict[str, Any]  # sweep.json, or one of its tables

# What rg itself puts in a sweep's folder, so that no arm's folder may have these names.
_OWN_NAMES = ("comparison", "slurm", "sweep.json", "rank.toml", "replicate.toml")
CHOSEN_ON = "chosen_on"  # in [sweep.next.replicate], the seeds of a qualification's earlier stages
RANK_SEEDS = [1337, 2027, 4099]


class SweepFolder:
    """The record of a sweep, and the places of its runs."""

    def __init__(self, path: Path) -> None:
        self.path = user_path(path)
        self._file = RecordFile(self.path / "sweep.json", "rg sweep")

    def exists(self) -> bool:
        return self._file.exists()

    def record(self) -> Record:
        if not self.exists():
            raise InputError(f"{self.path} is not a sweep: it has no sweep.json from rg.")
        with self._file.reading() as record:
            return record

    def _arms(self) -> Record:
        return self.record()["arms"] if self.exists() else {}

    def _arm_folder(self, arm: str) -> Path:
        name = safe_name(arm)
        if arm.lower() in _OWN_NAMES:
            name += "%"
        return self.path / name

    def task(self, arm: str, seed: int) -> SweepTask:
        return SweepTask(arm, seed, self._arm_folder(arm) / f"seed-{seed}")

    def tasks(self) -> list[SweepTask]:
        """The runs of the spec as it was last swept."""
        tasks = []
        for name, arm in self._arms().items():
            tasks += [self.task(name, seed) for seed in arm["seeds"]]
        return tasks

    def arm_of(self, run: Path) -> str:
        """The name of the arm that a run folder belongs to. Empty if the sweep has no such arm."""
        for name in self._arms():
            if self._arm_folder(name) == run.parent:
                return name
        return ""

    def check_claim(self) -> None:
        """Refuses a folder that holds anything but a sweep, or the traces of a false start."""
        only_traces = all(self._file.is_preceded_by(file) for file in self.path.glob("*"))
        vacant = only_traces and not self.path.is_file()
        if not vacant and not self.exists():
            raise InputError(f"{self.path} exists and is not an rg sweep. Choose another --out.")

    def with_known_names(self, study: Study) -> Study:
        """An arm that the folder has under another name keeps it, so that its runs are found."""
        known = self._arms()
        names = {arm.name for arm in study.arms}
        unmatched = {name: arm["changes"] for name, arm in known.items() if name not in names}

        arms = []
        for arm in study.arms:
            changes = _without_free_keys(arm.changes)
            same = [name for name, old in unmatched.items() if _without_free_keys(old) == changes]
            if arm.point and arm.name not in known and len(same) == 1:
                del unmatched[same[0]]
                arm = attrs.evolve(arm, name=same[0])
            arms.append(arm)
        return attrs.evolve(study, arms=arms)

    @contextlib.contextmanager
    def claimed(self, study: Study, tasks: Iterable[SweepTask]) -> Iterator[JobIds]:
        """Be the one process that hands out this sweep's runs, and record the study as it is."""
        arms: Record = {arm.name: {"seeds": [], "changes": arm.changes} for arm in study.arms}
        written = [self.path / "slurm"]
        for task in tasks:
            arms[task.arm]["seeds"].append(task.seed)
            written += [task.folder, task.folder.with_suffix(".log")]
        refuse_links(self.path, written)

        with Lease(self.path).held():
            old = self.record() if self.exists() else {"arms": {}, "jobs": {}}
            gone = [name for name in old["arms"] if name not in arms]
            if gone:
                note(f"No longer in the sweep, though their runs stay on disk: {', '.join(gone)}.")

            record = {
                "base": study.base.table,
                "settings": unstructure(study.settings),
                "arms": arms,
                "jobs": old["jobs"],
            }
            self._file.write(record)
            yield JobIds(self._file.path)


def named_arm(settings: Record, arm: str) -> str:
    """Which of [sweep.arms] an arm's grid belongs to; empty if its optimizer must tell."""
    if not settings["arms"] or settings.get("stage") == "rank":  # which names each survivor
        return ""
    named = (name for name in settings["arms"] if f"{arm},".startswith(f"{name},"))
    return max(named, key=len, default=arm.partition(",")[0])  # it may have kept an earlier name


def chosen_on(settings: Record) -> frozenset[int]:
    """The seeds that chose the arms of a qualification's last stage; of another sweep, none."""
    if settings.get("stage") != "replicate":
        return frozenset()
    return frozenset(earlier_seeds(settings) or RANK_SEEDS)


def earlier_seeds(settings: Record) -> list[int]:
    """The seeds that `rg qualify` has recorded for the stages before this one."""
    seeds = settings["next"].get("replicate", {}).get(CHOSEN_ON, [])
    if not isinstance(seeds, list) or not all(isinstance(seed, int) for seed in seeds):
        raise InputError(f"sweep.next.replicate.{CHOSEN_ON} must be a list of seeds.")
    return seeds


def _without_free_keys(changes: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that a run may change and still be the same run."""
    return {key: value for key, value in changes.items() if key not in recipes.FREE_KEYS}
