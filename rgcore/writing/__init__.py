"""The one writer of a run folder, and the three ways in which weights reach it.

`observer` watches live weights, `source_analysis` goes through stored ones, and `replay` analyses
a run again.
"""
