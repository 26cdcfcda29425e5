"""The evaluations on which runs can be compared fairly.

The lowest of a hundred noisy losses is lower than the lowest of two, and a run that is looked at
more often is caught under a target sooner. So all runs are scored on equally many evaluations.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rgcore.base.console import Row

from ..members import Member, Trained, complete, has_finite_loss


class SharedEvaluations:
    """Runs of one length are scored on the steps that they all evaluated.

    Runs of different lengths, as with different batch sizes, have no steps in common. The length
    with the fewest evaluations then sets the fractions of a run at which all are scored.
    """

    def __init__(self, arms: Mapping[str, Sequence[Member]]) -> None:
        self._runs = [run for members in arms.values() for run in complete(members)]
        self._steps: dict[int, set[int]] = {}  # by the length of the runs
        for run in self._runs:
            own = {row["step"] for row in _evaluated(run)}
            length = run.recipe["steps"]
            self._steps[length] = self._steps.get(length, own) & own
        if len(self._steps) > 1:
            self._steps = _thinned(self._steps)

    def of(self, run: Trained) -> list[Row]:
        """The rows of its metrics on which a run is scored."""
        rows = _evaluated(run)
        steps = self._steps.get(run.recipe["steps"])
        if steps is None:  # every run of its length has diverged
            return rows
        return [row for row in rows if row["step"] in steps]

    def caveat(self) -> str:
        """Empty unless some evaluations have been left out."""
        if all(len(self.of(run)) == len(_evaluated(run)) for run in self._runs):
            return ""
        count = min(map(len, self._steps.values()))
        return (
            "The runs were evaluated at different steps, so each is scored only on the "
            f"{count} evaluations that all of them share."
        )


def unequal_lengths(arms: Mapping[str, Sequence[Trained]]) -> str:
    """How long the arms trained, in words. It is empty if that is the same in steps or epochs."""
    arms_by_steps = defaultdict(list)
    # A length in epochs is rounded up to a whole step, so each arm stands for a range of epochs.
    fewest_epochs = []
    most_epochs = []
    for name, runs in arms.items():
        steps = runs[0].recipe["steps"]
        steps_per_epoch = runs[0].recipe["steps_per_epoch"]
        arms_by_steps[steps].append(name)
        fewest_epochs.append((steps - 1) / steps_per_epoch)
        most_epochs.append(steps / steps_per_epoch)
    if len(arms_by_steps) < 2 or max(fewest_epochs) < min(most_epochs):
        return ""

    lengths = []
    for steps, (first, *others) in sorted(arms_by_steps.items()):
        who = f"{first} and {len(others)} more" if others else first
        lengths.append(f"{who} for {steps:,} steps")
    return "; ".join(lengths)


def _evaluated(run: Trained) -> list[Row]:
    return [row for row in run.metrics if has_finite_loss(row)]


def _thinned(steps_by_length: Mapping[int, set[int]]) -> dict[int, set[int]]:
    """For each length, the steps that are nearest to the sparsest length's fractions of a run."""
    sparsest = min(steps_by_length, key=lambda length: (len(steps_by_length[length]), length))
    fractions = [step / sparsest for step in steps_by_length[sparsest]]
    return {
        length: {_nearest(steps, fraction * length) for fraction in fractions}
        for length, steps in steps_by_length.items()
    }


def _nearest(steps: set[int], wanted: float) -> int:
    return min(sorted(steps), key=lambda step: abs(step - wanted))
