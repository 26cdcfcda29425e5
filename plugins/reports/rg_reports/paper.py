"""`rgcore.figure`: a figure for a paper, of chosen runs and layers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from rgcore import InputError, Run, open_run, suggest
from rgcore.base.console import note
from rgcore.base.files import user_path
from rgcore.base.links import refuse_links_in
from rgcore.seams.specs import Registry

from .depth import MAX_LINES
from .figures import Panel
from .paper_files import output_path, save
from .paper_layout import arrange
from .paper_panels import KINDS, check_count, metric_panel
from .selection import Choice, Selection, Selections

RunOrPath = Run | str | os.PathLike[str]
METRIC = "metric"  # the one kind that is of metrics.csv, and not of the fits
SWEEP_RECORD = "sweep.json"
MIN_WIDTH = 2  # inches
MAX_WIDTH = 40


def figure(
    runs: RunOrPath | Sequence[RunOrPath] | Mapping[str, RunOrPath],
    kind: str | Sequence[str] = (),
    *,
    column: str | None = None,
    spectrum: str | None = None,
    matrices: str | Sequence[str] = (),
    step: int | None = None,
    across: str | None = None,
    width: float = 5.5,
    out: str | os.PathLike[str] | None = None,
) -> Figure:
    """A matplotlib figure of one run, or of several; a dict gives them their labels.

    `kind` is one or more of "depth", "steps", "types", "map", "tail", "density" and "metric"; by
    default the first of those that suits the runs. `column` is any numeric column of fits.csv
    (by default alpha), or for "metric" of metrics.csv (val_loss). `matrices` are globs of names or
    of layer types. `step` is by default the last. `width` is in inches. With `out`, the figure is
    also saved there as .pdf, .svg or .png. It replaces only an unedited figure that rg drew.

    Of a sweep, each arm is drawn as its mean with a 95% band, in the kinds "metric" and "steps".
    With `across`, a key such as "model.width", there are also "rates", "best-rate" and
    "coordinates".
    """
    kinds = _as_list(kind)
    if not MIN_WIDTH <= width <= MAX_WIDTH:
        raise InputError(f"The width must be from {MIN_WIDTH} to {MAX_WIDTH} inches, not {width}.")

    if isinstance(runs, Run | str | os.PathLike):
        runs = [runs]
    items = runs.values() if isinstance(runs, Mapping) else runs
    folders = [item.path if isinstance(item, Run) else user_path(item) for item in items]
    path = None
    if out is not None:
        refuse_links_in(folders, out)
        path = output_path(out)

    choice = Choice(column, spectrum, _as_list(matrices), step)
    if across or any(_is_sweep_or_arm(folder) for folder in folders):
        panels = _sweep_panels(folders, kinds, choice, across, isinstance(runs, Mapping))
    else:
        _check_kinds(kinds)
        opened = _open_runs(runs)
        _warn_of_divergence(opened)
        panels = _panels(opened, kinds, choice)
    if not panels:
        raise InputError("The chosen matrices have no values at that step; fits.csv says why.")
    check_count(len(panels))

    drawn = arrange(panels, width)
    if path:
        save(drawn, path)
    return drawn


def _is_sweep_or_arm(folder: Path) -> bool:
    if (folder / SWEEP_RECORD).is_file():
        return True
    return (folder.resolve().parent / SWEEP_RECORD).is_file() and any(folder.glob("seed-*"))


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_kinds(kinds: Sequence[str]) -> None:
    known = [*KINDS, METRIC]
    for kind in kinds:
        if kind not in known:
            raise InputError(f'There is no kind of figure "{kind}". {suggest(kind, known)}')


def _sweep_panels(
    folders: Sequence[Path],
    kinds: Sequence[str],
    choice: Choice,
    across: str | None,
    has_labels: bool,
) -> list[Panel]:
    """The studies application knows what arms and seeds are, so it describes these plots."""
    if has_labels or choice.matrices or choice.step is not None:
        raise InputError(
            "A sweep's figure is of all matrices and steps, and its arms label it. To choose "
            "labels, matrices or a step, name the runs' folders."
        )
    panels: list[Panel] | None = Registry.discover().first(
        "rg_sweep_panels",
        folders=folders,
        kinds=kinds,
        column=choice.column,
        spectrum=choice.spectrum,
        across=across,
    )
    if panels is None:
        raise InputError("A sweep's figure needs the studies application, which is not loaded.")
    return panels


def _open_runs(given: Sequence[RunOrPath] | Mapping[str, RunOrPath]) -> dict[str, Run]:
    """The runs by their labels."""
    items = given.values() if isinstance(given, Mapping) else given
    runs = [_open(item) for item in items]
    if not 0 < len(runs) <= MAX_LINES:
        raise InputError(f"A figure takes from 1 to {MAX_LINES} runs, not {len(runs)}.")

    if isinstance(given, Mapping):
        labels = [str(label) for label in given]
    else:
        labels = _shortest_labels([run.path for run in runs])
    return dict(zip(labels, runs, strict=True))


def _open(item: RunOrPath) -> Run:
    run = item if isinstance(item, Run) else open_run(item)
    return run.snapshot()


def _warn_of_divergence(runs: Mapping[str, Run]) -> None:
    """A line that stops at a NaN looks like that of a short, healthy run."""
    for label, run in runs.items():
        if run.status == "diverged":
            note(f"Warning: {label} diverged. The figure shows only its finite values.")


def _shortest_labels(paths: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells them all apart."""
    longest = max(len(path.parts) for path in paths)
    for n_parts in range(1, longest + 1):
        labels = ["/".join(path.parts[-n_parts:]) for path in paths]
        if len(set(labels)) == len(paths):
            return labels
    raise InputError("The same run is given twice.")


def _panels(runs: dict[str, Run], kinds: Sequence[str], choice: Choice) -> list[Panel]:
    """The plots of each kind in turn, without the empty ones."""
    selections: Selections = {}
    if set(kinds) != {METRIC}:  # a run needs no fits for its metrics to be drawn
        selections = {label: Selection(run, choice) for label, run in runs.items()}

    # Beside other kinds, the chosen column is theirs.
    metric = choice.column if choice.column and len(kinds) == 1 else "val_loss"
    panels = []
    for kind in kinds or [_usual_kind(selections)]:
        if kind == METRIC:
            panels.append(metric_panel(runs, metric))
        else:
            panels += [panel for panel in KINDS[kind](selections) if panel.has_content]
    return panels


def _usual_kind(selections: Selections) -> str:
    if all(selection.panels.deep_types for selection in selections.values()):
        return "depth"
    if all(len(selection.history.steps) > 1 for selection in selections.values()):
        return "steps"
    return "types"
