"""Moved to rgcore.contracts.training."""

from ..contracts.training import *  # noqa: F403
