"""What a run's page is called, and which comparison it belongs to."""

import re
from pathlib import PurePath

from rgcore import Run

_SEED_FOLDER = re.compile(r"seed-\d+")  # a sweep's runs are in SWEEP/ARM/seed-N


def page_title(run: Run) -> str:
    """The folder's name may be "out" or "seed-1", so the title also says what the run is of."""
    path = run.path.resolve()
    name = path.name
    if _SEED_FOLDER.fullmatch(name):
        name = f"{path.parent.name}, {name.replace('-', ' ')}"
    return f"{name}: {_subject(run)}"


def comparison_address(run: Run) -> str | None:
    """Where `rg compare` puts the page of this run's sweep, relative to the run."""
    is_in_sweep = (run.path.resolve().parent.parent / "sweep.json").exists()
    return "../../comparison/report.html" if is_in_sweep else None


def _subject(run: Run) -> str:
    spec = run.spec
    if all(table in spec for table in ("optimizer", "model", "data")):
        return f"{spec['model']['use']} on {spec['data']['use']}, by {spec['optimizer']['use']}"

    sources = [PurePath(source).name for source in run.record.sources]
    if run.kind != "inspection" or not sources:
        return f"{run.kind} of {run.record.step:,} steps"
    if len(sources) == 1:
        return f"inspection of {sources[0]}"
    return f"inspection from {sources[0]} to {sources[-1]}"
