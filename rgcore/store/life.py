"""Calls the hooks that follow a run's life."""

import errno
import os

from ..base.console import note
from ..base.errors import describe
from ..plugin.registry import OWN_DISTRIBUTION, Registry
from .run import Run


def tell_plugins(registry: Registry, hook: str, run: Run) -> None:
    """Give the run to each plugin that has this hook.

    A failure of a third party's hook costs a warning, and not the run. A full disk is the run's
    problem too, and what rg's own applications raise, such as damage, is for the user to see.
    """
    for plugin, implementation in registry.implementations(hook):
        try:
            implementation(run=run)
        except Exception as error:
            is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            is_own = plugin.provider == OWN_DISTRIBUTION
            if is_disk_full or is_own or os.environ.get("RG_TRACEBACK"):
                raise
            note(f'Warning: {hook} of the plugin "{plugin.name}" failed: {describe(error)}')
