"""Sends a run to Weights & Biases.

W&B's own step only goes up, and fits come late, so each table has an axis of its own. W&B cannot
forget a row, so steps that it has already are not sent again.

The tracker is in one of these states:

- Not connected. Rows wait in a queue. A recording stays so until its job has taken a step, because
  a job that calls wandb.init() after making its recorder would otherwise be handed rg's run.
- In a run of its own, which it starts and finishes. Rows are logged at once.
- In the job's run, sharing rows. A row of rg's would advance the run's step, and W&B drops what a
  job logs for an old step. So each waiting row is added to the row that the job logs next.
- In the job's run, with rows of its own: if the user asks for that, if the step cannot matter, or
  once the job is ending its run. Rows are logged at once.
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

# The name of each table's axis.
AXES = {"metrics": "step", "fits": "fit_step", "health": "health_step"}
EXIT_CODES = {"complete": 0, "interrupted": 255}  # which W&B shows as finished and killed
_STARTED_HERE: set[Any] = set()  # the open W&B runs that rg started, and so are not the job's
# By run folder, the latest tracker that waits for the end of the job's W&B run.
_JOINED: dict[Path, "WandbRun"] = {}


class WandbRun(rgcore.Tracker):
    """Queues rows, and logs them as soon as that cannot disturb the user's job."""

    takes_health = True

    def __init__(self, config: Wandb) -> None:
        self._config = config
        self._run: Any = None  # the W&B run, once it is connected
        self._is_jobs_run = False
        self._shares_rows = False
        self._prefix = ""
        self._defined: set[str] = set()  # the names whose axis W&B has been told

        # Each of these is by table.
        self._kept = dict.fromkeys(AXES, -1)  # the run folder's last step, at the last rewind
        self._sent = dict.fromkeys(AXES, -1)  # the last step that W&B has
        self._shared_row = dict.fromkeys(AXES, -1)  # the job's last row that took one of ours
        self._waiting: dict[str, deque[tuple[int, Mapping[str, float]]]] = {
            table: deque() for table in AXES
        }

    def open(self, folder: Path, spec: Mapping[str, Any], claim: Callable[[str], Path]) -> None:
        self._folder = folder
        self._spec = spec
        self._state_file = claim("wandb.json")
        self._staged = claim("wandb.partial")

        # If this run is resumed: its W&B run's "id", and the steps that were "sent".
        self._earlier: dict[str, Any] = {}
        if self._state_file.exists():
            self._earlier = json.loads(self._state_file.read_bytes())

        if spec.get("kind") != "recording":
            self._connect()

    def rewind(self, kept: Mapping[str, int]) -> Mapping[str, int]:
        self._kept |= kept
        for waiting in self._waiting.values():
            waiting.clear()
        return {table: self._sent[table] for table in kept}

    def add(self, table: str, step: int, values: Mapping[str, float]) -> None:
        # `rewind` may have been answered before we had connected, and knew what W&B holds.
        if step <= self._sent[table]:
            return
        self._waiting[table].append((step, values))

        if self._run is None:
            job_has_stepped = step > max(0, *self._kept.values())
            if not job_has_stepped:
                return
            self._connect()

        if not self._shares_rows:
            self._log_all()
        elif table != "metrics":  # not for every row, since asking for the job's step is slow
            self._log_into_jobs_row()

    def alert(self, step: int, kind: str, message: str) -> None:
        """Raise one of W&B's own alerts, unless an earlier launch has had the chance to."""
        if self._run is not None and step > self._kept["health"]:
            self._run.alert(title=f"rg: {kind}"[:64], text=message, level="WARN", wait_duration=0)

    def flush(self) -> None:
        if self._run is None:
            return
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
            if not self._is_jobs_run:
                _STARTED_HERE.discard(self._run)
                self._run.finish(exit_code=EXIT_CODES.get(status, 1))

    def _connect(self) -> None:
        """Join the job's W&B run if it has one open, and otherwise start one."""
        is_jobs_run = wandb.run is not None and wandb.run not in _STARTED_HERE
        try:
            self._run = wandb.run if is_jobs_run else self._start()
        except BaseException:
            self.rewind(self._kept)  # so that closing does not try again
            raise
        self._is_jobs_run = is_jobs_run

        if self._run.id == self._earlier.get("id"):
            self._sent = self._already_sent()
        elif is_jobs_run:  # the job's own curves start here too
            self._sent = dict(self._kept)
        if is_jobs_run:
            self._join()

        for table, waiting in self._waiting.items():
            unsent = [(step, values) for step, values in waiting if step > self._sent[table]]
            self._waiting[table] = deque(unsent)
        self._save_state()
        for axis in AXES.values():
            self._run.define_metric(self._prefix + axis, hidden=True)

    def _start(self) -> Any:
        """Start a W&B run, or resume the folder's earlier one."""
        config = self._config
        folder = self._folder.resolve()
        arm = None
        name = folder.name
        if re.fullmatch(r"seed-[0-9]+", folder.name):  # it is one run of a sweep
            arm = folder.parent.name
            name = f"{arm}/{folder.name}" if arm else name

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
        """Take a place in the job's run, and arrange to log the last rows when that run ends."""
        run = self._run
        self._prefix = self._config.prefix
        step_cannot_matter = run.disabled or run.settings.mode == "shared"
        self._shares_rows = not (self._config.own_rows or step_cannot_matter)

        predecessor = _JOINED.get(self._folder)
        if self._earlier and predecessor and predecessor._run is run:
            # The job has closed a recorder and resumed it. We are sent the rows that were left.
            self._sent = predecessor._sent
            self._shared_row = predecessor._shared_row
            predecessor.rewind(self._kept)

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
        return held or {table: int(self._earlier["sent"].get(table, -1)) for table in AXES}

    def _offline_rows(self) -> Iterator[Mapping[str, Any]]:
        """The rows in the logs of this offline run's earlier starts."""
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
        if not any(self._waiting.values()):
            return
        jobs_row = self._run.step
        for table, waiting in self._waiting.items():
            if waiting and jobs_row > self._shared_row[table]:
                self._log_oldest(table, commit=False)
                self._shared_row[table] = jobs_row

    def _log_the_rest(self) -> None:
        """Log what is left as the job ends its run, when its step no longer matters.

        This runs inside the job's own call to finish(), so it must not raise.
        """
        atexit.unregister(self._log_the_rest)
        self._shares_rows = False
        is_latest = _JOINED.get(self._folder) is self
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
        row = {_safe_name(self._prefix, name): value for name, value in values.items()}
        for name in row.keys() - self._defined:
            self._run.define_metric(name, step_metric=axis)
            self._defined.add(name)
        self._run.log(row | {axis: step}, commit=commit)
        self._sent[table] = step

    def _save_state(self) -> None:
        """Record, whole or not at all, what a resumed run needs to go on in the same W&B run."""
        if not self._run.disabled:
            self._staged.write_text(json.dumps({"id": self._run.id, "sent": self._sent}))
            self._staged.replace(self._state_file)


def _safe_name(prefix: str, name: str) -> str:
    """W&B takes * for a glob, and has names of its own, such as _step."""
    if name in AXES.values() or (prefix + name).startswith("_"):
        name = f"metrics/{name}"
    return (prefix + name).replace("*", "%2A")
