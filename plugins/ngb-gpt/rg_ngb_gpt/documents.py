"""Where documents come from: local files, or Parquet files on the hub."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs

from rgcore import InputError, RgError, first_line, require

from .readers import SUFFIXES, parquet_texts, read_documents
from .retries import Retries


class Source(Protocol):
    """Where a corpus's documents come from."""

    def identity(self) -> Any:
        """JSON that changes if the documents do."""

    def documents(self) -> Iterator[str]:
        """The texts, always in the same order. Blank ones are dropped later."""


@attrs.frozen
class HubParquet:
    """The Parquet files in one folder of a data set on the hub, at a fixed revision."""

    repository: str
    revision: str
    folder: str

    def identity(self) -> Any:
        return attrs.asdict(self)

    def documents(self, start: int = 0) -> Iterator[str]:
        """The texts from record number `start` on. A broken download goes on where it broke."""
        for library in ("huggingface_hub", "pyarrow"):  # no retry would bring these
            require(library, "gpt")

        retries = Retries()
        while True:
            try:
                for text in self._stream(start):
                    yield text
                    start += 1
                    retries.progressed()
                return
            except Exception as error:  # the hub's errors have no common base
                if not retries.waited_after(error):
                    raise RgError(
                        f"Could not read {self.repository} from the Hugging Face hub: "
                        f"{first_line(error)}\nThe same command goes on where this one stopped. "
                        f'Or download its {self.folder} folder, and set data.use = "text", '
                        "data.path and data.train_tokens."
                    ) from error

    def _stream(self, start: int) -> Iterator[str]:
        """One attempt to read the records from `start` on, counted over all of the files."""
        hub = require("huggingface_hub", "gpt").HfFileSystem()
        parquet = require("pyarrow.parquet", "gpt")
        place = f"datasets/{self.repository}@{self.revision}/{self.folder}"
        for name in sorted(hub.ls(place, detail=False)):
            if not name.endswith(".parquet"):
                continue
            with hub.open(name, "rb") as file:
                table = parquet.ParquetFile(file)
                yield from parquet_texts(table, "text", start)
                start = max(0, start - table.metadata.num_rows)


class Missing:
    """Files that are still to be fetched. A spec can be checked without them, and not run."""

    def __init__(self, message: str) -> None:
        self._message = message

    def identity(self) -> Any:
        raise InputError(self._message)

    def documents(self) -> Iterator[str]:
        raise InputError(self._message)


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The files of documents at these paths, each once."""
    if not paths:
        raise InputError("data.path is an empty list.")
    files = []
    for path in paths:
        files += _files_at(path)
    return list(dict.fromkeys(files))


def _files_at(path: Path) -> list[Path]:
    """A file itself, or a folder's files in the order of their names, without hidden ones."""
    if not path.exists():
        raise InputError(f"data.path: {path} does not exist.")
    if path.is_dir():
        candidates = sorted(file for file in path.rglob("*") if not _is_hidden(file, path))
    else:
        candidates = [path]

    files = [file for file in candidates if file.suffix.lower() in SUFFIXES and file.is_file()]
    if not files:
        raise InputError(f"data.path: {path} is not, and holds no, {' or '.join(SUFFIXES)} file.")
    return files


def _is_hidden(file: Path, folder: Path) -> bool:
    return any(part.startswith(".") for part in file.relative_to(folder).parts)


@attrs.frozen
class LocalFiles:
    """Documents from the user's own files."""

    files: list[Path]
    column: str  # the field that holds the text, in JSON Lines and Parquet
    unit: str  # what a document is in plain text: "file", "paragraph" or "line"

    def identity(self) -> Any:
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            digest.update(path.suffix.lower().encode())
        return {"files_sha256": digest.hexdigest(), "column": self.column, "documents": self.unit}

    def documents(self) -> Iterator[str]:
        for path in self.files:
            try:
                yield from read_documents(path, self.column, self.unit)
            except UnicodeError:
                raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
