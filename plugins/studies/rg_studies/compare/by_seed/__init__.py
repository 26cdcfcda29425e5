"""Arms of training runs, compared seed by seed.

`Comparison` holds every result as a typed record. It draws on `evaluations`, `outcomes`,
`contrasts`, `spectral` and `pooled`. The other modules only present it: `files` as CSV tables,
`sentences` and `findings` in words, `panels` as plots, and `tables` for a screen. `report` puts
those together.
"""
