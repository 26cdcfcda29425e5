"""`rg compare --across KEY`: how the best learning rate depends on a key, such as the width.

`study` sorts the arms into a curve of loss against rate for each family and value. `sentences`
and `panels` present those curves, and `report` adds them to a comparison of arms.
"""
