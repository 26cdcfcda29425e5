"""What a recorder returns in place of a run that it could not write."""

from pathlib import Path
from typing import NoReturn

from rgcore.base.errors import RgError
from rgcore.store.run import Run


class MissingRun(Run):
    """Its status is "failed", and asking it for any result raises an error that gives the cause."""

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
