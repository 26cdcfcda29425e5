"""Calls the hooks that follow a run's life."""

import errno
import os

from ..base.console import note
from ..base.errors import describe
from ..plugin.registry import OWN_DISTRIBUTION, Registry
from .derived import written_by
from .run import Run


def tell_plugins(registry: Registry, hook: str, run: Run) -> None:
    """Give the run to each plugin that has this hook.

    A failure of a third party's hook costs a warning, and not the run. A full disk is the run's
    problem too, and what rg's own applications raise, such as damage, is for the user to see.
    """
    owners = _declared_files(registry)
    for plugin, implementation in registry.implementations(hook):
        if plugin.provider == OWN_DISTRIBUTION:
            implementation(run=run)
            continue
        try:
            with written_by(plugin.name, owners):
                implementation(run=run)
        except (Exception, SystemExit) as error:  # a script's `main` ends with sys.exit
            is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if is_disk_full or os.environ.get("RG_TRACEBACK"):
                raise
            note(f'Warning: {hook} of the plugin "{plugin.name}" failed: {describe(error)}')


def _declared_files(registry: Registry) -> dict[str, str]:
    """The plugin that adds each of these files to every run. Some file systems ignore case."""
    owners: dict[str, str] = {}
    for plugin, implementation in registry.implementations("rg_derived_files"):
        for names in implementation():  # pluggy gives a list of answers
            owners |= dict.fromkeys(map(str.lower, names), plugin.name)
    return owners
