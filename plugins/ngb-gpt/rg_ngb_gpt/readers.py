"""Reads documents from plain text, JSON Lines and Parquet.

The messages here do not name the file. The caller puts its path before them.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from rgcore import InputError, require, suggest

SUFFIXES = (".txt", ".jsonl", ".parquet")
END_OF_TEXT = "<|endoftext|>"
MAX_DOCUMENT = 2**24  # characters; the tokenizer needs about a hundred bytes for each
MAX_LINE = 16 * MAX_DOCUMENT  # JSON takes up to 12 characters to spell one
ROWS_AT_A_TIME = 1024


def read_documents(path: Path, column: str, unit: str) -> Iterator[str]:
    """A file's documents, some of which may be blank.

    `column` is the field that holds the text in JSON Lines and Parquet. In plain text, `unit` says
    whether a document is the "file", a "paragraph" or a "line".
    """
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet(path, column)
        return
    with path.open(encoding="utf-8-sig") as file:
        if suffix == ".jsonl":
            yield from _jsonl(_lines(file), column)
        else:
            yield from _plain_text(_lines(file), unit)


def _lines(file: TextIO) -> Iterator[str]:
    """The file's lines. A huge one is refused before it can fill the memory."""
    while True:
        line = file.readline(MAX_LINE + 1)
        if not line:
            return
        if "\0" in line:
            raise InputError("it holds a NUL byte, so it is not UTF-8 text. Save it as UTF-8.")
        if len(line) > MAX_LINE:
            raise InputError(f"a line has over {MAX_LINE:,} characters. Split it.")
        yield line


class _DocumentBuffer:
    """Collects the pieces of one document after another."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0

    def add(self, piece: str) -> None:
        if self._size + len(piece.rstrip()) > MAX_DOCUMENT:
            raise InputError(
                f"a document has over {MAX_DOCUMENT:,} characters. "
                'Split it, or set data.documents to "paragraph" or "line".'
            )
        self._pieces.append(piece)
        self._size += len(piece)

    def add_blank_line(self) -> None:
        self._pieces.append("\n")

    def finish(self) -> str:
        """Return the document, without blank lines around it, and start the next."""
        text = "".join(self._pieces).rstrip().lstrip("\n")
        self._pieces.clear()
        self._size = 0
        return text


def _plain_text(lines: Iterable[str], unit: str) -> Iterator[str]:
    """A document ends with its unit, and wherever the text has END_OF_TEXT."""
    document = _DocumentBuffer()
    for line in lines:
        *endings, rest = line.split(END_OF_TEXT)
        for ending in endings:
            document.add(ending)
            yield document.finish()

        is_blank = not rest.strip()
        if is_blank:
            document.add_blank_line()
        else:
            document.add(rest)
        if unit == "line" or (unit == "paragraph" and is_blank):
            yield document.finish()
    yield document.finish()


def _jsonl(lines: Iterable[str], column: str) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            text = _text_of_record(json.loads(line), column)
        except (ValueError, RecursionError):
            raise InputError(f"line {number} is not JSON. Each line must be one record.") from None
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
        # JSON can spell half a character, which no tokenizer takes.
        yield text.encode(errors="replace").decode()


def _text_of_record(record: Any, column: str) -> str:
    """A record is an object with the text in a field, or the text alone. null is no text."""
    text = record
    if isinstance(record, dict):
        text = record[_field(list(record), column)]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError(f'"{column}" is not text.')
    if len(text) > MAX_DOCUMENT:
        raise InputError(f"the document has over {MAX_DOCUMENT:,} characters. Split it.")
    return text


def _parquet(path: Path, column: str) -> Iterator[str]:
    with path.open("rb") as file:
        arrow = require("pyarrow", "gpt")
        parquet = require("pyarrow.parquet", "gpt")
        try:
            yield from parquet_texts(parquet.ParquetFile(file), column, start=0)
        except MemoryError:  # Arrow's own is an ArrowException too, and says nothing of the file
            raise
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"this is not a readable Parquet file ({error}).") from error


def parquet_texts(table: Any, column: str, start: int) -> Iterator[str]:
    """A Parquet file's texts from row `start` on. The groups of rows before it are not read."""
    name = _field(table.schema_arrow.names, column)
    for group in range(table.num_row_groups):  # one at a time, so that nothing is read ahead
        rows = table.metadata.row_group(group).num_rows
        if start < rows:
            for text in itertools.islice(_row_group(table, group, name), start, None):
                if not isinstance(text, str | None):
                    raise InputError(f'"{name}" is not a column of text.')
                yield text or ""
        start = max(0, start - rows)


def _row_group(table: Any, group: int, column: str) -> Iterator[Any]:
    for batch in table.iter_batches(ROWS_AT_A_TIME, [group], [column], use_threads=False):
        yield from batch.column(0).to_pylist()


def _field(names: Sequence[str], wanted: str) -> str:
    """The name `wanted`, or else the only one that differs from it just in case or spaces."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if len(alike) != 1:
        raise InputError(f'there is no field "{wanted}" (data.column). {suggest(wanted, names)}')
    return alike[0]
