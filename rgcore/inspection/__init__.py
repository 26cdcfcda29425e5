"""Analyses weights that were trained elsewhere."""
