"""The one writer of a run folder, and the recorder, inspection and replay that use it."""
