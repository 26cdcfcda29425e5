"""The suite for executors."""

import tempfile
import time
from pathlib import Path

import attrs

from rgcore import Component
from rgcore.base.files import write_json
from rgcore.testing.expect import expect

from .executor import JobIds, SweepInfo


@attrs.frozen
class _Errand:
    """A task that only notes its start and end, in a diary that all of them share."""

    name: str
    diary: Path

    def execute(self, threads: int, slot: int = 0) -> None:
        self._note("start")
        time.sleep(0.1)
        self._note("end")

    def stop(self) -> None:
        pass

    def status(self) -> str:
        return "complete" if f"end {self.name}" in self.diary.read_text() else "missing"

    def fail(self, message: str) -> None:
        self._note(f"failure ({message}) of")

    def _note(self, event: str) -> None:
        with self.diary.open("a") as diary:
            diary.write(f"{event} {self.name}\n")


def check_executor(chosen: Component, folder: Path | None = None) -> None:
    """Runs two tasks with jobs=1, and checks what the executor did and yielded."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        sweep = Path(scratch).absolute()
        executor = chosen.build(SweepInfo(logs=sweep / "logs", jobs=1, threads=1, resources={}))
        expect(not any(sweep.iterdir()), "Building it wrote something.")

        write_json(sweep / "sweep.json", {"jobs": {}})
        diary = sweep / "diary"
        diary.touch()
        tasks = {_Errand(f"arm/{seed}", diary) for seed in (1, 2)}
        updates = list(executor.run(list(tasks), JobIds(sweep / "sweep.json")))
        events = diary.read_text().splitlines()

    expected = [f"{event} {task.name}" for task in tasks for event in ("start", "end")]
    expect(sorted(events) == sorted(expected), f"Each task must run once, to its end: {events}.")
    expect(events[1].startswith("end"), "With jobs=1, two tasks ran at once.")
    for active, waiting in updates:
        expect(active | waiting <= tasks, "It yielded something other than its tasks.")
    expect(updates and not any(updates[-1]), "The last thing it yields must be two empty sets.")
