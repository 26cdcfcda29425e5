"""The table `watch` of a spec."""

import attrs

import rgcore


@attrs.frozen(kw_only=True)
class Watch:
    """How the job's health is watched."""

    every: int = rgcore.option(10, "Steps between readings; 0 is off.", ge=0)
    ignore: tuple[str, ...] = rgcore.option((), "Installed rules that are not to be applied.")
