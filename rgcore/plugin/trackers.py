"""Moved to rgcore.contracts.trackers."""

from ..contracts.trackers import *  # noqa: F403
