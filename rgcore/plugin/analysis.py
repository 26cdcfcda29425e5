"""Moved to rgcore.contracts.analysis."""

from ..contracts.analysis import *  # noqa: F403
