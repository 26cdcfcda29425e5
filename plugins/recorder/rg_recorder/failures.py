"""What a user gets to see of a recording that has failed."""

import os
import traceback
from pathlib import Path
from typing import NoReturn

from rgcore import Run
from rgcore.base.errors import RgError


def show_traceback(error: BaseException) -> None:
    """Print where the recording has failed, if the user has set RG_TRACEBACK."""
    if os.environ.get("RG_TRACEBACK"):
        traceback.print_exception(error)


class MissingRun(Run):
    """Stands for a run that could not be written.

    Its status is "failed", and asking it for any result raises an error that gives the cause.
    """

    def __init__(self, path: Path, cause: str) -> None:
        self.path = path
        self._cause = cause
        self._sink = None
        self._results = None

    @property
    def status(self) -> str:
        return "failed"

    @property
    def folder(self) -> NoReturn:  # type: ignore[override]
        self._refuse()

    def weights(self, which: str = "final") -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise RgError(f"Nothing was recorded in {self.path}: {self._cause}")
