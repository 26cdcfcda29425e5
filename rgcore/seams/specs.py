"""For applications: loading a spec, planning its run, and running it.

A `Draft` holds a spec's tables as plain data. `Draft.check` turns it into a `Spec`, and
`unstructure` turns that back. Plugins import this module while they are discovered, so the
functions that need the training loop import it only when they are called.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ..plugin.import_paths import anchored
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.draft import Draft, dotted, flatten
from ..spec.keys import same_component
from ..spec.keywords import Trackers, analysis_spec
from ..spec.loading import NamedSpec
from ..spec.sections import CADENCE_KEYS, MAX_SEED, AnalysisSpec, Spec, check_no_cadence
from ..spec.structure import Table, code_of, file_options, unstructure, walk
from ..spec.values import show

__all__ = [  # noqa: RUF022 - grouped by job
    # Loading
    "Draft",
    "Registry",
    "Spec",
    "NamedSpec",
    "AnalysisSpec",
    "analysis_spec",
    "check_no_cadence",
    "Trackers",
    "CADENCE_KEYS",
    "MAX_SEED",
    # A spec as plain data
    "Table",
    "unstructure",
    "dotted",
    "flatten",
    "show",
    "anchored",
    "same_component",
    "imported_file_options",
    "code_of",
    # Planning
    "has_ended",
    "needs_analysis",
    "check_plan",
    "prepare_data",
    # Running
    "train",
    "request_stop",
    "stop_on_signals",
]


def imported_file_options(spec: Spec) -> Table:
    """The file options that the spec gives to components named by their path, by dotted key.

    Only the imported class tells which options are files, so a stored spec needs them absolute.
    """
    options = {}
    for where, chosen in walk(spec):
        if not isinstance(chosen, Component) or not chosen.origin:
            continue
        for key, value in file_options(chosen.config).items():
            if key in chosen.origin.options:
                options[f"{where}.{key}"] = value
    return options


def has_ended(folder: Path, spec: Spec, *, allow_changed_code: bool) -> bool:
    """Whether the folder holds a run that this spec leaves nothing to train in.

    Raises InputError if it holds a run that this spec would not have made.
    """
    from ..store.folder import RunFolder
    from ..training.resume import ResumeCheck

    run = RunFolder(folder)
    if not run.exists():
        return False
    stored = ResumeCheck(run)
    return stored.has_ended(stored.continuation(spec, allow_changed_code))


def needs_analysis(folder: Path, spec: Spec, registry: Registry) -> bool:
    """Whether the spec asks for another analysis than the ended run in the folder has."""
    from ..store.folder import RunFolder
    from ..training.resume import ResumeCheck

    return ResumeCheck(RunFolder(folder)).pending_analysis(spec, registry) is not None


def check_plan(
    new_runs: Iterable[tuple[Spec, int]], out: Path, *, allow_large_capture: bool, on_cluster: bool
) -> None:
    """Build each spec once, and check that `out` has room for so many new runs of each.

    Building finds the mistakes that only a built model shows.
    """
    from ..training.preview import preview
    from ..writing.capture_plan import check_storage

    size = 0
    for spec, count in new_runs:
        size += count * preview(spec, on_cluster=on_cluster)["capture_bytes"]
    check_storage(size, out, allow_large=allow_large_capture)


def prepare_data(specs: Mapping[Path, Spec]) -> None:
    """Load each data set once, and refuse any run, by its folder, that began on other data."""
    from ..store.folder import RunFolder
    from ..training.resume import ResumeCheck, data_record

    records: dict[str, Table] = {}
    for folder, spec in specs.items():
        key = json.dumps(unstructure(spec.data))
        if key not in records:
            records[key] = data_record(spec, spec.data.build())
        run = RunFolder(folder)
        if run.exists():
            ResumeCheck(run).check_identity("data", records[key])


def train(spec: Spec, folder: Path, registry: Registry, *, allow_changed_code: bool) -> None:
    """Start or resume a run whose plan has been checked. Under torchrun, every rank calls this."""
    from ..store.folder import RunFolder
    from ..training.start import Permissions, start_on_every_rank

    allowed = Permissions(
        resume=True, allow_large_capture=True, allow_changed_code=allow_changed_code
    )
    start_on_every_rank(spec, RunFolder(folder), registry, allowed)


def request_stop() -> None:
    """Ask the run in this process to checkpoint and stop after its current step."""
    from ..training import stopping

    stopping.requested.set()


def stop_on_signals() -> contextlib.AbstractContextManager[Callable[[], bool]]:
    """In this block, SIGINT and SIGTERM request a stop. It yields a test for such a request."""
    from ..training import stopping

    return stopping.stop_on_signals()
