"""The suite for trackers."""

import random
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from ..contracts.trackers import Tracker
from ..plugin.options import Component
from .expect import expect

Point = tuple[str, int, float]  # a name, a step and a value
NAMES = {
    "metrics": ("loss", "../a b*<i>é"),
    "fits": ("weight-esd.alpha/fc1.weight", "weight-esd.alpha/../blocks/0:q"),
}
SPEC = {"seed": 1, "analysis": {"every": 2, "spectra": [{"use": "weight-esd"}]}}
STEPS = {"metrics": range(7), "fits": range(0, 7, 2)}


def check_tracker(chosen: Component, read: Callable[[Path], Iterable[Point]] | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        folder.mkdir()
        others = folder / "notes.txt"
        others.write_text("mine")
        generators = _generators()

        first = _opened(chosen, folder)
        held = first.rewind({"metrics": -1, "fits": -1})
        expect(held == {"metrics": -1, "fits": -1}, f"Of a new run, rewind() gives {held}.")
        _send(first, dict(held), upto=4)
        first.close("interrupted")

        second = _opened(chosen, folder)
        held = second.rewind({"metrics": 1, "fits": 2})
        expect(
            set(held) == set(NAMES) and all(-1 <= step <= 4 for step in held.values()),
            f"It was sent both tables up to step 4, and rewind() gives {held}.",
        )
        _send(second, dict(held), upto=6)
        second.close("complete")

        expect(_generators() == generators, "It drew from a generator that training may use.")
        expect(others.exists() and others.read_text() == "mine", "It changed a user's file.")
        expect(list(folder.parent.iterdir()) == [folder], "It wrote beside the run folder.")
        if read:
            sent = [(n, at, at / 4) for table in NAMES for n in NAMES[table] for at in STEPS[table]]
            expect(sorted(read(folder)) == sorted(sent), "A restart has lost or doubled points.")


def _opened(chosen: Component, folder: Path) -> Tracker:
    tracker: Tracker = chosen.build()
    expect(isinstance(tracker, Tracker), "build() must give an rgcore.Tracker.")
    tracker.open(folder, SPEC, folder.joinpath)
    return tracker


def _send(tracker: Tracker, held: dict[str, int], upto: int) -> None:
    """The fits come last, as they may in a run."""
    for table, names in NAMES.items():
        for step in STEPS[table]:
            if held[table] < step <= upto:
                tracker.add(table, step, dict.fromkeys(names, step / 4))
    tracker.flush()


def _generators() -> list[object]:
    return [random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()]  # noqa: NPY002
