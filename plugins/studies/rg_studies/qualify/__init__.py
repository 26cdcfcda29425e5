"""`rg qualify`: a qualification takes candidates through three sweeps.

1. "screen" rejects the arms that are unstable.
2. "rank" keeps the best arm of each optimizer.
3. "replicate" runs those on fresh seeds, which alone may name a winner.

`judging` has the rules for one arm, `qualification` applies them to a sweep, and `next_spec`
writes the spec of the following stage.
"""
