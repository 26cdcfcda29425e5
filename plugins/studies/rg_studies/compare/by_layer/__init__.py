"""Recordings and inspections, compared layer by layer.

There is one model on each side, so nothing here is tested. `snapshots` reads the models,
`matching` pairs their layers, and `changes` measures each pair. `findings`, `panels` and `report`
present the result.
"""
