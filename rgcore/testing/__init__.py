"""A contract suite for each kind of component. It works under any test runner.

def test_contract():
    rgcore.testing.check("spectrum", "gram-flow")
"""

from collections.abc import Callable
from typing import Any

from ..base.errors import InputError, suggest
from ..contracts.probes import ModelSpectrum
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.structure import choose
from . import analysis, probes, storage, trackers, training
from .expect import ContractError

__all__ = ["ContractError", "check"]


def _check_spectrum(chosen: Component, spec: dict[str, Any] | None = None) -> None:
    if isinstance(chosen.build(), ModelSpectrum):
        probes.check_model_spectrum(chosen, spec)
        return
    analysis.check_spectrum(chosen)
    training.check_publishing(chosen, spec)


_SUITES: dict[str, Callable[..., None]] = {
    "dataset": training.check_dataset,
    "model": training.check_model,
    "optimizer": training.check_optimizer,
    "schedule": training.check_schedule,
    "intervention": training.check_intervention,
    "retraction": training.check_retraction,
    "sink": storage.check_sink,
    "spectrum": _check_spectrum,
    "null": analysis.check_null,
    "fitter": analysis.check_fitter,
    "metric": analysis.check_metric,
    "tracker": trackers.check_tracker,
}


def check(kind: str, component: Any, **context: Any) -> None:
    """Raise ContractError, an AssertionError, at the first rule that the component breaks.

    `component` is an installed name, a table with `use`, or a config object. A model takes
    `data=DataInfo(...)`, and an intervention `analysis={...}`, where the defaults do not suit.
    A spectrum that publishes, or needs the model, is tried in a run of a small perceptron. For
    another run, it takes `spec={...}` with the tables to replace, such as "data" and "model".
    An executor takes `folder=Path(...)`, if its nodes do not see the temporary folder. A tracker
    may take `read`: from a run folder to each (name, step, value) that the tracker holds of it.
    """
    registry = Registry.discover()
    declared = {name: each.check for name, each in registry.kinds.items() if each.check}
    suites = _SUITES | declared
    if kind not in suites:
        raise InputError(f'There is no kind "{kind}". {suggest(kind, suites)}')
    if isinstance(component, str | dict):
        chosen = choose(kind, component, registry)
    else:
        name = type(component).__name__
        chosen = Component(kind, name, "under test", component, name)
    suites[kind](chosen, **context)
