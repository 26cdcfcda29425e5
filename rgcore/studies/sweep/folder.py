"""A sweep on disk: sweep.json, and a run folder ARM/seed-N for each run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from ...base.console import note
from ...base.errors import DamagedError, InputError
from ...base.files import TEMPORARY, safe_name, user_path, write_json
from ...base.lease import LEASE_FILE, LOCK_FILE, Lease
from ...spec.arms import Study
from ...spec.structure import unstructure
from ...store.folder import FORMAT_VERSION, check_version
from ...store.recipe import FREE_KEYS
from .task import Task

Record = dict[str, Any]
_OWN_NAMES = ("comparison", "slurm", "sweep.json", "rank.toml", "replicate.toml")


class SweepFolder:
    """The record of a sweep, and the places of its runs."""

    def __init__(self, path: Path) -> None:
        self.path = user_path(path)
        self._file = self.path / "sweep.json"

    def exists(self) -> bool:
        return self._file.is_file() and b'"tool": "rg sweep"' in self._file.read_bytes()

    def record(self) -> Record:
        if not self.exists():
            raise InputError(f"{self.path} is not a sweep: it has no sweep.json from rg.")
        try:
            record: Record = json.loads(self._file.read_bytes())
        except ValueError as error:
            raise DamagedError(f"{self._file} is damaged: {error}") from error
        check_version(record["format_version"], self.path)
        return record

    def task(self, arm: str, seed: int, table: dict[str, Any] | None = None) -> Task:
        name = safe_name(arm) + "%" * (arm.lower() in _OWN_NAMES)
        return Task(arm, seed, self.path / name / f"seed-{seed}", table or {})

    def tasks(self) -> list[Task]:
        """The runs of the spec as it was last swept."""
        arms = self.record()["arms"]
        return [self.task(name, seed) for name, arm in arms.items() for seed in arm["seeds"]]

    def check_claim(self) -> None:
        own = (LOCK_FILE, LEASE_FILE, f".sweep.json.*{TEMPORARY}")
        others = self.path.is_file() or any(
            not any(map(file.match, own)) for file in self.path.glob("*")
        )
        if others and not self.exists():
            raise InputError(f"{self.path} exists and is not an rg sweep. Choose another --out.")

    def with_known_names(self, study: Study) -> Study:
        """An arm that the folder has under another name keeps it, so that its runs are found."""
        names, known = {arm.name for arm in study.arms}, self.record()["arms"]
        unmatched = {name: arm["changes"] for name, arm in known.items() if name not in names}
        arms = []
        for arm in study.arms:
            same = [
                name
                for name, changes in (
                    unmatched if arm.point and arm.name not in known else {}
                ).items()
                if _without_free_keys(changes) == _without_free_keys(arm.changes)
            ]
            arms.append(attrs.evolve(arm, name=same[0]) if len(same) == 1 else arm)
            unmatched.pop(arms[-1].name, None)
        return attrs.evolve(study, arms=arms)

    @contextlib.contextmanager
    def claimed(self, study: Study, seeds: dict[str, list[int]]) -> Iterator[None]:
        """Be the one process that hands out this sweep's runs, and record the study as it is."""
        with Lease(self.path).held():
            old = self.record() if self.exists() else {"arms": {}, "jobs": {}}
            arms = {
                arm.name: {"seeds": seeds[arm.name], "changes": arm.changes} for arm in study.arms
            }
            if gone := [name for name in old["arms"] if name not in arms]:
                note(f"No longer in the sweep, though their runs stay on disk: {', '.join(gone)}.")
            header = {"tool": "rg sweep", "format_version": FORMAT_VERSION}
            about = {"base": study.base.table, "settings": unstructure(study.settings)}
            write_json(self._file, header | about | {"arms": arms, "jobs": old["jobs"]})
            yield

    def job_of(self, tasks: list[Task]) -> dict[Task, str]:
        """The cluster job that each of these was last given to."""
        jobs = self.record()["jobs"]
        return {task: jobs[_key(task)] for task in tasks if _key(task) in jobs}

    def note_jobs(self, jobs: dict[Task, str]) -> None:
        record = self.record()
        record["jobs"] |= {_key(task): job for task, job in jobs.items()}
        write_json(self._file, record)


def _key(task: Task) -> str:
    return f"{task.arm}/{task.seed}"


def _without_free_keys(changes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key not in FREE_KEYS}
