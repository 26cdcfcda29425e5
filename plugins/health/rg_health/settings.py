"""The table `watch` of a spec."""

from collections.abc import Mapping
from typing import Any

import attrs

import rgcore


@attrs.frozen(kw_only=True)
class Watch:
    """How the job's health is watched."""

    every: int = rgcore.option(10, "Steps between readings; 0 is off.", ge=0)
    ignore: tuple[str, ...] = rgcore.option((), "Installed rules that are not to be applied.")


def watch_settings(given: int | Mapping[str, Any]) -> Watch:
    """The settings that a number of steps, or a table, stands for."""
    from rgcore.seams.specs import Draft, Registry  # not at discovery

    table = dict(given) if isinstance(given, Mapping) else {"every": given}
    return Draft(table, "watch").check(Watch, Registry())
