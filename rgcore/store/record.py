"""The JSON file that makes a folder a run or a sweep."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from ..base.errors import DamagedError, InputError
from ..base.files import TEMPORARY, write_json
from ..base.lease import LEASE_FILE, LOCK_FILE

FORMAT_VERSION = 1


@attrs.frozen
class RecordFile:
    """A JSON table that starts with the tool that wrote it, and the version of its format."""

    path: Path
    tool: str

    def exists(self) -> bool:
        """Whether the file is there, and is this tool's."""
        # It is not parsed, so that a damaged one is still known for what it is.
        mark = f'"tool": "{self.tool}"'.encode()
        return self.path.is_file() and mark in self.path.read_bytes()

    def is_preceded_by(self, file: Path) -> bool:
        """Whether a process that died before it had written the record could have left `file`."""
        return file.name in (LOCK_FILE, LEASE_FILE) or file.match(f".{self.path.name}.*{TEMPORARY}")

    @contextlib.contextmanager
    def reading(self) -> Iterator[dict[str, Any]]:
        """Gives the table. A missing key or a wrong value, met within the block, is damage too."""
        try:
            record = json.loads(self.path.read_bytes())
            version = record["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{self.path.parent} has format version {version}, and this rg reads up to "
                    f"{FORMAT_VERSION}. Upgrade rg to open it."
                )
            yield record
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{self.path} is damaged: {error}") from error

    def write(self, record: dict[str, Any]) -> None:
        write_json(self.path, {"tool": self.tool, "format_version": FORMAT_VERSION} | record)
