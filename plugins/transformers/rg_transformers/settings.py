"""Turns a spec's `config` table into a config of transformers, and checks its keys.

By itself, transformers would take a misspelt key and ignore it. Throughout, `cls` is a config
class such as LlamaConfig. It may have aliases for its keys, and sub-configs with their own classes.
"""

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
    """The config class of a causal model's type. `where` is the spec's key, for messages."""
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
    for key in CONTEXT_KEYS:
        wanted[key] = data.input_size
    # The default is a token of another tokenizer, and its embedding would never be trained.
    wanted["pad_token_id"] = None

    known = _keys(cls)
    return {key: value for key, value in _unaliased(cls, wanted).items() if key in known}


def configured(cls: Any, base: Table, given: Table) -> Any:
    """The config that has the user's `given` values, and those of `base` for the rest."""
    problems = list(_problems(cls, given, "model.config"))
    if problems:
        raise InputError("\n".join(problems))

    config = cls.from_dict(copy.deepcopy(_merged(cls, base, given)))
    _check_implementations(config)
    if "rope_theta" in given:
        _check_rope_theta(config, given["rope_theta"])
    return config


def check_sizes(config: Any, data: DataInfo) -> None:
    """Refuse a model whose vocabulary or context is too small for the data."""
    text = config.get_text_config(decoder=True)
    if text.vocab_size < data.classes:
        raise InputError(
            f"The model has a vocabulary of {text.vocab_size:,} tokens, "
            f"and the data's has {data.classes:,}."
        )
    for key in CONTEXT_KEYS:
        limit = getattr(text, key, None)
        if limit and 0 < limit < data.input_size:  # a negative limit stands for none
            raise InputError(
                f"The model's {key} is {limit:,}, and the data's windows have "
                f"{data.input_size:,} tokens. Lower data.context."
            )


def _keys(cls: Any) -> set[str]:
    """The keys that a user may set. Those of the base class say how a model is called or saved."""
    keys: set[str] = set()
    for ancestor in cls.__mro__[: cls.__mro__.index(PreTrainedConfig)]:
        keys.update(inspect.get_annotations(ancestor))
    keys |= inspect.signature(cls.__init__).parameters.keys() - {"self", "args", "kwargs"}
    keys -= inspect.get_annotations(PreTrainedConfig).keys()

    if "rope_parameters" in keys:
        keys.add("rope_theta")
    keys.update(IMPLEMENTATIONS)
    return keys


def _unaliased(cls: Any, table: Table) -> Table:
    return {cls.attribute_map.get(key, key): value for key, value in table.items()}


def _sub_class(cls: Any, key: str, table: Table | None = None) -> Any:
    """The class of a sub-config: the one that its table names, or else the default one."""
    if table and table.get("model_type"):
        return CONFIG_MAPPING[table["model_type"]]
    declared = cls.sub_configs[key]
    if issubclass(declared, PreTrainedConfig):
        return declared
    return type(getattr(cls(), key))  # it is declared as AutoConfig


def _problems(cls: Any, given: Table, path: str) -> Iterator[str]:
    """A message for each key that is unknown, or is given under two names."""
    known = _keys(cls)
    known |= {alias for alias, key in cls.attribute_map.items() if key in known}
    for key, value in given.items():
        real_key = cls.attribute_map.get(key, key)
        if key not in known and key != "model_type":
            yield f"{path}.{key} is not an option of {cls.__name__}. {suggest(key, known)}"
        elif real_key != key and real_key in given:
            yield f"{path}: {key} is another name for {real_key}. Give only one."
        elif key in cls.sub_configs and isinstance(value, dict):
            yield from _problems(_sub_class(cls, key, value), value, f"{path}.{key}")
        elif key == "rope_parameters" and isinstance(value, dict):
            yield from _rope_problems(value, f"{path}.{key}")


def _rope_problems(given: Table, path: str) -> Iterator[str]:
    known = {*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate", "type"}
    for key, value in given.items():
        if isinstance(value, dict):  # the parameters of one kind of layer
            yield from _rope_problems(value, f"{path}.{key}")
        elif key not in known:
            yield f"{path}.{key} is not an option. {suggest(key, known)}"


def _merged(cls: Any, base: Table, given: Table) -> Table:
    """`given` laid over `base`, and likewise within each sub-config."""
    base = _unaliased(cls, base)
    given = _unaliased(cls, given)
    for key in cls.sub_configs:
        if isinstance(base.get(key), dict) and isinstance(given.get(key), dict):
            sub_class = _sub_class(cls, key, base[key])
            given[key] = _merged(sub_class, base[key], given[key])
    return base | given


def _check_rope_theta(config: Any, theta: float) -> None:
    """Refuse a top-level rope_theta that the config has ignored."""
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return
    # The parameters are one table, or a table for each kind of layer.
    tables = [table for table in (rope, *rope.values()) if isinstance(table, dict)]
    if not any(table.get("rope_theta") == theta for table in tables):
        raise InputError("model.config: this model takes rope_theta only inside rope_parameters.")


def _check_implementations(config: Any) -> None:
    """Refuse a kernel that could come from the hub, in the config or any sub-config."""
    for key, allowed in IMPLEMENTATIONS.items():
        chosen = getattr(config, f"_{key}", None)
        if chosen is not None and chosen not in allowed:
            raise InputError(
                f'model.config.{key} is "{chosen}", and rg runs no remote kernels. '
                f"Choose from: {', '.join(allowed)}."
            )
    for key in config.sub_configs:
        sub_config = getattr(config, key, None)
        if sub_config:
            _check_implementations(sub_config)
