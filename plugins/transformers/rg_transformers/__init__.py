"""Causal language models from transformers, for rg."""

RG_API_VERSION = (1, 2)
