"""Readers of checkpoint files, folders and hub models."""

RG_API_VERSION = (1, 1)
