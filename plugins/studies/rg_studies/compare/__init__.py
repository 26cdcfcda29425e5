"""`rg compare`: from run folders to tables, findings and a page.

`members` finds the runs. Training runs are sorted into arms by `grouping`, and compared in
`by_seed`. Recordings and inspections have no seeds, so `by_layer` compares them. Either gives an
`Output`. The statistics themselves are in `rg_studies.stats`.
"""
