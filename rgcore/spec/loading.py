"""From a draft and the user's overrides to the specs that are to be trained.

A draft is one spec, unless a plugin's table makes it stand for several, as [sweep] does.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from ..base.errors import InputError
from ..plugin.registry import Registry
from .draft import Draft
from .sections import Spec


@attrs.frozen(kw_only=True)
class NamedSpec:
    """One of the specs that a draft stands for."""

    name: str
    spec: Spec
    runs_here: bool = True  # or else on a cluster, with other memory than this machine's


def choose_spec(
    draft: Draft, changes: Mapping[str, Any], arm: str | None, registry: Registry
) -> Spec:
    """The one spec to train. `changes` are dotted keys, and `arm` names one of several."""
    chosen = registry.first(
        "rg_choose_spec", draft=draft, changes=changes, arm=arm, registry=registry
    )
    return chosen or _only_spec(draft, changes, arm, registry)


def list_specs(
    draft: Draft, changes: Mapping[str, Any], arm: str | None, registry: Registry
) -> list[NamedSpec]:
    """Every spec that the draft stands for, or only the `arm`'s."""
    listed = registry.first(
        "rg_list_specs", draft=draft, changes=changes, arm=arm, registry=registry
    )
    return listed or [NamedSpec(name="base", spec=_only_spec(draft, changes, arm, registry))]


def _only_spec(
    draft: Draft, changes: Mapping[str, Any], arm: str | None, registry: Registry
) -> Spec:
    if arm:
        raise InputError(f"No plugin gives a spec arms.{registry.unavailable()}")
    return draft.override(changes).check(Spec, registry, imports=True)
