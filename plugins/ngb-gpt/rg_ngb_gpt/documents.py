"""Where documents come from: local files, or Parquet files on the hub."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs

from rgcore import InputError, RgError, first_line, require, suggest

from .retries import Retries

SUFFIXES = (".txt", ".jsonl", ".parquet")
END_OF_TEXT = "<|endoftext|>"
MAX_DOCUMENT = 2**24  # characters; the tokenizer needs about a hundred bytes for each
MAX_LINE = 16 * MAX_DOCUMENT  # JSON takes up to 12 characters to spell one


class Source(Protocol):
    """Where a corpus's documents come from."""

    def identity(self) -> Any:
        """JSON that changes if the documents do."""

    def documents(self) -> Iterator[str]: ...


@attrs.frozen
class HubParquet:
    """The Parquet files in one folder of a data set on the hub, at a fixed revision."""

    repository: str
    revision: str
    folder: str

    def identity(self) -> Any:
        return attrs.asdict(self)

    def documents(self, start: int = 0) -> Iterator[str]:
        """From record number `start` on. After a break, it goes on at the next record."""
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
        hub = require("huggingface_hub", "gpt").HfFileSystem()
        place = f"datasets/{self.repository}@{self.revision}/{self.folder}"
        for name in sorted(hub.ls(place, detail=False)):
            if name.endswith(".parquet"):
                with hub.open(name, "rb") as file:
                    table = require("pyarrow.parquet", "gpt").ParquetFile(file)
                    yield from _rows(table, "text", start)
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
    """A folder's files come in the order of their names."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"data.path: {path} does not exist.")
        inside = (f for f in path.rglob("*") if "/." not in f"/{f.relative_to(path).as_posix()}")
        found = sorted(inside) if path.is_dir() else [path]
        if not (found := [f for f in found if f.suffix.lower() in SUFFIXES and f.is_file()]):
            raise InputError(
                f"data.path: {path} is not, and holds no, {' or '.join(SUFFIXES)} file."
            )
        files += found
    if not files:
        raise InputError("data.path is an empty list.")
    return list(dict.fromkeys(files))


@attrs.frozen
class LocalFiles:
    """Documents from the user's own files."""

    files: list[Path]
    column: str
    unit: str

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
                yield from self._read(path)
            except UnicodeError:
                raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
            except InputError as error:
                raise InputError(f"{path}: {error}") from None

    def _read(self, path: Path) -> Iterator[str]:
        if path.suffix.lower() == ".parquet":
            with path.open("rb") as binary:
                yield from _parquet(binary, self.column)
            return
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: _checked(file.readline(MAX_LINE + 1)), "")
            is_jsonl = path.suffix.lower() == ".jsonl"
            yield from _jsonl(lines, self.column) if is_jsonl else _plain(lines, self.unit)


def _checked(line: str) -> str:
    if "\0" in line:
        raise InputError("it holds a NUL byte, so it is not UTF-8 text. Save it as UTF-8.")
    if len(line) > MAX_LINE:
        raise InputError(f"a line has over {MAX_LINE:,} characters. Split it.")
    return line


def _plain(lines: Iterable[str], unit: str) -> Iterator[str]:
    parts: list[str] = []
    size = 0

    def add(piece: str) -> None:
        nonlocal size
        if size + len(piece.rstrip()) > MAX_DOCUMENT:
            raise InputError(
                f"a document has over {MAX_DOCUMENT:,} characters. "
                'Split it, or set data.documents to "paragraph" or "line".'
            )
        parts.append(piece)
        size += len(piece)

    def finish() -> str:
        nonlocal size
        text, size = "".join(parts).rstrip().lstrip("\n"), 0
        parts.clear()
        return text

    for line in lines:
        *ended, rest = line.split(END_OF_TEXT)
        for piece in ended:
            add(piece)
            yield finish()
        if rest.strip():
            add(rest)
        else:
            parts.append("\n")
        if unit == "line" or (unit == "paragraph" and not rest.strip()):
            yield finish()
    yield finish()


def _field(names: Sequence[str], wanted: str) -> str:
    alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if wanted not in names and len(alike) != 1:
        raise InputError(f'there is no field "{wanted}" (data.column). {suggest(wanted, names)}')
    return wanted if wanted in names else alike[0]


def _jsonl(lines: Iterable[str], column: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            text = record[_field(list(record), column)] if isinstance(record, dict) else record
            if not isinstance(text, str | None):
                raise InputError(f'"{column}" is not text.')
            if len(text or "") > MAX_DOCUMENT:
                raise InputError(f"the document has over {MAX_DOCUMENT:,} characters. Split it.")
        except (ValueError, RecursionError):
            raise InputError(f"line {number} is not JSON. Each line must be one record.") from None
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        # JSON can spell half a character, which no tokenizer takes.
        yield (text or "").encode(errors="replace").decode()


def _parquet(file: Any, column: str) -> Iterator[str]:
    arrow, parquet = require("pyarrow", "gpt"), require("pyarrow.parquet", "gpt")
    try:
        yield from _rows(parquet.ParquetFile(file), column, 0)
    except MemoryError:
        raise
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"this is not a readable Parquet file ({error}).") from error


def _rows(table: Any, column: str, start: int) -> Iterator[str]:
    """A Parquet file's texts from row `start` on. The groups of rows before it are not read."""
    name = _field(table.schema_arrow.names, column)
    for group in range(table.num_row_groups):  # one at a time, so that nothing is read ahead
        count = table.metadata.row_group(group).num_rows
        if start < count:
            batches = table.iter_batches(1024, [group], [name], use_threads=False)
            texts = (text for batch in batches for text in batch.column(0).to_pylist())
            for text in itertools.islice(texts, start, None):
                if not isinstance(text, str | None):
                    raise InputError(f'"{name}" is not a column of text.')
                yield text or ""
        start = max(0, start - count)
