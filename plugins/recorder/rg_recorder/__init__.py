"""The application that writes a run folder from inside someone else's training loop.

It has no hooks: a job calls it, as `rgcore.Recorder` or through one of the callbacks.
"""

RG_API_VERSION = (1, 3)
