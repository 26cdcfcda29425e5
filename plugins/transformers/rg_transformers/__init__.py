"""Causal language models from transformers, for rg."""

from pathlib import Path
from typing import Any

import attrs

import rgcore
from rgcore import option

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class Transformers:
    """Any causal language model of the transformers library, new or pretrained."""

    type: str | None = option(None, 'A new model of this kind, such as "llama".', one_of="source")
    pretrained: str | None = option(
        None, "Or a trained one: a folder, or ID[@REVISION] on the hub.", one_of="source"
    )
    config: dict[str, Any] | None = option(
        None, "Keys of its config class. A new model's vocabulary and context come from the data."
    )
    check_tokenizer: bool = option(
        True, "Refuse a pretrained model unless the data's tokens are known to be its own."
    )

    def __attrs_post_init__(self) -> None:
        if not (self.type or self.pretrained):
            raise ValueError('give a type, such as "llama", or pretrained, a folder or a hub ID.')
        if self.pretrained:
            folder = Path(self.pretrained).expanduser()
            if folder.is_dir():
                # The path is made absolute, so that the stored spec runs from any folder.
                object.__setattr__(self, "pretrained", str(folder.absolute()))

    def build(self, data: rgcore.DataInfo) -> rgcore.Model:
        if data.kind != "tokens":
            raise rgcore.InputError(
                f"transformers models tokens, and this data set holds {data.kind}."
            )
        rgcore.require("transformers", "transformers")
        from .loading import load
        from .model import CausalModel

        return CausalModel(load(self, data), data)


@rgcore.hookimpl
def rg_models() -> dict[str, type]:
    return {"transformers": Transformers}
