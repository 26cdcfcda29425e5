"""The application that watches a job's health, and says when something goes wrong.

    Instruments   measure the model at every few steps, and give a `Reading`
    Rule          a kind of component: it sees each reading, and names the `Symptom`s in it
    Triage        turns the symptoms of all rules into one `Alert` for each cause
    HealthLog     writes readings and alerts to the run folder, and gives them back after a restart

The recorder and `rg run` each put these together around their own loop.
"""

from typing import Any

import rgcore

from .rules import RULES
from .settings import Watch

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_kinds() -> dict[str, rgcore.Kind]:
    return {"rule": rgcore.Kind(hook="rg_rules", check=_check_rule)}


@rgcore.hookimpl
def rg_rules() -> dict[str, Any]:
    return RULES


@rgcore.hookimpl
def rg_tables() -> dict[str, type]:
    return {"watch": Watch}


@rgcore.hookimpl
def rg_derived_files() -> list[str]:
    return ["health.csv", "alerts.csv"]


@rgcore.hookimpl
def rg_loop_watcher(experiment: Any, writer: Any) -> Any:
    from .loop_watcher import RunWatcher  # torch loads here, not at discovery

    settings = experiment.spec.tables.get("watch", Watch())
    if not settings.every:
        return None
    return RunWatcher(settings, experiment.model.module, experiment.matrices.values(), writer)


def _check_rule(chosen: rgcore.Component, **context: Any) -> None:
    from .rule_suite import check_rule

    check_rule(chosen, **context)
