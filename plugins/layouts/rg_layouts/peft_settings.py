"""What PEFT's config says about a LoRA adapter: its rank, its scale, and how it started."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rgcore import Inventory, Tensors

from .common import UnreadableError
from .configs import Config, is_positive_int, subtable
from .names import leaf, owner

MERGE = "Merge it into the model, as merge_and_unload() does, and inspect that"
STATE_SCALE = "State its scale, alpha / r, with --layout GLOB=lora:SCALE"
_NO_SETTING = f"adapter_config.json does not give its rank and alpha. {STATE_SCALE}"
MAX_STACKS = 6  # in one layer; every order of them is tried
# The values of init_lora_weights that leave the base weight as it was, besides True and False.
_KEEPING_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
# Those that move a part of the base weight into the adapter, with the names of their methods.
_TAKING_FROM_THE_BASE = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}


class Setting(NamedTuple):
    """The rank and alpha of one layer or parameter. A file may give them any type."""

    rank: Any
    alpha: Any


def why_not_the_change(inventory: Inventory, config: Config, stem: str, adapter: str) -> str | None:
    """Why B A is not the adapter's change to its layer, or None if it is.

    Some initialisations move a part of the base weight into B A, which then holds more than the
    change. Neither the layer nor its file keeps the first B A, so that part cannot be taken out.
    """
    start = config.get("init_lora_weights")
    if hasattr(inventory.layers.get(stem), "active_adapters"):
        live_config = _live_config(inventory, stem, adapter)
        if live_config is None:
            return (
                "only PEFT's config tells whether its B A is the change to the layer, and this "
                "part of the model has none. Hand rg the whole model"
            )
        start = getattr(live_config, "init_lora_weights", True)

    if not isinstance(start, str) or start.lower() in _KEEPING_THE_BASE:
        return None
    method = _TAKING_FROM_THE_BASE.get(start.lower().partition("_niter")[0])
    if method is None:
        return (
            f'rg does not know whether init_lora_weights="{start[:40]}" alters the base weight, '
            f"so its B A may not be the change to the layer. {MERGE}"
        )
    return (
        f"{method} started its adapter with a part of the base weight, so B A is not the change "
        f"to the layer. {MERGE} beside the base model"
    )


def _live_config(inventory: Inventory, name: str, adapter: str) -> Any:
    """The adapter's config, from the nearest module around the layer that has it, or None."""
    while name:
        name = owner(name)
        configs = getattr(inventory.layers.get(name), "peft_config", None)
        if isinstance(configs, Mapping) and adapter in configs:
            return configs[adapter]
    return None


def saved_rank_and_scale(
    tensors: Tensors, config: Config, stem: str, rows: int
) -> tuple[int, float]:
    """A saved pair's rank and scale. Its A has `rows`: the rank, times any number of experts."""
    layer = stem.removeprefix("base_model.model.")
    setting = _setting(config, layer)
    may_be_stacked = setting.rank != rows or leaf(layer) in ("experts", "base_layer")
    if config.get("target_parameters") and may_be_stacked:
        setting = _setting_of_a_stack(tensors, config, stem)
    elif setting.rank != rows:
        raise UnreadableError(_NO_SETTING)
    if type(setting.rank) is not int or type(setting.alpha) not in (int, float):
        raise UnreadableError(_NO_SETTING)

    divisor = math.sqrt(setting.rank) if config.get("use_rslora") else setting.rank
    return setting.rank, float(setting.alpha / divisor)


def _setting_of_a_stack(tensors: Tensors, config: Config, stem: str) -> Setting:
    """The setting of a pair that adapts a stack of experts.

    PEFT nests one wrapper in another for each stack of a layer, and does not save their order. But
    all stacks of a layer have the same number of experts. That tells which pair has which rank, as
    where PEFT has doubled the rank for a fused gate and up.
    """
    outermost = re.sub(r"(\.base_layer)+$", "", stem)
    rows = _rows_by_wrapper(tensors, outermost)
    settings = _settings_of_targets(config, outermost.removeprefix("base_model.model."))

    # Try each way to deal the settings out to the wrappers.
    possible = []
    if stem in rows and len(settings) <= MAX_STACKS:
        for order in itertools.permutations(settings, len(rows)):
            dealt = dict(zip(rows, order, strict=True))
            expert_counts = {rows[wrapper] / dealt[wrapper].rank for wrapper in rows}
            if len(expert_counts) == 1 and expert_counts.pop().is_integer():
                possible.append(dealt[stem])

    if not possible or any(setting != possible[0] for setting in possible):
        raise UnreadableError(
            "it adapts a stack of experts in a way that only the live model tells"
        )
    return possible[0]


def _rows_by_wrapper(tensors: Tensors, outermost: str) -> dict[str, int]:
    """The number of rows of A in each of a layer's nested wrappers."""
    rows = {}
    for depth in range(MAX_STACKS):
        wrapper = outermost + ".base_layer" * depth
        half = tensors.get(f"{wrapper}.lora_A.weight")
        if half is not None and half.shape:
            rows[wrapper] = half.shape[0]
    return rows


def _settings_of_targets(config: Config, layer: str) -> list[Setting]:
    """One setting for each parameter that this layer may have among the config's targets."""
    targets = config["target_parameters"]
    if not isinstance(targets, list):
        return []

    parameters = set()
    for target in map(str, targets):
        parameter = f"{layer}.{leaf(target)}"
        if f".{parameter}".endswith(f".{target}"):
            parameters.add(parameter)
    settings = [_setting(config, parameter) for parameter in sorted(parameters)]
    return [setting for setting in settings if is_positive_int(setting.rank)]


def _setting(config: Config, name: str) -> Setting:
    rank = _by_pattern(subtable(config, "rank_pattern"), name, config.get("r"))
    alpha = _by_pattern(subtable(config, "alpha_pattern"), name, config.get("lora_alpha"))
    return Setting(rank, alpha)


def _by_pattern(patterns: Config, name: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of the name, as PEFT finds it."""
    for expression, value in patterns.items():
        try:
            if re.match(rf"(.*\.)?({expression})$", name):
                return value
        except re.error:
            return None
    return default
