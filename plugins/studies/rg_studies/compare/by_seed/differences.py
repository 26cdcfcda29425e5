"""What sets the arms apart: their specs and code may differ, and their data may not."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rgcore import InputError
from rgcore.seams.runs import recipes
from rgcore.seams.specs import flatten, show

from ..grouping import Arms
from ..members import CONTROL, NULL_TEST, Trained, trained


def check_same_data(runs: Sequence[Trained]) -> None:
    """Runs on different data cannot be paired."""
    for first, second in itertools.pairwise(runs):
        changes = recipes.differences(_data_identity(first), _data_identity(second))
        if changes:
            raise InputError(
                f"{first.path} and {second.path} ran on different data or probes, so they "
                "cannot be paired. From the first to the second:\n" + "\n".join(changes)
            )


def _data_identity(run: Trained) -> dict[str, Any]:
    return flatten(run.manifest.data["details"] | {CONTROL: None})


def find_differences(arms: Arms) -> dict[str, dict[str, str]]:
    """For each key in which the arms differ, each arm's value as text."""
    typical = {}
    for arm, members in arms.items():
        runs = trained(members)
        if runs:
            typical[arm] = next((run for run in runs if run.pools_spectra), runs[0])

    values: dict[str, dict[str, str]] = defaultdict(dict)
    specs = {arm: run.settings for arm, run in typical.items()}
    for key in dict.fromkeys(itertools.chain(*specs.values())):
        for arm, spec in specs.items():
            values[key][arm] = show(spec[key]) if key in spec else ""

    # An arm that does not use a plugin does not differ in its code, so it gets no blank there.
    for arm, run in typical.items():
        for key, digest in _code_of(run).items():
            values[key][arm] = digest

    return {key: by_arm for key, by_arm in values.items() if len(set(by_arm.values())) > 1}


def _code_of(run: Trained) -> dict[str, str]:
    if not run.pools_spectra:
        return run.training_code
    return run.training_code | run.analysis_code | {NULL_TEST: str(run.analysis.test)}
