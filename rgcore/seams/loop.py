"""What an application may use to look at every step of `rg run`, through `rg_loop_watcher`.

These names are for rg's own applications, and may change in any release.
"""

from ..training.watcher import LoopWatcher

__all__ = ["LoopWatcher"]
