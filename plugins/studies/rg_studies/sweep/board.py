"""The live table of a sweep: one row for each arm."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import attrs

from rgcore.base.console import Row, make_console, make_table, note

from ..executor import Task
from .task import Progress, SweepTask, TaskState

MAX_RUNNING_SHOWN = 4


def watch(tasks: Sequence[SweepTask], updates: Iterable[tuple[set[Task], set[Task]]]) -> None:
    """Shows the sweep until it ends. `updates` gives the tasks that are active and waiting.

    A terminal gets a live table, and a log gets a line for each change.
    """
    from rich.live import Live

    console = make_console(stderr=True)
    live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    states = {task: task.state() for task in tasks}
    unfinished: set[Task] = set()  # at the update before

    with live if console.is_terminal else contextlib.nullcontext():
        for active, waiting in updates:
            for task in tasks:
                previous = states[task]
                # Only the folders that may have changed are read again.
                if task in active:
                    states[task] = attrs.evolve(task.state(), status="running")
                elif task in waiting:
                    states[task] = attrs.evolve(previous, status="waiting")
                elif task in unfinished:
                    states[task] = task.state()

                status = states[task].status
                if not console.is_terminal and status not in (previous.status, "waiting"):
                    note(f"{task.arm}, seed {task.seed}: {status}")

            unfinished = active | waiting
            if console.is_terminal:
                live.update(make_table(by_arm(states.values())), refresh=True)


def by_arm(states: Iterable[TaskState]) -> list[Row]:
    """A row for each arm, with a count of its runs in each status."""
    arms = defaultdict(list)
    for state in states:
        arms[state.arm].append(state)
    return [_arm_row(arm, runs) for arm, runs in arms.items()]


def _arm_row(arm: str, runs: Sequence[TaskState]) -> Row:
    counts = Counter(run.status for run in runs)
    complete = counts.pop("complete", 0)

    losses = []
    running = []
    for run in runs:
        progress = run.progress or Progress()
        if run.status == "complete" and progress.val_loss is not None:
            losses.append(progress.val_loss)
        elif run.status == "running":
            running.append(f"seed {run.seed}: {progress.step:,}/{progress.steps or 0:,}")

    return {
        "arm": arm,
        "complete": f"{complete}/{len(runs)}",
        "mean final val_loss": fmean(losses) if losses else None,
        **counts,
        "running": ", ".join(running[:MAX_RUNNING_SHOWN]),
    }
