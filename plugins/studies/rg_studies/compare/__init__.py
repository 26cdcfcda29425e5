"""Matched-seed comparison and qualification of runs."""
