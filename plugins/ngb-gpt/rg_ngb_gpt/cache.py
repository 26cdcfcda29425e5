"""Token splits on disk: built once under a lock, and checked at every use.

A corpus's KEY is a digest of all that decides its tokens. Its folder's name says how far it is:

    KEY.download   the tokenized batches of a download, kept so that a later attempt can go on
    KEY.partial    splits that are being written, which a later attempt discards
    KEY            the finished splits, train.bin and the like, and their digests in meta.json

The last comes from the second by a rename, so whoever finds it needs no lock.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import filelock
import numpy as np

from rgcore import DamagedError, InputError, note, progress

from . import Corpus
from .batches import downloaded, encoded
from .documents import HubParquet, Source
from .tokenizers import Tokenizer, token_type


class SplitInfo(TypedDict):
    """What meta.json records of one split."""

    tokens: int
    documents: int
    sha256: str


def cache_root(config: Corpus) -> Path:
    """The folder of all corpora: under data.cache, $RG_CACHE or the user's cache."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = config.cache or os.environ.get("RG_CACHE") or Path(user_cache, "rg")
    return Path(root, "corpora")


def open_splits(
    config: Corpus, source: Source, tokenizer: Tokenizer
) -> tuple[dict[str, np.ndarray], dict[str, SplitInfo]]:
    """The memory-mapped splits, and the counts and SHA-256 of each. They are built if need be."""
    identity = {
        "version": 1,
        "source": source.identity(),
        "tokenizer": tokenizer.name,
        "tokens": config.sizes,
        "skip_repeats": config.skip_repeats,
    }
    key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    folder = cache_root(config) / key[:24]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = _acquired_lock(folder.with_suffix(".lock"))
        try:
            if not folder.exists():  # the lock's last holder may have built it
                _prepare(folder, identity, config, source, tokenizer)
        finally:
            lock.release()

    dtype = token_type(tokenizer)
    infos = _verified(folder, identity, dtype.itemsize)
    splits: dict[str, np.ndarray] = {}
    for name in infos:
        splits[name] = np.memmap(folder / f"{name}.bin", dtype, "r")
    return splits, infos


def _acquired_lock(path: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        note("Waiting for another process that is preparing this corpus.")
        lock.acquire()
    return lock


def _prepare(
    folder: Path, identity: Any, config: Corpus, source: Source, tokenizer: Tokenizer
) -> None:
    """Tokenize the source into `folder`. Only an unfinished download leaves anything else."""
    download = folder.with_suffix(".download")
    if isinstance(source, HubParquet):
        batches = downloaded(source, tokenizer, download)
    else:
        batches = encoded(source.documents(), tokenizer)
    documents = itertools.chain.from_iterable(batch.documents for batch in batches)
    _build(folder, identity, config, documents)
    shutil.rmtree(download, ignore_errors=True)


def _build(folder: Path, identity: Any, config: Corpus, documents: Iterator[np.ndarray]) -> None:
    """Write the splits and meta.json, so that `folder` is whole or absent."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        splits = {}
        with progress("tokenizing", sum(config.sizes.values())) as advance:
            splitter = _Splitter(config, documents, advance)
            for name, size in config.sizes.items():
                with (partial / f"{name}.bin").open("wb") as file:
                    splits[name] = splitter.write_split(file, size)
                    _sync(file)

        meta = {"identity": identity, "splits": splits}
        with (partial / "meta.json").open("wb") as file:
            file.write(json.dumps(meta, indent=2).encode())
            _sync(file)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


class _Splitter:
    """Deals a stream of documents out to one split after another, so that none is in two."""

    def __init__(
        self, config: Corpus, documents: Iterator[np.ndarray], advance: Callable[[int], object]
    ) -> None:
        self._config = config
        self._documents = documents
        self._advance = advance
        self._tokens_seen = 0
        self._tokens_written = 0
        self._in_earlier_splits: set[bytes] = set()  # the documents' fingerprints

    def write_split(self, file: BinaryIO, size: int) -> SplitInfo:
        """Write the next `size` tokens. The rest of the document that fills them is dropped."""
        digest = hashlib.sha256()
        fingerprints = set()
        count = 0
        missing = size
        while missing > 0:
            document = self._next_document()
            if self._config.skip_repeats:
                fingerprint = hashlib.sha256(document.data).digest()[:12]
                if fingerprint in self._in_earlier_splits:
                    continue
                fingerprints.add(fingerprint)

            part = document[:missing]
            file.write(part.data)
            digest.update(part.data)
            missing -= len(part)
            self._tokens_written += len(part)
            count += 1
            if count % 256 == 0:
                self._advance(self._tokens_written)

        self._in_earlier_splits |= fingerprints
        return SplitInfo(tokens=size, documents=count, sha256=digest.hexdigest())

    def _next_document(self) -> np.ndarray:
        document = next(self._documents, None)
        if document is None:
            raise InputError(self._too_small_message())
        self._tokens_seen += len(document)
        return document

    def _too_small_message(self) -> str:
        needed = sum(self._config.sizes.values())
        lost = self._tokens_seen - self._tokens_written
        message = (
            f"The corpus has {self._tokens_seen:,} tokens, and the three splits need {needed:,}."
        )
        if lost > 0:
            message += (
                f" {lost:,} of them cannot be used, since no document may be in two splits "
                "(data.documents says what a document is)."
            )
        return f"{message} Add text, or lower data.train_tokens."


def _verified(folder: Path, identity: dict[str, Any], token_bytes: int) -> dict[str, SplitInfo]:
    """What meta.json records of each split, once the files are found to agree with it."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        if meta["identity"] != identity:
            raise ValueError("it was made from another corpus or with other settings")
        for name, size in identity["tokens"].items():
            with (folder / f"{name}.bin").open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                if file.tell() != size * token_bytes:
                    raise ValueError(f"{name}.bin does not hold {size:,} tokens")
            if digest != meta["splits"][name]["sha256"]:
                raise ValueError(f"{name}.bin fails its SHA-256")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(
            f"The token cache {folder} is damaged: {error}. Delete it, and it will be made again."
        ) from error
    return {name: meta["splits"][name] for name in identity["tokens"]}
