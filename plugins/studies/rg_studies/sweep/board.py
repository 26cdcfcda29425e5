"""The live table of a sweep: one row for each arm."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from rgcore.base.console import Row, make_console, make_table, note

from ..executor import Task
from .task import SweepTask


def watch(tasks: Sequence[SweepTask], updates: Iterable[tuple[set[Task], set[Task]]]) -> None:
    """`updates` gives the tasks that are active and waiting. A log gets a line for each change."""
    from rich.live import Live

    console = make_console(stderr=True)
    states = {task: task.state() for task in tasks}
    live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    unsettled: set[Task] = set()
    with live if console.is_terminal else contextlib.nullcontext():
        for active, waiting in updates:
            for task in tasks:
                was = states[task]
                if task in active:
                    now = task.state() | {"status": "running"}
                elif task in waiting:
                    now = was | {"status": "waiting"}
                else:
                    now = task.state() if task in unsettled else was
                states[task] = now
                if not console.is_terminal and now["status"] not in (was["status"], "waiting"):
                    note(f"{task.arm}, seed {task.seed}: {now['status']}")
            unsettled = active | waiting
            if console.is_terminal:
                live.update(make_table(by_arm(states.values())), refresh=True)


def by_arm(states: Iterable[Row]) -> list[dict[str, Any]]:
    arms = defaultdict(list)
    for state in states:
        arms[state["arm"]].append(state)
    rows = []
    for arm, runs in arms.items():
        counts = Counter(run["status"] for run in runs)
        losses = [run["val_loss"] for run in runs if run["status"] == "complete"]
        running = [
            f"seed {run['seed']}: {run.get('step', 0):,}/{run.get('steps') or 0:,}"
            for run in runs
            if run["status"] == "running"
        ]
        rows.append(
            {"arm": arm, "complete": f"{counts.pop('complete', 0)}/{len(runs)}"}
            | {"mean val loss": fmean(losses) if losses else None}
            | dict(counts)
            | {"running": ", ".join(running[:4])}
        )
    return rows
