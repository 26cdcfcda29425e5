"""The application that runs many arms on many seeds, and compares them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import rgcore
from rgcore.seams.specs import Draft, NamedSpec, Registry, Spec

from .arms import arms_of, one_spec
from .settings import Sweep

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_kinds() -> dict[str, rgcore.Kind]:
    return {"executor": rgcore.Kind(hook="rg_executors", check=_check_executor)}


@rgcore.hookimpl
def rg_tables() -> dict[str, type]:
    return {"sweep": Sweep}


@rgcore.hookimpl
def rg_commands() -> dict[str, click.Command]:
    from .commands import compare, qualify, sweep

    return {"sweep": sweep, "compare": compare, "qualify": qualify}


@rgcore.hookimpl
def rg_choose_spec(
    draft: Draft, changes: Mapping[str, Any], arm: str | None, registry: Registry
) -> Spec:
    return one_spec(draft, dict(changes), arm, registry)


@rgcore.hookimpl
def rg_list_specs(
    draft: Draft, changes: Mapping[str, Any], arm: str | None, registry: Registry
) -> list[NamedSpec]:
    study = arms_of(draft, dict(changes), registry, only=arm)
    runs_here = not study.settings.slurm
    return [NamedSpec(name=each.name, spec=each.spec, runs_here=runs_here) for each in study.arms]


@rgcore.hookimpl
def rg_sweep_panels(
    folders: Sequence[Path],
    kinds: Sequence[str],
    column: str | None,
    spectrum: str | None,
    across: str | None,
) -> list[Any]:
    from .compare.paper import sweep_panels  # numpy loads here, not at discovery

    return sweep_panels(folders, kinds, column, spectrum, across)


def _check_executor(chosen: rgcore.Component, **context: Any) -> None:
    from .executor_suite import check_executor  # torch loads here, not at discovery

    check_executor(chosen, **context)
