"""Whether a job has merely repeated the steps of a recording that was set aside.

A finished recording counts as repeated only to the last bit. An unfinished one may differ by
rounding, because a GPU does not add up its numbers in the same order twice.
"""

import filecmp
import itertools
import math
from collections.abc import Iterator
from typing import Any

from rgcore import Run
from rgcore.seams.writer import RunFolder

from .fingerprints import stored_fingerprints
from .metric_rows import Metrics, unlogged_rows

FINISHED = ("complete", "diverged")  # the statuses of a job that came to its own end
WEIGHT_TOLERANCE = 0.01  # of how far the weights have moved since the restart
LOSS_TOLERANCE = 1e-3


def repeats(new: RunFolder, old: RunFolder, shared_step: int) -> bool:
    """Whether `new` has all that `old` has. The two were one recording up to `shared_step`."""
    manifest = old.manifest()
    is_finished = manifest.status in FINISHED
    if shared_step >= manifest.step:  # the job began at or past its end, and repeated nothing
        return False
    if is_finished and not _has_reached_the_same_end(new, old, manifest.step):
        return False
    return (
        _same_weights(new, old, shared_step, exactly=is_finished)
        and _same_metrics(new, old, exactly=is_finished)
        and _same_samples(new, old)
    )


def _has_reached_the_same_end(new: RunFolder, old: RunFolder, step: int) -> bool:
    """Whether `old`'s final weights can have been repeated. It ended at `step`.

    A fingerprint covers only the analysed matrices. A job may train others alone, such as biases
    or a soft prompt, so the final weights themselves decide wherever both recordings have them.
    """
    ours = new.path / "final.safetensors"
    theirs = old.path / "final.safetensors"
    if ours.is_file() and theirs.is_file() and new.manifest().step == step:
        return filecmp.cmp(ours, theirs, shallow=False)
    return _shows_step(new, old, step)


def _shows_step(new: RunFolder, old: RunFolder, step: int) -> bool:
    """Whether there is anything to compare at that step: weights that have moved, or a loss."""
    fingerprints = stored_fingerprints(old)
    have_moved = len({each.digest for each in fingerprints.values()}) > 1
    if have_moved and step in fingerprints and step in stored_fingerprints(new):
        return True
    row = old.table("metrics").last()
    if row is None or row["step"] != step:
        return False
    return any(_is_loss(column) for column in row)


def _same_weights(new: RunFolder, old: RunFolder, shared_step: int, exactly: bool) -> bool:
    """Whether the fingerprints agree at every step that both recordings have sampled."""
    ours = stored_fingerprints(new)
    theirs = stored_fingerprints(old)
    common = sorted(ours.keys() & theirs.keys())
    if theirs and not common:
        return False

    # The sample from which the two have gone their own ways.
    shared = [step for step in ours if step <= shared_step]
    origin = max(shared) if shared else min(ours, default=0)
    for step in common:
        if ours[step].digest == theirs[step].digest:
            continue
        moved = ours[origin].distance(ours[step])
        is_close = ours[step].distance(theirs[step]) < WEIGHT_TOLERANCE * moved
        if exactly or not is_close:
            return False
    return True


def _same_metrics(new: RunFolder, old: RunFolder, exactly: bool) -> bool:
    """Whether each row of `old` is in `new`."""
    ours = _metrics(new)  # both ascend, so one pass over each is enough
    for theirs in _metrics(old):
        row = next((row for row in ours if row["step"] >= theirs["step"]), {})
        if row.get("step") != theirs["step"] or not row.keys() >= theirs.keys():
            return False
        if exactly:
            is_same = all(_is_close(row[name], theirs[name], 0) for name in theirs)
        else:  # other columns, such as timings, differ from one launch to the next
            names = [name for name in theirs if _is_loss(name)] or list(theirs)
            is_same = all(_is_close(row[name], theirs[name], LOSS_TOLERANCE) for name in names)
        if not is_same:
            return False
    return True


def _same_samples(new: RunFolder, old: RunFolder) -> bool:
    """Whether `new` has the samples and captures of `old`.

    It may lack the last step, which a job that goes further has no reason to sample.
    """
    ours = new.analysis(new.manifest().analysis)
    theirs = old.analysis(old.manifest().analysis)
    if ours.record.settings != theirs.record.settings:
        return False
    lacking = {line["step"] for line in theirs.journal} - {line["step"] for line in ours.journal}
    uncaptured = set(Run(old).captured_steps) - set(Run(new).captured_steps)
    last = old.manifest().step
    return lacking <= {last} and uncaptured <= {last}


def _metrics(run: RunFolder) -> Iterator[Metrics]:
    return itertools.chain(run.read_table("metrics"), unlogged_rows(run).values())


def _is_loss(column: str) -> bool:
    return "loss" in column.lower()


def _is_close(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        are_nan = math.isnan(one) and math.isnan(other)
        return are_nan or math.isclose(one, other, rel_tol=tolerance)
    return bool(one == other)
