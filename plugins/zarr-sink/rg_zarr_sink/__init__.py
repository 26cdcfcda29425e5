"""Captures as Zarr arrays."""

RG_API_VERSION = (1, 1)
