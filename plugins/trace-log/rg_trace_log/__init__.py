"""The trace-log correction of updates, for rg."""

RG_API_VERSION = (1, 2)
