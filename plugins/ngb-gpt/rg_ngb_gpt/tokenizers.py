"""Text to tokens and back."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rgcore import RgError, first_line, require

from .retries import Retries

GPT2, GPT2_REVISION = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"
FILE = "tokenizer.json"


class Tokenizer(Protocol):
    """Turns text into tokens, and back."""

    name: str
    size: int  # the last token ends a document

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    """A token for each byte of UTF-8, and one that ends a document."""

    name, size = "bytes", 257

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


class Gpt2:
    """GPT-2's byte-pair encoding, from the hub."""

    name, size = f"{GPT2}@{GPT2_REVISION}", 50_257

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._bpe.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint16) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._bpe.decode(tokens))

    @functools.cached_property
    def _bpe(self) -> Any:
        bpe = require("tokenizers", "gpt").Tokenizer.from_file(_gpt2_file())
        bpe.encode_special_tokens = True  # "<|endoftext|>" inside a document is only text
        return bpe


def _gpt2_file() -> str:
    hub, retries = require("huggingface_hub", "gpt"), Retries()
    # Even for a cached file, a download may send a request, which a node with no network waits for.
    if isinstance(cached := hub.try_to_load_from_cache(GPT2, FILE, revision=GPT2_REVISION), str):
        return cached
    while True:
        try:
            return str(hub.hf_hub_download(GPT2, FILE, revision=GPT2_REVISION))
        except Exception as error:  # the hub's errors have no common base
            if not retries.waited_after(error):
                raise RgError(
                    f"Could not download the tokenizer of {GPT2}: {first_line(error)}\n"
                    'Try again with a connection, or set data.tokenizer = "bytes".'
                ) from error


TOKENIZERS: dict[str, type[Tokenizer]] = {"bytes": Bytes, "gpt2": Gpt2}
