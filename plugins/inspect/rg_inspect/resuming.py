"""Tells whether a folder holds an earlier launch of this very inspection.

An inspection's manifest has a fingerprint: a digest of its settings, and of the path, size and
time of every file that it reads. A job may add checkpoints to a series, so the stored fingerprint
is compared with that of as many of today's checkpoints as the stored inspection had.
"""

from pathlib import Path
from typing import Any

import attrs

from rgcore.base.files import user_path
from rgcore.seams.specs import Table
from rgcore.seams.writer import Manifest, digest

from .series_source import CheckpointSeries


@attrs.frozen
class Identity:
    """All that decides the rows of an inspection."""

    series: CheckpointSeries
    manifest: Manifest
    settings: Table  # of the analysis

    def fingerprint(self, count: int | None = None) -> str | None:
        """The digest for the first `count` checkpoints, or for all.

        Weights in memory have none, since they may have changed.
        """
        checkpoints = self.series.checkpoints
        if not all(checkpoint.files for checkpoint in checkpoints):
            return None

        manifest = self.manifest
        parts: list[Any] = [manifest.launch.versions, manifest.spec["seed"], self.settings]
        members = list(zip(self.series.steps(), checkpoints, manifest.sources, strict=True))
        for step, checkpoint, source in members[:count]:
            files = [_file_identity(file) for file in checkpoint.files]
            matrices = [repr(matrix) for matrix in self.series.matrices(step)]
            parts.append([step, source, files, matrices])
        return digest(parts)

    def continues(self, stored: Manifest) -> bool:
        """Whether the stored run is an inspection of this series, or of its first checkpoints."""
        if stored.fingerprint is None:
            return False
        if stored.analysis != 1:  # `rg analyze` has replaced the inspection's own rows
            return False
        return stored.fingerprint == self.fingerprint(len(stored.sources))


def _file_identity(file: Path) -> tuple[str, int, int]:
    status = file.stat()
    return str(user_path(file)), status.st_size, status.st_mtime_ns
