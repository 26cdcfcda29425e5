"""A spec's `config` table as a config of transformers, which by itself would take any key."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rgcore import DataInfo, InputError, suggest

Table = dict[str, Any]
# Any other choice may fetch a kernel from the hub, which is remote code.
IMPLEMENTATIONS = {
    "attn_implementation": ("eager", "sdpa"),
    "experts_implementation": ("eager", "grouped_mm", "batched_mm"),
}
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def config_class(kind: str, where: str) -> Any:
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if kind in CONFIG_MAPPING:
            raise InputError(f'{where}: "{kind}" is not a causal language model.')
        raise InputError(
            f'{where}: transformers has no model of type "{kind}", and rg runs no remote code. '
            + suggest(kind, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        )
    return CONFIG_MAPPING[kind]


def from_data(cls: Any, data: DataInfo) -> Table:
    """What a new model takes from its data, and not from the defaults of its class."""
    if "text_config" in cls.sub_configs:
        return {"text_config": from_data(_sub_class(cls, "text_config"), data)}
    wanted: Table = {"vocab_size": data.classes, "is_decoder": True}
    wanted |= dict.fromkeys(CONTEXT_KEYS, data.input_size)
    # The default is a token of another tokenizer, and its embedding would never be trained.
    wanted["pad_token_id"] = None
    return {key: value for key, value in _unaliased(cls, wanted).items() if key in _keys(cls)}


def configured(cls: Any, base: Table, given: Table) -> Any:
    """The config with the values of `base`, apart from those `given`."""
    if problems := list(_problems(cls, given, "model.config")):
        raise InputError("\n".join(problems))
    config = cls.from_dict(copy.deepcopy(_merged(cls, base, given)))
    _check_implementations(config)
    rope = getattr(config, "rope_parameters", None) or {}
    thetas = [x.get("rope_theta") for x in (rope, *rope.values()) if isinstance(x, dict)]
    if rope and "rope_theta" in given and given["rope_theta"] not in thetas:
        raise InputError("model.config: this model takes rope_theta only inside rope_parameters.")
    return config


def check_sizes(config: Any, data: DataInfo) -> None:
    text = config.get_text_config(decoder=True)
    if (size := text.vocab_size) < data.classes:
        raise InputError(
            f"The model has a vocabulary of {size:,} tokens, and the data's has {data.classes:,}."
        )
    for key in CONTEXT_KEYS:
        if 0 < (limit := getattr(text, key, None) or 0) < data.input_size:
            raise InputError(
                f"The model's {key} is {limit:,}, and the data's windows have "
                f"{data.input_size:,} tokens. Lower data.context."
            )


def _keys(cls: Any) -> set[str]:
    """Its own fields. Those of the base class say how a model is called or saved."""
    classes = cls.__mro__[: cls.__mro__.index(PreTrainedConfig)]
    keys = {key for each in classes for key in inspect.get_annotations(each)}
    keys |= inspect.signature(cls.__init__).parameters.keys() - {"self", "args", "kwargs"}
    keys -= inspect.get_annotations(PreTrainedConfig).keys()
    return keys | ({"rope_theta"} if "rope_parameters" in keys else set()) | set(IMPLEMENTATIONS)


def _unaliased(cls: Any, table: Table) -> Table:
    return {cls.attribute_map.get(key, key): value for key, value in table.items()}


def _sub_class(cls: Any, key: str, table: Table | None = None) -> Any:
    if kind := (table or {}).get("model_type"):
        return CONFIG_MAPPING[kind]
    declared = cls.sub_configs[key]
    return declared if issubclass(declared, PreTrainedConfig) else type(getattr(cls(), key))


def _problems(cls: Any, given: Table, path: str) -> Iterator[str]:
    known = _keys(cls)
    known |= {alias for alias, key in cls.attribute_map.items() if key in known}
    for key, value in given.items():
        if key not in known and key != "model_type":
            yield f"{path}.{key} is not an option of {cls.__name__}. {suggest(key, known)}"
        elif (twin := cls.attribute_map.get(key, key)) != key and twin in given:
            yield f"{path}: {key} is another name for {twin}. Give only one."
        elif key in cls.sub_configs and isinstance(value, dict):
            yield from _problems(_sub_class(cls, key, value), value, f"{path}.{key}")
        elif key == "rope_parameters" and isinstance(value, dict):
            yield from _rope_problems(value, f"{path}.{key}")


def _rope_problems(given: Table, path: str) -> Iterator[str]:
    known = {*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate", "type"}
    for key, value in given.items():
        if isinstance(value, dict):  # for one kind of layer
            yield from _rope_problems(value, f"{path}.{key}")
        elif key not in known:
            yield f"{path}.{key} is not an option. {suggest(key, known)}"


def _merged(cls: Any, base: Table, given: Table) -> Table:
    base, given = _unaliased(cls, base), _unaliased(cls, given)
    for key in cls.sub_configs:
        if isinstance(base.get(key), dict) and isinstance(given.get(key), dict):
            given[key] = _merged(_sub_class(cls, key, base[key]), base[key], given[key])
    return base | given


def _check_implementations(config: Any) -> None:
    for key, allowed in IMPLEMENTATIONS.items():
        if (chosen := getattr(config, f"_{key}", None)) not in (None, *allowed):
            raise InputError(
                f'model.config.{key} is "{chosen}", and rg runs no remote kernels. '
                f"Choose from: {', '.join(allowed)}."
            )
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            _check_implementations(part)
