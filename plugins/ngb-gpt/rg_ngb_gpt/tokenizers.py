"""Text to tokens and back."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rgcore import RgError, first_line, require

GPT2, GPT2_REVISION = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"


class Tokenizer(Protocol):
    name: str
    size: int  # the last token ends a document

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Bytes:
    name, size = "bytes", 257

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


class Gpt2:
    name, size = f"{GPT2}@{GPT2_REVISION}", 50_257

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._bpe.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint16) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._bpe.decode(tokens))

    @functools.cached_property
    def _bpe(self) -> Any:
        hub, library = require("huggingface_hub", "gpt"), require("tokenizers", "gpt")
        try:
            file = hub.hf_hub_download(GPT2, "tokenizer.json", revision=GPT2_REVISION)
        except Exception as error:  # the hub's errors have no common base
            raise RgError(
                f"Could not download the tokenizer of {GPT2}: {first_line(error)}\n"
                'Try again with a connection, or set data.tokenizer = "bytes".'
            ) from error
        bpe = library.Tokenizer.from_file(file)
        bpe.encode_special_tokens = True  # "<|endoftext|>" inside a document is only text
        return bpe


TOKENIZERS: dict[str, type[Tokenizer]] = {"bytes": Bytes, "gpt2": Gpt2}
