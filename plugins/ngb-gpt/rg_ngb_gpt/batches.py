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

    records: int  # blank ones too, which are no documents
    documents: list[np.ndarray]  # each with the token that ends it

    def save(self, path: Path) -> None:
        lengths = np.array([len(tokens) for tokens in self.documents], np.int64)
        tokens = np.concatenate([np.empty(0, np.uint16), *self.documents])
        np.savez(path, records=self.records, lengths=lengths, tokens=tokens)

    @classmethod
    def load(cls, path: Path) -> "TokenBatch | None":
        """None if it is missing, or was cut short or damaged: the archive has checksums."""
        try:
            with path.open("rb") as file, np.load(file) as saved:
                documents = np.split(saved["tokens"], saved["lengths"].cumsum())[:-1]
                return cls(int(saved["records"]), documents)
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None


def encoded(records: Iterator[str], tokenizer: Tokenizer) -> Iterator[TokenBatch]:
    dtype = token_type(tokenizer)
    while True:
        batch, size = [], 0
        for text in records:
            batch.append(text)
            if (size := size + len(text)) > CHARACTERS_AT_A_TIME:
                break
        if not batch:
            return
        documents = tokenizer.encode(list(filter(str.strip, batch)))
        yield TokenBatch(len(batch), [np.append(x, tokenizer.end).astype(dtype) for x in documents])


def downloaded(source: HubParquet, tokenizer: Tokenizer, folder: Path) -> Iterator[TokenBatch]:
    """The batches that an earlier attempt left in `folder`, and then the rest."""
    folder.mkdir(exist_ok=True)
    start = 0
    while batch := TokenBatch.load(folder / f"{start}.npz"):
        yield batch
        start += batch.records
    if start:
        note(f"Going on with the download after document {start:,}.")
    for batch in encoded(source.documents(start), tokenizer):
        batch.save(folder / f"{start}.npz")
        yield batch
        start += batch.records
