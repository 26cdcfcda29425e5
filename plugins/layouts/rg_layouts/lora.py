"""Low-rank adapters. Each gives its change to the layer, scale B A, as factors."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from rgcore import InputError, Inventory, Layout, MatrixRef, Tensors, View

from . import peft_settings
from .common import Config, UnknownError, dense, owner, sibling, table
from .peft_settings import MERGE, STATE_SCALE

# PEFT's names, in a file and with the adapter's name in a module; then kohya's and loralib's.
_HALF = re.compile(
    r"(.+?)[._]lora[._](embedding_)?(A|B|down|up)(?:\.(?!weight$)([^.]+))?(?:\.weight)?"
)
_OF_A_TUNER = re.compile(
    r"(^|[._])lora_([ABEab](\.|$)|embedding_|magnitude|mid|down|up)|\.(hada|lokr|b?oft|vera|ia3)_"
    r"|\.dora_scale$|\.trainable_tokens_|(^|\.)prompt_encoder\.[^.]+\.embedding\.weight$"
)
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
_NOT_PLAIN = f"it is part of an adapter that is not plain LoRA. {MERGE}"


@attrs.frozen
class LowRank(View):
    """scale B A as factors. The halves may hold one adapter for each of several experts."""

    name: str
    a: View  # [experts * rank, in, ...]
    b: View  # [out, rank * experts, 1, ...]
    rank: int
    scale: "float | LiveScale | StoredAlpha"
    is_embedding: bool = False  # whose table is [in, out]
    expert: int = 0
    experts: int = 1

    @property
    def factor_names(self) -> tuple[str, ...]:
        return tuple(f"{self.name}:{part}" for part in ("left", "scales", "right"))

    def read(self, tensors: Tensors) -> list[Tensor]:
        start = self.expert * self.rank
        right = dense(self.a, tensors).flatten(1)[start : start + self.rank].T
        left = dense(self.b, tensors).flatten(1)[:, self.expert :: self.experts]
        scale = self.scale if isinstance(self.scale, float) else self.scale.value(tensors)
        dtype = torch.promote_types(left.dtype, torch.float32)
        scales = torch.full((self.rank,), scale, dtype=dtype, device=left.device)
        return [right, scales, left] if self.is_embedding else [left, scales, right]


@attrs.frozen
class LiveScale:
    """A live layer's own, which a loop may change."""

    layer: Any = attrs.field(repr=False)
    adapter: str

    def value(self, tensors: Tensors) -> float:
        return float(self.layer.scaling[self.adapter])


@attrs.frozen
class StoredAlpha:
    """alpha / r, where alpha is a tensor beside the halves."""

    alpha: View
    rank: int

    def value(self, tensors: Tensors) -> float:
        return float(dense(self.alpha, tensors)) / self.rank


@attrs.frozen
class Adapted(View):
    """A live layer's weight, plus the adapters that its forward pass would add at this moment."""

    base: View
    adapters: tuple[tuple[str, LowRank], ...]
    layer: Any = attrs.field(repr=False)

    def read(self, tensors: Tensors) -> Tensor:
        base, layer = dense(self.base, tensors), self.layer
        total = base.to(torch.promote_types(base.dtype, torch.float32), copy=True).flatten(1)
        if layer.disable_adapters:  # the forward pass would first take merged ones out again
            sign, names = -1, layer.merged_adapters
        else:
            sign, names = 1, () if layer.merged else layer.active_adapters
        for name, adapter in self.adapters:
            if name in names:
                left, scales, right = (x.to(total) for x in adapter.read(tensors))
                total.addmm_(left * scales, right.T, alpha=sign)
        return total.reshape(base.shape)


class LoraLayout(Layout):
    """A file gives its adapters. A live model gives those, and each layer's weight with them."""

    order, kinds = 60, ("lora",)

    def apply(self, inventory: Inventory) -> None:
        config = table(inventory.checkpoint.config, "adapter_config.json")
        pairs: dict[tuple[str, str], dict[str, re.Match[str]]] = defaultdict(dict)
        for name in inventory.checkpoint.tensors:
            found = _HALF.fullmatch(name)
            if found:
                half = "A" if found[3] in ("A", "down") else "B"
                pairs[found[1], found[4] or "default"][half] = found
        made: dict[str, dict[str, MatrixRef | None]] = defaultdict(dict)
        for (stem, adapter), halves in pairs.items():
            names = [found.string for found in halves.values()]
            try:
                made[stem][adapter] = _replace_pair(inventory, config, stem, adapter, halves)
            except UnknownError as error:
                made[stem][adapter] = None
                for name in filter(inventory.__contains__, names):
                    inventory.skip(name, str(error))
        for stem, adapters in made.items():
            _adapt_base(inventory, stem, adapters)
        is_of_a_tuner = _tuner_test(inventory, config)
        for name, entry in inventory.items():
            if len(entry.shape) > 1 and not entry.is_factored and is_of_a_tuner(name):
                inventory.skip(name, _NOT_PLAIN)


def is_of_an_adapter(name: str) -> bool:
    """Whether it is named as a part of one."""
    return bool(_OF_A_TUNER.search(name))


