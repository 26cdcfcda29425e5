"""Documents as tokens, a batch at a time. A download's batches are kept, so that it can go on."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from rgcore import note

from .documents import HubParquet
from .tokenizers import Tokenizer, token_type

CHARACTERS_AT_A_TIME = 2**20


@attrs.frozen
class TokenBatch:
    """The tokens of some of a source's records."""

    records: int  # how many it covers, with blank ones, which give no documents
    documents: list[np.ndarray]  # each with the token that ends it

    def save(self, path: Path) -> None:
        lengths = np.array([len(tokens) for tokens in self.documents], np.int64)
        # The empty array is for a batch that has no documents.
        tokens = np.concatenate([np.empty(0, np.uint16), *self.documents])
        np.savez(path, records=self.records, lengths=lengths, tokens=tokens)

    @classmethod
    def load(cls, path: Path) -> "TokenBatch | None":
        """The saved batch, or None if it is missing or damaged. The archive has checksums."""
        try:
            with path.open("rb") as file, np.load(file) as saved:
                ends = saved["lengths"].cumsum()
                documents = np.split(saved["tokens"], ends)[:-1]
                return cls(int(saved["records"]), documents)
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None


def encoded(records: Iterator[str], tokenizer: Tokenizer) -> Iterator[TokenBatch]:
    """Tokenize the records, in batches that are large enough to keep the tokenizer busy."""
    dtype = token_type(tokenizer)
    for texts in _grouped(records):
        encodings = tokenizer.encode([text for text in texts if text.strip()])
        documents = [np.append(tokens, tokenizer.end).astype(dtype) for tokens in encodings]
        yield TokenBatch(len(texts), documents)


def _grouped(records: Iterator[str]) -> Iterator[list[str]]:
    group = []
    characters = 0
    for text in records:
        group.append(text)
        characters += len(text)
        if characters > CHARACTERS_AT_A_TIME:
            yield group
            group = []
            characters = 0
    if group:
        yield group


def downloaded(source: HubParquet, tokenizer: Tokenizer, folder: Path) -> Iterator[TokenBatch]:
    """The batches that an earlier attempt left in `folder`, and then the rest.

    Each batch's file is named for the number of its first record.
    """
    folder.mkdir(exist_ok=True)
    start = 0
    while True:
        saved = TokenBatch.load(folder / f"{start}.npz")
        if saved is None:
            break
        yield saved
        start += saved.records

    if start > 0:
        note(f"Going on with the download after document {start:,}.")
    for batch in encoded(source.documents(start), tokenizer):
        batch.save(folder / f"{start}.npz")
        yield batch
        start += batch.records
