"""The layer that spreads a recording over the ranks of a distributed job.

    rendezvous.py   finds the ranks that record into one folder
    group.py        carries their messages
    session.py      runs the ordinary `Session` on rank 0, while the other ranks serve it
    sampler.py      divides the matrices, and turns each call of the session into one on every rank
    weights.py      gathers the shards of a tensor

As in torch, ranks are numbered from 0 within their group. A user is told the global rank.
"""
