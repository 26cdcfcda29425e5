"""The statistics of a comparison. These modules take numbers, and read no run folder.

The run is the unit of replication, and runs are paired by seed. Read the modules in this order:

1. `intervals`: a mean with its Student-t confidence interval.
2. `t_tests`: the paired t-test, and its counterpart for interval-censored values.
3. `multiplicity`: Holm's correction, and the verdict that a corrected p-value allows.
4. `arrivals`: the time to a target loss, which is interval-censored by the evaluations.
5. `families`: a method's settings, and the choice of the best one, with cross-validation.
6. `tuning`: the tests between the settings of one family.
7. `shared_variance`: paired t-tests that pool the noise of a few arms.
8. `looks`: the level that allows for adding seeds, and how many more would settle a lead.
9. `matches`: one family against another, with allowance for the choice of their settings.
10. `contest`: all the matches under one correction. Only these may name a winner.
11. `transfer`: whether the best rate holds still as a key, such as the width, changes.
"""
