"""How well each family was tuned: its best setting against its others, and the grid's edges."""

from collections.abc import Sequence

import attrs

from rgcore.base.console import Row

from .families import RATE, Family, Setting, is_rate
from .intervals import Interval, t_interval
from .multiplicity import Reading, Verdict, holm_verdicts, pairs
from .t_tests import paired_t_tests

# The verdict on a best setting that has no lead to test.
_NO_LEAD = Verdict(1.0, Reading.UNDETECTABLE)


@attrs.frozen
class Tuning:
    """One family at its best setting. This is a row of tuned.csv."""

    family: Family
    runner_up: Setting | None = None
    lead: Verdict | None = None  # of the best setting over the runner-up

    @property
    def arm(self) -> str | None:
        """The best setting's name, or None if every run of the family diverged."""
        return self.family.best.arm if self.family.candidates else None

    @property
    def tried(self) -> int:
        return len(self.family.settings)

    @property
    def runs(self) -> int:
        return sum(setting.runs for setting in self.family.settings)

    @property
    def diverged(self) -> int:
        return sum(setting.diverged for setting in self.family.settings)

    @property
    def loss(self) -> Interval:
        """The best setting's loss. It is biased low, since the same seeds chose the setting."""
        if self.arm is None:
            return t_interval([])
        return t_interval(list(self.family.best.losses.values()))

    @property
    def held_out_loss(self) -> Interval:
        """The cross-validated loss, which is free of the bias of selection."""
        if self.arm is None:
            return t_interval([])
        return t_interval(self.family.held_out_losses)

    @property
    def edges(self) -> str:
        """In words, each key whose best value has nothing tried beyond it. Empty if none has."""
        if self.arm is None:
            return ""
        edges = []
        for key, tried in self.family.axes.items():
            value = self.family.best.values.get(key)
            if value == tried[-1]:
                edges.append(f"{key} = {value} is the highest tried")
            elif value == tried[0] and not _is_floor(key, value):
                edges.append(f"{key} = {value} is the lowest tried")
        return "; ".join(edges)

    def row(self) -> Row:
        row: Row = {
            "family": self.family.name,
            "arm": self.arm,
            "at_edge": bool(self.edges),
            "tried": self.tried,
            "runs": self.runs,
            "diverged": self.diverged,
        }
        if self.arm is None:
            return row
        return row | {
            "edge": self.edges,
            "lr": self.family.best.values.get(RATE),
            **self.loss.named_columns("loss"),
            **self.held_out_loss.named_columns("held_out_loss"),
            "rival": self.runner_up.arm if self.runner_up else None,
            "p_holm": self.lead.p_holm if self.lead else None,
        }


def _is_floor(key: str, value: object) -> bool:
    """Nothing lies below a decay of 0, or below "every 1 step"."""
    is_count = isinstance(value, int) and not is_rate(key)
    return value == 0 or (is_count and value == 1)


def summarise_tuning(families: Sequence[Family]) -> list[Tuning]:
    """Each family's best setting, tested against its runner-up."""
    verdicts = compare_settings([family for family in families if family.candidates])

    tunings = []
    for family in families:
        if len(family.candidates) < 2:
            tunings.append(Tuning(family))
            continue
        best, runner_up = family.ranking[:2]
        lead = verdicts[best.arm, runner_up.arm]
        # On seeds that the rest of the family lacks, the runner-up may be the one that leads.
        if lead.reading == Reading.HIGHER or best.lost:
            lead = _NO_LEAD
        tunings.append(Tuning(family, runner_up, lead))
    return tunings


def compare_settings(families: Sequence[Family]) -> dict[tuple[str, str], Verdict]:
    """Paired t-tests of the loss between the candidates of each family.

    One correction covers all the families. A key names the better-ranked arm, and then the other.
    """
    listed = []
    unlisted = 0
    for family in families:
        own_listed, own_unlisted = pairs(family.ranking)
        listed += own_listed
        unlisted += own_unlisted

    tests = paired_t_tests([_loss_differences(one, other) for one, other in listed])
    names = [(one.arm, other.arm) for one, other in listed]
    return dict(zip(names, holm_verdicts(tests, unlisted), strict=True))


def _loss_differences(one: Setting, other: Setting) -> list[float]:
    shared_seeds = [seed for seed in one.losses if seed in other.losses]
    return [one.losses[seed] - other.losses[seed] for seed in shared_seeds]
