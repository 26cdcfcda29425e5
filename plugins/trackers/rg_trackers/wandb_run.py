"""Sends a run to Weights & Biases.

W&B's own step only goes up, and fits come late, so each table has an axis of its own. W&B cannot
forget a row, so steps that it has already are not sent again.
"""

import atexit
import glob
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk.wandb_run import TeardownHook, TeardownStage

import rgcore

from . import Wandb
from .offline_log import history

AXES = {"metrics": "step", "fits": "fit_step"}
EXIT_CODES = {"complete": 0, "interrupted": 255}  # which W&B shows as finished and killed
_STARTED_HERE: set[Any] = set()  # W&B runs that are open
_JOINED: dict[Path, "WandbRun"] = {}  # by run folder: who waits for the end of the job's W&B run


class WandbRun(rgcore.Tracker):
    """Queues rows, and logs them as soon as that cannot disturb the user's job."""

    def __init__(self, config: Wandb) -> None:
        self._config = config
        self._run: Any = None
        self._prefix, self._is_jobs, self._shares_rows = "", False, False
        self._kept = dict.fromkeys(AXES, -1)  # by the folder, at the last rewind
        self._sent = dict.fromkeys(AXES, -1)
        self._waiting: dict[str, deque[tuple[int, Mapping[str, float]]]] = {
            table: deque() for table in AXES
        }
        self._shared_row = dict.fromkeys(AXES, -1)  # the job's last row that took one of ours
        self._defined: set[str] = set()

    def open(self, folder: Path, spec: Mapping[str, Any], claim: Callable[[str], Path]) -> None:
        self._folder, self._spec, self._state_file = folder, spec, claim("wandb.json")
        self._staged = claim("wandb.partial")
        exists = self._state_file.exists()
        self._earlier: dict[str, Any] = json.loads(self._state_file.read_bytes()) if exists else {}
        # A job may call wandb.init() after it has made its recorder, and would be handed our run.
        # So that waits until the job has taken a step.
        if spec.get("kind") != "recording":
            self._connect()

    def rewind(self, kept: Mapping[str, int]) -> Mapping[str, int]:
        self._kept = dict(kept)
        for waiting in self._waiting.values():
            waiting.clear()
        return dict(self._sent)

    def add(self, table: str, step: int, values: Mapping[str, float]) -> None:
        # `rewind` may have been answered before we had connected, and knew what W&B holds.
        if step <= self._sent[table]:
            return
        self._waiting[table].append((step, values))
        if self._run is None and step > max(0, *self._kept.values()):
            self._connect()
        if self._run is not None and not self._shares_rows:
            self._log_all()
        elif self._run is not None and table == "fits":  # asking for the job's step takes a while
            self._log_into_jobs_row()

    def flush(self) -> None:
        if self._run is not None:
            if self._shares_rows:
                self._log_into_jobs_row()
            self._save_state()

    def close(self, status: str) -> None:
        if self._run is None:
            if not any(self._waiting.values()):
                return
            self._connect()
        try:
            if not self._shares_rows:
                self._log_all()
            self.flush()
        finally:
            if not self._is_jobs:
                _STARTED_HERE.discard(self._run)
                self._run.finish(exit_code=EXIT_CODES.get(status, 1))

    def _connect(self) -> None:
        try:
            jobs = wandb.run if wandb.run is not None and wandb.run not in _STARTED_HERE else None
            self._run, self._is_jobs = jobs or self._start(), jobs is not None
        except BaseException:
            self.rewind(self._kept)  # so that closing does not try again
            raise
        if self._run.id == self._earlier.get("id"):
            self._sent = self._already_sent()
        elif self._is_jobs:  # its own curves start here too
            self._sent = dict(self._kept)
        if self._is_jobs:
            self._join()
        for table, waiting in self._waiting.items():
            self._waiting[table] = deque(row for row in waiting if row[0] > self._sent[table])
        self._save_state()
        for axis in AXES.values():
            self._run.define_metric(self._prefix + axis, hidden=True)

    def _start(self) -> Any:
        config, folder = self._config, self._folder.resolve()
        arm = folder.parent.name if re.fullmatch(r"seed-[0-9]+", folder.name) else None
        name = f"{arm}/{folder.name}" if arm else folder.name
        run = wandb.init(
            id=self._earlier.get("id"),
            resume="allow" if self._earlier else None,
            project=config.project or os.environ.get("WANDB_PROJECT") or "rg",
            entity=config.entity,
            name=config.name or os.environ.get("WANDB_NAME") or name,
            group=config.group or os.environ.get("WANDB_RUN_GROUP") or arm,
            tags=config.tags or None,
            mode=config.mode,
            config=dict(self._spec),
            reinit="create_new" if _STARTED_HERE else None,
            settings=wandb.Settings(console="off"),  # it would wrap the job's standard output
        )
        _STARTED_HERE.add(run)
        return run

    def _join(self) -> None:
        """A row of ours would advance the step, and W&B drops what a job logs for an old one."""
        run, self._prefix = self._run, self._config.prefix
        self._shares_rows = not (
            self._config.own_rows or run.disabled or run.settings.mode == "shared"
        )
        if self._earlier and (before := _JOINED.get(self._folder)) and before._run is run:
            # The job has closed a recorder and resumed it. We are sent the rows that were left.
            self._sent, self._shared_row = before._sent, before._shared_row
            before.rewind(self._kept)
        if self._shares_rows:
            _JOINED[self._folder] = self
            run._teardown_hooks.append(TeardownHook(self._log_the_rest, TeardownStage.EARLY))
            atexit.register(self._log_the_rest)  # for a job that never calls finish()

    def _already_sent(self) -> dict[str, int]:
        """What W&B itself holds, if that can be seen: a kill may have lost rows on their way."""
        run = self._run
        rows = self._offline_rows() if run.offline else [dict(run.summary)]
        held: dict[str, int] = {}
        for row in rows:
            for table, axis in AXES.items():
                held[table] = max(held.get(table, -1), int(row.get(self._prefix + axis, -1)))
        return held or {table: int(self._earlier["sent"][table]) for table in AXES}

    def _offline_rows(self) -> Iterator[Mapping[str, Any]]:
        current = Path(self._run.settings.sync_file)
        for file in current.parents[1].glob(f"offline-run-*/{glob.escape(current.name)}"):
            if file != current:
                yield {}  # even an empty log shows what was sent
                yield from history(file)

    def _log_all(self) -> None:
        for table, waiting in self._waiting.items():
            while waiting:
                self._log_oldest(table, commit=True)

    def _log_into_jobs_row(self) -> None:
        """The job's next row has room for one row of each table."""
        if any(self._waiting.values()):
            row = self._run.step
            for table, waiting in self._waiting.items():
                if waiting and row > self._shared_row[table]:
                    self._log_oldest(table, commit=False)
                    self._shared_row[table] = row

    def _log_the_rest(self) -> None:
        """The job is ending its run, so its step no longer matters. This is the job's own call."""
        atexit.unregister(self._log_the_rest)
        self._shares_rows, is_latest = False, _JOINED.get(self._folder) is self
        try:
            if any(self._waiting.values()):
                self._run.log({}, commit=True)  # the job's last row may hold one of ours
                self._log_all()
                if is_latest and self._state_file.exists():  # the folder may be gone by now
                    self._save_state()
        except Exception as error:
            rgcore.note(f"Warning: the last rows of {self._folder} did not reach W&B: {error}")

    def _log_oldest(self, table: str, commit: bool) -> None:
        step, values = self._waiting[table].popleft()
        axis = self._prefix + AXES[table]
        row = {_plain(self._prefix, name): value for name, value in values.items()}
        for name in row.keys() - self._defined:
            self._run.define_metric(name, step_metric=axis)
            self._defined.add(name)
        self._run.log(row | {axis: step}, commit=commit)
        self._sent[table] = step

    def _save_state(self) -> None:
        if not self._run.disabled:
            self._staged.write_text(json.dumps({"id": self._run.id, "sent": self._sent}))
            self._staged.replace(self._state_file)


def _plain(prefix: str, name: str) -> str:
    """W&B takes * for a glob, and has names of its own, such as _step."""
    is_taken = name in AXES.values() or (prefix + name).startswith("_")
    return (prefix + "metrics/" * is_taken + name).replace("*", "%2A")
