"""What rg asks of whatever carries out a sweep's runs: a cluster's scheduler, say."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs

from rgcore.base.files import write_json


class Task(Protocol):
    """One run of a sweep. It can be hashed, and pickled for any process that sees its folder."""

    @property
    def name(self) -> str:
        """Unique within the sweep, and the same each time that the sweep is run."""

    def execute(self, threads: int, slot: int = 0) -> None:
        """Start or resume it, with the process to itself. It never raises. `slot` picks a GPU."""

    def stop(self) -> None:
        """In the process that executes it: have `execute` checkpoint and return."""

    def status(self) -> str:
        """From any process: "missing" before it has begun, "interrupted" after a stop, etc."""

    def fail(self, message: str) -> None:
        """Record a failure that it could not record itself, such as a job that never began."""


@attrs.frozen(kw_only=True)
class SweepInfo:
    """What an executor is built for. Building may raise InputError, and writes nothing."""

    logs: Path  # a folder for the executor to make, if it has scripts or logs
    jobs: int | None  # the most runs at a time, if the user has set a limit
    threads: int  # the most that any run asks for
    resources: Mapping[str, Any]  # the spec's [sweep.slurm]


@attrs.frozen
class JobIds:
    """Keeps the id of each task's latest job in sweep.json, for jobs that outlive the command."""

    _file: Path

    def read(self) -> dict[str, str]:
        """By the task's name, for the whole sweep."""
        return json.loads(self._file.read_bytes())["jobs"]

    def update(self, ids: Mapping[str, str]) -> None:
        """Record these tasks' jobs, and keep those of the others."""
        record = json.loads(self._file.read_bytes())
        record["jobs"] |= ids
        write_json(self._file, record)


class Executor(ABC):
    """Has tasks executed somewhere. rg reads how they went from their folders."""

    @abstractmethod
    def run(self, tasks: Sequence[Task], job_ids: JobIds) -> Iterator[tuple[set[Task], set[Task]]]:
        """Yield those that are (active, waiting) now and then, ending with two empty sets."""
