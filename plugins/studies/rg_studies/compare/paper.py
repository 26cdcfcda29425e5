"""The plots of `rg figure SWEEP`. The reports application lays them out and saves them."""

from collections.abc import Sequence
from pathlib import Path

import attrs

from rg_reports.api import ALPHA, WEIGHTS, FigureKey, Panel
from rgcore import InputError, note, suggest

from .across.panels import coordinate_panels, loss_panels_on_one_scale, rate_panel
from .across.study import Across
from .by_seed.comparison import Comparison
from .by_seed.panels import Panels
from .figures import with_exponents
from .grouping import group_into_arms
from .members import find
from .phrases import some

KINDS = ("metric", "steps")
KINDS_ACROSS = ("rates", "best-rate", "coordinates")
_SAME_LEGEND = (KINDS, ("rates", "best-rate"), ("coordinates",))


def sweep_panels(
    folders: Sequence[Path],
    kinds: Sequence[str],
    column: str | None,
    spectrum: str | None,
    key: str | None,
) -> list[Panel]:
    """The plots of each kind in turn. `key` is that of --across."""
    kinds = kinds or (["rates"] if key else ["metric"])
    _check_kinds(kinds, key)

    arms = group_into_arms(find(folders))
    across = Across(arms, key) if key else None
    comparison = across.comparison if across else Comparison(arms)
    if not comparison.complete:
        raise InputError("No run of the sweep is complete, so there is nothing to draw.")

    plots = Panels(comparison)
    panels = []
    for kind in kinds:
        if across and kind in KINDS_ACROSS:
            panels += _across_panels(across, kind)
        elif kind == "metric":
            # Beside a spectral figure, the chosen column is that figure's.
            metric = column if column and "steps" not in kinds else "val_loss"
            panels.append(_metric_panel(comparison, plots, metric))
        else:
            panels.append(_spectral_panel(comparison, plots, column or ALPHA.name, spectrum))

    if set(kinds) & set(KINDS):
        _note_what_is_left_out(comparison, plots)
    return panels


def _check_kinds(kinds: Sequence[str], key: str | None) -> None:
    for kind in kinds:
        if kind in KINDS_ACROSS and not key:
            raise InputError(f'The kind "{kind}" needs --across KEY, such as model.width.')
        if kind not in (*KINDS, *KINDS_ACROSS):
            raise InputError(
                f'A sweep has no figure of the kind "{kind}". Its kinds are '
                f"{some([*KINDS, *KINDS_ACROSS])}. For the others, name a run's folder."
            )
    if not any(set(kinds) <= set(group) for group in _SAME_LEGEND):
        raise InputError(f"{some(kinds)} need different legends, so draw them as separate figures.")


def _across_panels(across: Across, kind: str) -> list[Panel]:
    if kind == "coordinates":
        panels = coordinate_panels(across)
        if not panels:
            reasons = [check.sentence for check in across.checks.values()]
            raise InputError(next(iter(reasons), "No family has a coordinate check."))
        return panels

    if kind == "rates":
        panels = loss_panels_on_one_scale(across)
    else:
        panel = rate_panel(across)
        panels = [panel] if panel else []
    if not panels:
        raise InputError(f"No family has a best rate at any {across.name}.")
    return panels


def _metric_panel(comparison: Comparison, plots: Panels, metric: str) -> Panel:
    panel = plots.metric_curve(metric, plots.drawn)
    if panel is None:
        known = {name for runs in comparison.complete.values() for name in runs[0].metrics[-1]}
        raise InputError(f'The sweep has no metric "{metric}". {suggest(metric, known - {metric})}')
    return attrs.evolve(panel, title="", y_label=metric)


def _spectral_panel(
    comparison: Comparison, plots: Panels, figure: str, spectrum: str | None
) -> Panel:
    keys = [curve.key for curve in comparison.curves if curve.key.type is None]
    spectra = list(dict.fromkeys(key.spectrum for key in keys))
    if not spectra:
        raise InputError("The sweep has analysed no spectrum.")
    spectrum = spectrum or (WEIGHTS if WEIGHTS in spectra else spectra[0])
    if spectrum not in spectra:
        raise InputError(f'The sweep has no spectrum "{spectrum}". {suggest(spectrum, spectra)}')

    figures = {key.figure for key in keys if key.spectrum == spectrum}
    if figure not in figures:
        raise InputError(f'The sweep follows no "{figure}". {suggest(figure, figures)}')
    panel = plots.spectral_curve(FigureKey(spectrum, None, figure))
    titles = {column.name: column.title for column in with_exponents(comparison.columns)}
    return attrs.evolve(panel, title=f"{spectrum}, mean over matrices", y_label=titles[figure])


def _note_what_is_left_out(comparison: Comparison, plots: Panels) -> None:
    """A figure has no room for caveats, so they go to the terminal."""
    count = len(comparison.members)
    if len(plots.drawn) < count:
        note(f"Of the {count} arms, the {len(plots.drawn)} that lead the contest are drawn.")
    short = [
        arm for arm in plots.drawn if len(comparison.complete[arm]) < len(comparison.members[arm])
    ]
    if short:
        note(f"The means of {some(short)} leave out runs that are not complete.")
