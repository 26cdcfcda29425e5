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
MAX_MESSAGE = 400  # characters that are quoted from the library's own error


def load(options: Transformers, data: DataInfo) -> Any:
    """The pretrained model that the options name, or else a new one of their type."""
    if options.pretrained:
        with explained(f"model.pretrained: {options.pretrained} could not be loaded"):
            return _pretrained_model(options.pretrained, options, data)
    with explained(f'transformers cannot build a "{options.type}" with this model.config'):
        return _new_model(options, data)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Silence the library's warnings and progress bars, and make any error of it one message."""
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, RgError) or is_out_of_memory(error):
            raise
        message = " ".join(str(error).split())[:MAX_MESSAGE]
        advice = UNSET if "NoneType" in message else ""
        raise InputError(f"{what}. {type(error).__name__}: {message}{advice}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _new_model(options: Transformers, data: DataInfo) -> Any:
    cls = config_class(str(options.type), "model.type")
    config = configured(cls, from_data(cls, data), options.config or {})
    check_sizes(config, data)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _pretrained_model(source: str, options: Transformers, data: DataInfo) -> Any:
    place, revision = _place_and_revision(source)
    hub_options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}

    stored = PreTrainedConfig.get_config_dict(place, **hub_options)[0]
    if "model_type" not in stored:
        raise InputError(f"model.pretrained: {source} has no config.json with a model_type.")
    if stored.get("quantization_config"):
        raise InputError(f"model.pretrained: {source} is quantised, so it cannot be trained.")
    cls = config_class(stored["model_type"], "model.pretrained")
    config = configured(cls, stored, options.config or {})

    if options.check_tokenizer:
        _check_tokenizer(source, _vocabulary(place, hub_options), data)
    check_sizes(config, data)

    loaded: Any = AutoModelForCausalLM.from_pretrained(
        place,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        **hub_options,
    )
    module, report = loaded
    _check_all_loaded(source, report)
    return module


def _place_and_revision(source: str) -> tuple[str, str | None]:
    """Split ID@REVISION. A folder is taken whole, even if its name has an @."""
    if Path(source).is_dir():
        return source, None
    place, _, revision = source.partition("@")
    looks_like_path = place.startswith(("/", ".", "~"))
    if Path(place).is_file() or (looks_like_path and not Path(place).is_dir()):
        raise InputError(f"model.pretrained: {source} is not a folder.")
    return place, revision or None


def _check_all_loaded(source: str, report: dict[str, Any]) -> None:
    """Refuse a model that has tensors for which the checkpoint had no weights."""
    mismatched = {entry[0] for entry in report["mismatched_keys"]}
    lacking = sorted(mismatched.union(report["missing_keys"]))
    if lacking:
        raise InputError(
            f"model.pretrained: {source} has no weights of the right shape for {len(lacking)} of "
            f"the model's tensors, such as {lacking[0]}. They would start at random."
        )


def _vocabulary(place: str, hub_options: dict[str, Any]) -> dict[str, int]:
    """The model's own vocabulary, which is empty if it comes without a tokenizer."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(place, **hub_options)
    except (OSError, ValueError, TypeError, ImportError):
        return {}
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    # Without files, transformers makes up a tokenizer that has only the special tokens.
    if vocabulary.keys() <= set(tokenizer.all_special_tokens):
        return {}
    return vocabulary


def _check_tokenizer(source: str, vocabulary: dict[str, int], data: DataInfo) -> None:
    """Refuse data unless each of its tokens has the same number in the model's vocabulary."""
    unknown = f"rg cannot tell whether the data's tokens are those of {source}"
    if data.vocabulary is None:
        raise InputError(f"{unknown}: the data set's info has no vocabulary(). {UNCHECKED}")
    if not vocabulary:
        raise InputError(f"{unknown}: no tokenizer could be loaded from there. {UNCHECKED}")
    if not data.vocabulary().items() <= vocabulary.items():
        raise InputError(
            f"The data's tokens are not those that {source} was trained on. "
            f'Set data.tokenizer = "{source}".'
        )
