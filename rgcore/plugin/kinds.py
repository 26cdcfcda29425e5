"""A kind of component, such as an optimizer or a spectrum. Plugins may declare more."""

from collections.abc import Callable

import attrs


@attrs.frozen(kw_only=True)
class Kind:
    """A kind of component, as the hook `rg_kinds` declares it."""

    hook: str  # by which plugins offer their components, such as "rg_readers"
    # The contract suite. `rgcore.testing.check` calls it with a `Component` and its own keywords.
    check: Callable[..., None] | None = None


# What the training loop, the analysis and the run folder are made of.
HOST_KINDS = {
    "dataset": Kind(hook="rg_datasets"),
    "model": Kind(hook="rg_models"),
    "optimizer": Kind(hook="rg_optimizers"),
    "schedule": Kind(hook="rg_schedules"),
    "intervention": Kind(hook="rg_interventions"),
    "sink": Kind(hook="rg_sinks"),
    "spectrum": Kind(hook="rg_spectra"),
    "null": Kind(hook="rg_nulls"),
    "fitter": Kind(hook="rg_fitters"),
    "metric": Kind(hook="rg_metrics"),
    "tracker": Kind(hook="rg_trackers"),
    "command": Kind(hook="rg_commands"),
}
