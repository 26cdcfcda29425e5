"""Text to tokens and back."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rgcore import InputError, RgError, first_line, require

from .retries import Retries

GPT2 = "openai-community/gpt2"
GPT2_REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
FILE = "tokenizer.json"


class Tokenizer(Protocol):
    """Turns text into tokens, and back."""

    name: str  # it identifies the tokens in the cache and in a run
    size: int  # of the vocabulary
    end: int  # the token that ends a document

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def vocabulary(self) -> dict[str, int]: ...


class Bytes:
    """A token for each byte of UTF-8, and one that ends a document."""

    name = "bytes"
    size = 257
    end = 256

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")

    def vocabulary(self) -> dict[str, int]:
        return {f"<0x{byte:02X}>": byte for byte in range(256)}


class _Subwords:
    """A tokenizer of the `tokenizers` library."""

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._ready.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._ready.decode(tokens))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._ready.get_vocab())

    def _load(self) -> Any:
        raise NotImplementedError

    @functools.cached_property
    def _ready(self) -> Any:
        """The library's tokenizer. It loads at first use, since that may need a download."""
        tokenizer = self._load()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # "<|endoftext|>" inside a document is only text
        return tokenizer


class Gpt2(_Subwords):
    """GPT-2's byte-pair encoding, from the hub."""

    name = f"{GPT2}@{GPT2_REVISION}"
    size = 50_257
    end = 50_256

    def _load(self) -> Any:
        return require("tokenizers", "gpt").Tokenizer.from_file(_gpt2_file())


class OfModel(_Subwords):
    """The tokenizer that transformers loads from a folder, or for OWNER/NAME[@REVISION]."""

    def __init__(self, source: str) -> None:
        pretrained = _from_pretrained(source)
        self._backend = pretrained.backend_tokenizer
        vocabulary = self.vocabulary()
        # From config.json alone, transformers makes up a tokenizer with only the special tokens.
        if vocabulary.keys() <= set(pretrained.all_special_tokens):
            raise InputError(f"data.tokenizer: {source} has no tokenizer's files.")

        end = pretrained.eos_token_id
        if end is None:
            end = pretrained.sep_token_id
        if end is None:
            raise InputError(f"data.tokenizer: {source} has no eos_token to end a document with.")
        self.end = int(end)
        self.size = max(vocabulary.values()) + 1

        # It is named by its contents, since a folder or a branch may change.
        contents = f"{end} {self._ready.to_str()}"
        self.name = "sha256:" + hashlib.sha256(contents.encode()).hexdigest()

    def _load(self) -> Any:
        return self._backend


def _from_pretrained(source: str) -> Any:
    """A tokenizer of transformers, which must be one that the `tokenizers` library backs."""
    place = source
    revision = ""
    if not Path(source).is_dir():
        place, _, revision = source.partition("@")

    loader = require("transformers", "transformers").AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(
            place, revision=revision or None, trust_remote_code=False
        )
        _ = tokenizer.backend_tokenizer  # one that is written in Python has none
    except Exception as error:  # the hub's errors have no common base
        raise InputError(
            f"data.tokenizer: no tokenizer could be loaded from {source}: {first_line(error)}"
        ) from error
    return tokenizer


def _gpt2_file() -> str:
    """The path of GPT-2's tokenizer.json, which is downloaded if it is not in the hub's cache."""
    hub = require("huggingface_hub", "gpt")
    # Even for a cached file, a download may send a request, which a node with no network waits for.
    cached = hub.try_to_load_from_cache(GPT2, FILE, revision=GPT2_REVISION)
    if isinstance(cached, str):
        return cached

    retries = Retries()
    while True:
        try:
            return str(hub.hf_hub_download(GPT2, FILE, revision=GPT2_REVISION))
        except Exception as error:  # the hub's errors have no common base
            if not retries.waited_after(error):
                raise RgError(
                    f"Could not download the tokenizer of {GPT2}: {first_line(error)}\n"
                    'Try again with a connection, or set data.tokenizer = "bytes".'
                ) from error


def open_tokenizer(name: str) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    if name == "bytes":
        return Bytes()
    if name == "gpt2":
        return Gpt2()
    return OfModel(name)


def token_type(tokenizer: Tokenizer) -> np.dtype:
    """The smallest unsigned type that holds the tokens, as they are stored on disk."""
    return np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