def _replace_pair(
    inventory: Inventory, config: Config, stem: str, adapter: str, halves: dict[str, re.Match[str]]
) -> MatrixRef | None:
    """Returns the product that the layer adds to its base, unless each expert has its own."""
    names = [halves[half].string for half in sorted(halves)]
    if len(names) < 2 or not all(name in inventory for name in names):
        raise UnknownError("it is one half of a LoRA adapter, and the other cannot be read")
    a = inventory[names[0]]
    b = inventory[names[1]]
    is_pair = len(a.shape) > 1 and len(b.shape) > 1 and math.prod(b.shape[1:]) == a.shape[0] > 0
    if not is_pair or _is_variant(inventory, config, stem, adapter):
        raise UnknownError(_NOT_PLAIN)
    rank, scale = _rank_and_scale(inventory, config, stem, adapter, names)
    name = f"{stem}.lora" + (f".{adapter}" if adapter != "default" else "")
    is_embedding = bool(halves["A"][2])
    experts = a.shape[0] // rank
    shape = (a.shape[1], b.shape[0]) if is_embedding else (b.shape[0], *a.shape[1:])
    view = LowRank(name, a.view, b.view, rank, scale, is_embedding, experts=experts)
    product = MatrixRef(name, shape, b.dtype, view)

    reason = peft_settings.why_not_the_change(inventory, config, stem, adapter)
    if reason and not any(inventory.stated(half, ("lora",))[0] for half in names):
        for half in names:
            inventory.skip(half, reason)
    else:
        if isinstance(scale, StoredAlpha):
            names.append(f"{stem}.alpha")
        inventory.replace(names, product, confirm=True)
        if experts > 1:
            _split_by_expert(inventory, inventory[name], view)
    return product if experts == 1 else None


def _split_by_expert(inventory: Inventory, entry: MatrixRef, view: LowRank) -> None:
    members = []
    for expert in range(view.experts):
        name = f"{entry.name}.{expert}"
        own_view = attrs.evolve(view, name=name, expert=expert)
        members.append(attrs.evolve(entry, name=name, view=own_view, type=entry.type or entry.name))
    inventory.replace([entry.name], *members, confirm=True)


def _is_variant(inventory: Inventory, config: Config, stem: str, adapter: str) -> bool:
    """Whether the layer does anything else with the halves than add their product."""
    marks = ["dora_scale", "lora_E", "lora_magnitude_vector", "lora_magnitude_vector.weight"]
    marks += (f"lora_magnitude_vector.{adapter}.weight", f"lora_E.{adapter}", "lora_mid.weight")
    if any(f"{stem}.{mark}" in inventory.checkpoint.tensors for mark in marks):
        return True
    if config.get("peft_type", "LORA") != "LORA" or any(map(config.get, _VARIANTS)):
        return True
    variant = getattr(inventory.layers.get(stem), "lora_variant", {}).get(adapter)
    # MiCA only freezes B.
    return variant is not None and not type(variant).__name__.startswith("MiCA")


def _rank_and_scale(
    inventory: Inventory, config: Config, stem: str, adapter: str, names: list[str]
) -> tuple[int, float | LiveScale | StoredAlpha]:
    """From the first that gives them: the user, the live layer, a tensor, or the saved config."""
    rank = inventory[names[0]].shape[0]
    layer: Any = inventory.layers.get(stem)
    kind, words = max(inventory.stated(name, ("lora",)) for name in names)
    if kind:
        return rank, _stated_scale(names[0], words)
    if isinstance(getattr(layer, "scaling", None), dict) and adapter in layer.scaling:
        return rank // getattr(layer, "num_experts", 1), LiveScale(layer, adapter)
    alpha = inventory.get(f"{stem}.alpha")
    if alpha and alpha.entries == 1:
        return rank, StoredAlpha(alpha.view, rank)
    if not config:
        raise UnknownError(
            f"it is half of a LoRA adapter with no adapter_config.json. {STATE_SCALE}"
        )
    return peft_settings.saved_rank_and_scale(inventory.checkpoint.tensors, config, stem, rank)


def _stated_scale(name: str, words: list[str]) -> float:
    try:
        (scale,) = map(float, words)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise InputError(f"The layout of {name} must be written lora:SCALE, with a number.")
    return scale


def _adapt_base(inventory: Inventory, stem: str, adapters: dict[str, MatrixRef | None]) -> None:
    """Where rg cannot add the adapters, the base layer's weight stays, under its own name."""
    layer = inventory.layers.get(stem)
    own = next(
        (x for x in ("weight", "in_proj_weight") if f"{stem}.base_layer.{x}" in inventory), ""
    )
    if not own or not hasattr(layer, "active_adapters") or hasattr(layer, "parameter_name"):
        return
    base, views = inventory[f"{stem}.base_layer.{own}"], []
    for adapter, entry in adapters.items():
        if not entry or not isinstance(entry.view, LowRank) or entry.shape != base.shape:
            return
        views.append((adapter, entry.view))
    name = sibling(owner(base.name), own)
    dtype = "float64" if base.dtype == "float64" else "float32"
    view = Adapted(base.view, tuple(views), layer)
    inventory.replace([base.name], MatrixRef(name, base.shape, dtype, view), confirm=True)


def _tuner_test(inventory: Inventory, config: Config) -> Callable[[str], bool]:
    """Whether a tensor is an adapter's own, rather than a layer's."""
    adapter_parts = {
        f"{name}.{part}"
        for name, layer in inventory.layers.items()
        for part in getattr(type(layer), "adapter_layer_names", ())
        if part != "modules_to_save"  # which are whole layers
    }
    is_another_tuner = config.get("peft_type", "LORA") != "LORA"
    saved = config.get("modules_to_save")
    whole_layers = ["base_layer", *(saved if isinstance(saved, list) else ())]

    def is_of_a_tuner(name: str) -> bool:
        if _OF_A_TUNER.search(name):
            return True
        if is_another_tuner and name.startswith(("base_model.", "prompt_")):
            return not any(f".{layer}." in name for layer in whole_layers)
        while name and adapter_parts and name not in adapter_parts:
            name = owner(name)
        return name in adapter_parts

    return is_of_a_tuner
