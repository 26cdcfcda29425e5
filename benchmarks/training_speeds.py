"""Training under rg and in the baselines' loops, each in a process of its own.

Every side is timed over the same steps after the same warm-up, so no speed includes compiling.
rg's peak memory includes evaluating and saving, and a compiled loop's includes the compiler.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import RG, ROOT, TRAINING_STEPS, WARM_UP_STEPS, process, settings

import rgcore


class Speed(NamedTuple):
    tokens_a_second: float
    megabytes: float


def of_baseline(*arguments: object) -> Speed:
    """The arguments are those of training_loops.py."""
    finished = process(sys.executable, ROOT / "benchmarks" / "training_loops.py", *arguments)
    return Speed(float(finished.output.splitlines()[-1]), finished.megabytes)


def of_rg(spec: Path, changes: dict, tokens_in_a_step: int) -> Speed:
    """A whole `rg run`. Each evaluation notes the seconds that training has taken so far."""
    steps = {"train.steps": TRAINING_STEPS, "train.eval_every": WARM_UP_STEPS}
    with tempfile.TemporaryDirectory() as out:
        os.sync()  # so that it does not pay for an earlier command's writes
        finished = process(*RG, "run", spec, "--out", out, *settings(changes | steps))
        clock = {row["step"]: row["seconds"] for row in rgcore.open_run(out).rows("timing")}
    tokens = (TRAINING_STEPS - WARM_UP_STEPS) * tokens_in_a_step
    return Speed(tokens / (clock[TRAINING_STEPS] - clock[WARM_UP_STEPS]), finished.megabytes)


def side_by_side(job: str, loops: dict[str, Callable[[], Speed]], repeat: int) -> list[dict]:
    """A row for each loop, one of which is "rg". The loops take turns."""
    rounds = {name: [] for name in loops}
    for _ in range(repeat):
        for name, loop in loops.items():
            rounds[name].append(loop())
    speeds = {name: median(run.tokens_a_second for run in runs) for name, runs in rounds.items()}

    rows = []
    for name, runs in rounds.items():
        rows.append(
            {
                "job": job,
                "loop": name,
                "tokens a second": round(speeds[name]),
                "rg is faster by": "" if name == "rg" else f"{speeds['rg'] / speeds[name]:.2f}x",
                "peak MB": round(median(run.megabytes for run in runs)),
            }
        )
    return rows
