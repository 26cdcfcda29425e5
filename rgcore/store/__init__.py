"""The run folder on disk, with typed records."""
