"""Token splits on disk: built once under a lock, and checked at every use."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from rgcore import DamagedError, InputError, note, progress

from . import Corpus
from .batches import downloaded, encoded
from .documents import HubParquet, Source
from .tokenizers import Tokenizer, token_type


def cache_root(config: Corpus) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rg")
    return (config.cache or Path(os.environ.get("RG_CACHE") or usual)) / "corpora"


def open_splits(
    config: Corpus, source: Source, tokenizer: Tokenizer
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The memory-mapped splits, and the counts and SHA-256 of each."""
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
        lock = filelock.FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            note("Waiting for another process that is preparing this corpus.")
            lock.acquire()
        try:
            if not folder.exists():
                _prepare(folder, identity, config, source, tokenizer)
        finally:
            lock.release()
    dtype = token_type(tokenizer)
    splits = _verified(folder, identity, dtype.itemsize)
    return {name: np.memmap(folder / f"{name}.bin", dtype, "r") for name in splits}, splits


def _prepare(
    folder: Path, identity: Any, config: Corpus, source: Source, tokenizer: Tokenizer
) -> None:
    """Only a download that has not finished leaves anything behind."""
    kept = folder.with_suffix(".download")
    if isinstance(source, HubParquet):
        batches = downloaded(source, tokenizer, kept)
    else:
        batches = encoded(source.documents(), tokenizer)
    _build(folder, identity, config, (x for batch in batches for x in batch.documents))
    shutil.rmtree(kept, ignore_errors=True)


def _build(folder: Path, identity: Any, config: Corpus, documents: Iterator[np.ndarray]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        splits = _fill(partial, config, documents)
        with (partial / "meta.json").open("w") as file:
            json.dump({"identity": identity, "splits": splits}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _fill(folder: Path, config: Corpus, documents: Iterator[np.ndarray]) -> dict[str, Any]:
    """The rest of the document that fills a split is dropped, so none is in two."""
    needed, kept, seen = sum(config.sizes.values()), 0, 0
    splits, earlier = {}, set[bytes]()
    with progress("tokenizing", needed) as advance:
        for name, size in config.sizes.items():
            left, count, own, digest = size, 0, set(), hashlib.sha256()
            with (folder / f"{name}.bin").open("wb") as file:
                for document in documents:
                    seen += len(document)
                    if config.skip_repeats:
                        own.add(mark := hashlib.sha256(document.data).digest()[:12])
                        if mark in earlier:
                            continue
                    part = document[:left]
                    file.write(part.data)
                    digest.update(part.data)
                    left, kept, count = left - len(part), kept + len(part), count + 1
                    if count % 256 == 0:
                        advance(kept)
                    if not left:
                        break
                else:
                    raise InputError(_too_small(seen, kept, needed))
                file.flush()
                os.fsync(file.fileno())
            earlier |= own
            splits[name] = {"tokens": size, "documents": count, "sha256": digest.hexdigest()}
    return splits


def _too_small(seen: int, kept: int, needed: int) -> str:
    lost = (
        f" {seen - kept:,} of them cannot be used, since no document may be in two splits "
        "(data.documents says what a document is)."
    )
    return (
        f"The corpus has {seen:,} tokens, and the three splits need {needed:,}."
        f"{lost if seen > kept else ''} Add text, or lower data.train_tokens."
    )


def _verified(folder: Path, identity: dict[str, Any], token_bytes: int) -> dict[str, Any]:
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
