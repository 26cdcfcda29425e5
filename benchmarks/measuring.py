"""What the benchmarks share: running commands, timing calls, and reporting ratios."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BASELINE = ROOT / "benchmarks" / "baseline"
# Without the cwd on its path, where a stale rgcore.egg-info would hide the installed plugins.
PYTHON = [sys.executable, "-P"]
RG = [*PYTHON, "-m", "rgcore"]
sys.path.append(str(BASELINE))
ENVIRONMENT = dict(os.environ)  # before rg tunes it: a baseline's process gets the defaults
# Every training loop takes this many steps, and is timed over those that follow the warm-up.
TRAINING_STEPS = 12
WARM_UP_STEPS = 3

# A child's peak memory starts from its parent's, so a small process does the measuring.
_WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[2:]).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
open(sys.argv[1], "w").write(f"{time.perf_counter() - start} {peak}")
sys.exit(status)
"""


class Finished(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def process(*command) -> Finished:
    with tempfile.NamedTemporaryFile("r") as figures:
        watched = [sys.executable, "-c", _WATCHER, figures.name, *map(str, command)]
        done = subprocess.run(watched, capture_output=True, text=True, cwd=ROOT, env=ENVIRONMENT)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-2000:]}")
        seconds, peak = map(float, figures.read().split())
    return Finished(seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024), done.stdout)


def settings(changes: dict) -> list[str]:
    return [part for key, value in changes.items() for part in ("--set", f"{key}={value}")]


def rg_run(spec: str, changes: dict) -> tuple[Finished, dict]:
    """A whole `rg run` in its own process, and the time of each phase."""
    with tempfile.TemporaryDirectory() as out:
        os.sync()  # so that it does not pay for an earlier command's writes
        finished = process(*RG, "run", f"specs/{spec}.toml", "--out", out, *settings(changes))
        return finished, json.loads(Path(out, "manifest.json").read_text())["seconds"]


def median_seconds(*calls, repeat: int = 1) -> list[float]:
    """The calls take turns, so that a slow spell of the machine hits them alike."""
    times = [[] for _ in calls]
    for _ in range(repeat):
        for call, spent in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            spent.append(time.perf_counter() - start)
    return [statistics.median(spent) for spent in times]


def versus(what: str, theirs: float, ours: float, unit: str = "s", target: str = "") -> dict:
    ratio = ours / theirs if unit.endswith("/s") else theirs / ours
    return alone(what, ours, unit, target) | {"baseline": theirs, "ratio": f"{ratio:.2f}x"}


def alone(what: str, ours: float, unit: str = "s", target: str = "") -> dict:
    return {"what": what, "unit": unit, "baseline": None, "rg": ours, "ratio": "", "target": target}
