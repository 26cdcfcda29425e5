"""Makes the module that a spec asks for, in float32. It never runs a repository's own code."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.utils import logging

from rgcore import DataInfo, InputError, RgError, is_out_of_memory

from . import Transformers
from .settings import check_sizes, config_class, configured, from_data

UNCHECKED = "If you know that they are, set model.check_tokenizer = false."
UNSET = "\nIt seems to need a key that has no value, such as model.config.pad_token_id."
MAX_MESSAGE = 400  # characters of a library's own


def load(options: Transformers, data: DataInfo) -> Any:
    if options.pretrained:
        with explained(f"model.pretrained: {options.pretrained} could not be loaded"):
            return _pretrained(options.pretrained, options, data)
    with explained(f'transformers cannot build a "{options.type}" with this model.config'):
        cls = config_class(str(options.type), "model.type")
        config = configured(cls, from_data(cls, data), options.config or {})
        check_sizes(config, data)
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """One message in place of the library's warnings, progress bars and errors of any type."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, RgError) or is_out_of_memory(error):
            raise
        words = " ".join(str(error).split())[:MAX_MESSAGE]
        advice = UNSET if "NoneType" in words else ""
        raise InputError(f"{what}. {type(error).__name__}: {words}{advice}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _pretrained(source: str, options: Transformers, data: DataInfo) -> Any:
    place, _, revision = (source, "", "") if Path(source).is_dir() else source.partition("@")
    if Path(place).is_file() or (not Path(place).is_dir() and place.startswith(("/", ".", "~"))):
        raise InputError(f"model.pretrained: {source} is not a folder.")
    where: dict[str, Any] = {"revision": revision or None, "trust_remote_code": False}
    stored = PreTrainedConfig.get_config_dict(place, **where)[0]
    if "model_type" not in stored:
        raise InputError(f"model.pretrained: {source} has no config.json with a model_type.")
    if stored.get("quantization_config"):
        raise InputError(f"model.pretrained: {source} is quantised, so it cannot be trained.")
    cls = config_class(stored["model_type"], "model.pretrained")
    config = configured(cls, stored, options.config or {})
    if options.check_tokenizer:
        _check_tokenizer(source, _vocabulary(place, where), data)
    check_sizes(config, data)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        place,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        **where,
    )
    module, report = loaded
    if lacking := sorted({*report["missing_keys"], *(x[0] for x in report["mismatched_keys"])}):
        raise InputError(
            f"model.pretrained: {source} has no weights of the right shape for {len(lacking)} of "
            f"the model's tensors, such as {lacking[0]}. They would start at random."
        )
    return module


def _vocabulary(place: str, where: dict[str, Any]) -> dict[str, int]:
    """Empty if the model comes without a tokenizer."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(place, **where)
    except (OSError, ValueError, TypeError, ImportError):
        return {}
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    # Without files, transformers makes one up that has only the special tokens.
    return {} if vocabulary.keys() <= set(tokenizer.all_special_tokens) else vocabulary


def _check_tokenizer(source: str, own: dict[str, int], data: DataInfo) -> None:
    unknown = f"rg cannot tell whether the data's tokens are those of {source}"
    if data.vocabulary is None:
        raise InputError(f"{unknown}: the data set's info has no vocabulary(). {UNCHECKED}")
    if not own:
        raise InputError(f"{unknown}: no tokenizer could be loaded from there. {UNCHECKED}")
    if not data.vocabulary().items() <= own.items():
        raise InputError(
            f"The data's tokens are not those that {source} was trained on. "
            f'Set data.tokenizer = "{source}".'
        )
