"""What rg asks of a tracker, which shows a run's figures elsewhere as they come."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar


class Tracker(ABC):
    """Is sent two tables, "metrics" and "fits", each in the order of its steps.

    Fits take time, so they come after the metrics of later steps. Calls come one at a time, from
    the process that writes the folder. A call that raises costs a warning, and rg sends no more.
    """

    # With this, it is sent a third table, "health", and the alerts of that table's steps.
    takes_health: ClassVar[bool] = False

    @abstractmethod
    def open(self, folder: Path, spec: Mapping[str, Any], claim: Callable[[str], Path]) -> None:
        """Start on the run in `folder`, or go on with it.

        `spec` has its settings, and its "kind": "training", "recording" or "inspection".
        `claim(name)` gives the path of a file at the top of the folder, for the tracker to write.
        The file outlives a restart, and goes when the run is overwritten. If somebody else's file
        has that name, it raises InputError.
        """

    def rewind(self, kept: Mapping[str, int]) -> Mapping[str, int]:
        """The run now has each table up to that step, or -1. Forget what is later, if possible.

        Returns the last step of each table that the tracker still holds, or -1. rg sends every row
        after that, old or new, and none before. It is called before the first `add`, and whenever
        the run is wound back. By default the tracker is taken to hold just what the run does.
        """
        return kept

    @abstractmethod
    def add(self, table: str, step: int, values: Mapping[str, float]) -> None:
        """Finite numbers: metrics by column, and fits as SPECTRUM.COLUMN/MATRIX.

        Health is named health.COLUMN/LAYER.
        """

    def alert(self, step: int, kind: str, message: str) -> None:  # noqa: B027
        """Something has gone wrong in the job. It comes just after that step's health."""

    def flush(self) -> None:  # noqa: B027
        """The run has committed: what was added should now survive a kill."""

    def close(self, status: str) -> None:  # noqa: B027
        """The last call. The status is complete, interrupted, diverged or failed."""
