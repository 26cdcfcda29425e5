"""Optimizers and models by import path or file, for rg."""

RG_API_VERSION = (1, 2)
