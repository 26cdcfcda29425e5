"""Sorts the arms of a comparison into a curve for each family and each value of a key."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rgcore import InputError, suggest
from rgcore.seams.specs import flatten, show

from ...stats.families import RATE, is_number, is_rate, keys_that_differ
from ...stats.transfer import RateCurve, Transfer
from ...sweep.folder import SweepFolder
from ..by_seed.comparison import Comparison
from ..coordinates import CoordinateCheck, coordinate_check
from ..grouping import Arms, method_of
from ..members import Trained, ended
from ..phrases import some

Values = Mapping[str, Any]  # of a spec, by dotted key


class Across:
    """A comparison in which each family is tuned apart at each value of the key."""

    def __init__(self, arms: Arms, key: str, target: float | None = None) -> None:
        typical = {arm: ended(runs)[0] for arm, runs in arms.items() if ended(runs)}
        specs = {arm: _values_of(run) for arm, run in typical.items()}
        planned = _planned_changes(arms)
        self.key = _full_key(key, [*specs.values(), *planned])
        self.name = self.key.rpartition(".")[2]  # such as "width"
        self.values = _numbers(self.key, [*specs.values(), *planned])

        specs = {
            arm: {**spec, self.key: _as_number(spec.get(self.key))} for arm, spec in specs.items()
        }
        specs = {arm: spec for arm, spec in specs.items() if spec[self.key] is not None}

        # Each family's arms, by value and then by rate.
        self.rate_key = _rate_key(specs.values(), self.key)
        self.cells: dict[str, dict[float, dict[float, str]]] = {}
        for family, own in self._families(typical, specs).items():
            self.cells[family] = {value: {} for value in self.values}
            for arm in own:
                value = specs[arm][self.key]
                self.cells[family][value][specs[arm][self.rate_key]] = arm
                for member in arms[arm]:
                    member.family = f"{family},{self.name}={value}"

        self.comparison = Comparison(arms, target)
        self.transfers = [self._transfer(family) for family in self.cells]
        placed = {arm for family in self.cells for arm in self.arms_of(family)}
        self.left_out = [arm for arm in typical if arm not in placed]

        # Keys that change only when the key does. Their effects cannot be told from its own.
        confounded = set()
        for family in self.cells:
            recipes = [specs[arm] for arm in self.arms_of(family)]
            varied = set(keys_that_differ(recipes, []))
            confounded |= varied - set(keys_that_differ(recipes, [self.key]))
        self.confounded = sorted(confounded - {self.key, self.rate_key})

    @functools.cached_property
    def checks(self) -> dict[str, CoordinateCheck]:
        """Each family's coordinate check."""
        checks = {}
        for family, by_value in self.cells.items():
            runs = []
            for value, by_rate in by_value.items():
                for rate, arm in by_rate.items():
                    runs += [
                        (value, rate, each.run) for each in ended(self.comparison.members[arm])
                    ]
            checks[family] = coordinate_check(runs)
        return checks

    def arms_of(self, family: str) -> list[str]:
        """The family's arms, at all values and rates."""
        return [arm for by_rate in self.cells[family].values() for arm in by_rate.values()]

    def _families(
        self, typical: Mapping[str, Trained], specs: Mapping[str, Values]
    ) -> dict[str, list[str]]:
        """The arms of each family. One that varies a third key is split, to take no minimum."""
        arms_by_family = defaultdict(list)
        for arm, spec in specs.items():
            rate = spec.get(self.rate_key)
            if is_number(rate) and rate > 0:
                # Outside a sweep, each value of the key has been given a family of its own.
                run = typical[arm]
                arms_by_family[run.family if run.sweep else method_of(run.manifest.spec)].append(
                    arm
                )

        families = defaultdict(list)
        for family, arms in arms_by_family.items():
            # A key that moves with the width, as the number of heads may, is no third key.
            third_keys = keys_that_differ([specs[arm] for arm in arms], [self.key, self.rate_key])
            for arm in arms:
                labels = [f"{key}={show(specs[arm].get(key, ''))}" for key in third_keys]
                families[",".join([family, *labels])].append(arm)
        return families

    def _transfer(self, family: str) -> Transfer:
        tried = self.comparison.contest.families
        settings = {setting.arm: setting for each in tried for setting in each.settings}
        curves = []
        for value, by_rate in self.cells[family].items():
            own = {rate: settings[by_rate[rate]] for rate in sorted(by_rate)}
            curves.append(RateCurve(value, own))
        return Transfer(family, curves, len(self.cells))


def _values_of(run: Trained) -> Values:
    """Its recipe, with the length of training under the keys that a spec has for it."""
    train = flatten(run.manifest.spec["train"], "train")
    lengths = {key: train[key] for key in ("train.steps", "train.epochs") if key in train}
    return {key: value for key, value in run.recipe.items() if "." in key} | lengths


def _planned_changes(arms: Arms) -> list[Values]:
    """What the sweeps' arms set. It shows a value of the key at which no run has ended."""
    sweeps = {runs[0].sweep for runs in arms.values()}
    records = [SweepFolder(sweep).record() for sweep in sweeps if sweep]
    return [arm["changes"] for record in records for arm in record["arms"].values()]


def _as_number(value: Any) -> Any:
    """The number that a value stands for, or None. Widths such as [64, 64] stand for 64."""
    entries = value if isinstance(value, list) else [value]
    if all(map(is_number, entries)) and len(set(entries)) == 1:
        return entries[0]
    return None


def _numbers(key: str, specs: Iterable[Values]) -> list[float]:
    values = [spec[key] for spec in specs if _as_number(spec.get(key)) is not None]
    lengths = {len(value) if isinstance(value, list) else None for value in values}
    if len(lengths) > 1:  # [64, 64] and [64, 64, 64] would be taken for the same model
        return []
    return sorted({_as_number(value) for value in values})


def _full_key(key: str, specs: Sequence[Values]) -> str:
    """The dotted key that the user means. Its last part is enough if no other varied key has it."""
    known = {name for spec in specs for name in spec}
    varied = sorted(name for name in known if len(_numbers(name, specs)) > 1 and name != RATE)
    meant = [name for name in varied if f".{name}".endswith(f".{key}")]
    if len(meant) == 1:
        return meant[0]
    if meant:
        raise InputError(f"--across {key} could mean {some(meant)}. Give the whole key.")
    if key in (RATE, "lr"):
        raise InputError("--across takes a key other than the rate, such as model.width.")

    problem = f"--across needs a number that the arms vary, and {key} is not one."
    if any(isinstance(spec.get(key), list) for spec in specs):
        rule = "Lists count only if they are equally long and each repeats one number, as [64, 64]."
        raise InputError(f"{problem} {rule}")
    if not varied:
        raise InputError(f"{problem} They vary none, apart from the rate.")
    hint = f"They vary {some(varied)}." if key in known else suggest(key, varied)
    raise InputError(f"{problem} {hint}")


def _rate_key(specs: Iterable[Values], key: str) -> str:
    """optimizer.lr, unless the arms vary only another of the optimizer's rates."""
    varied = [name for name in keys_that_differ(list(specs), [key]) if is_rate(name)]
    return varied[0] if varied and RATE not in varied else RATE
