"""A sweep on disk: sweep.json, and a run folder ARM/seed-N for each run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DamagedError, InputError
from ..folder.files import TEMPORARY, safe_name, write_json
from ..folder.run_folder import FORMAT_VERSION, WRITER_LOCK, RunFolder, check_version
from ..spec.structure import unstructure
from .arms import Study
from .task import Task

Record = dict[str, Any]
_OWN_NAMES = ("comparison", "slurm", "sweep.json", "rank.toml", "replicate.toml")


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / "sweep.json"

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
        return Task(arm, seed, self.path.absolute() / name / f"seed-{seed}", table or {})

    def tasks(self) -> list[Task]:
        """Every run that was ever asked for."""
        arms = self.record()["arms"]
        return [self.task(name, seed) for name, arm in arms.items() for seed in arm["seeds"]]

    def check_claim(self) -> None:
        own = (WRITER_LOCK, f".sweep.json.*{TEMPORARY}")
        others = self.path.is_file() or any(
            not any(map(file.match, own)) for file in self.path.glob("*")
        )
        if others and not self.exists():
            raise InputError(f"{self.path} exists and is not an rg sweep. Choose another --out.")

    @contextlib.contextmanager
    def claimed(self, study: Study) -> Iterator[None]:
        """Be the one process that hands out this sweep's runs, and add the study to its record."""
        with RunFolder(self.path).writing():
            old = self.record() if self.exists() else {"arms": {}, "jobs": {}}
            arms = old["arms"]
            for arm in study.arms:
                seeds = [*arms.get(arm.name, {}).get("seeds", []), *study.seeds]
                arms[arm.name] = {"seeds": list(dict.fromkeys(seeds)), "changes": arm.changes}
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
