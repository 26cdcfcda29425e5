"""Low-rank adapters. Each gives its change to the layer, scale B A, as factors.

A and B are the adapter's *halves*. The name that they share, which is that of the adapted layer,
is the *stem*. PEFT calls LoRA and its relatives *tuners*, and only plain LoRA is read.
"""

import math
import re
from collections import defaultdict
from typing import Any

import attrs

from rgcore import InputError, Inventory, Layout, MatrixRef

from . import peft_settings
from .common import UnreadableError, is_stated, skip_all
from .configs import Config, subtable
from .lora_views import Adapted, LiveScale, LowRank, Scale, StoredAlpha
from .names import owner
from .peft_settings import MERGE, STATE_SCALE

# PEFT's names, in a file and with the adapter's name in a module; then kohya's and loralib's.
_HALF = re.compile(
    r"(?P<stem>.+?)[._]lora[._](?P<embedding>embedding_)?(?P<half>A|B|down|up)"
    r"(?:\.(?!weight$)(?P<adapter>[^.]+))?(?:\.weight)?"
)
_OF_A_TUNER = re.compile(
    r"(^|[._])lora_([ABEab](\.|$)|embedding_|magnitude|mid|down|up)|\.(hada|lokr|b?oft|vera|ia3)_"
    r"|\.dora_scale$|\.trainable_tokens_|(^|\.)prompt_encoder\.[^.]+\.embedding\.weight$"
)
# The keys of PEFT's config that make an adapter something other than plain LoRA.
_VARIANT_KEYS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
_NOT_PLAIN = f"it is part of an adapter that is not plain LoRA. {MERGE}"


@attrs.define
class _Pair:
    """The names of one adapter's halves in one layer. A checkpoint may lack one of them."""

    stem: str
    adapter: str
    a: str = ""
    b: str = ""
    is_embedding: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name in (self.a, self.b) if name]


class LoraLayout(Layout):
    """A LoRA adapter as its scaled product. Other tuners are skipped.

    A file gives its adapters. A live model gives those, and each layer's weight with them.
    """

    order = 60
    kinds = ("lora",)

    def apply(self, inventory: Inventory) -> None:
        config = subtable(inventory.checkpoint.config, "adapter_config.json")

        # By stem and adapter: the product, or None if it cannot be added to the layer's weight.
        products: dict[str, dict[str, MatrixRef | None]] = defaultdict(dict)
        for pair in _find_pairs(inventory):
            try:
                product = _replace_pair(inventory, config, pair)
            except UnreadableError as error:
                skip_all(inventory, pair.names, str(error))
                product = None
            products[pair.stem][pair.adapter] = product

        for stem, of_layer in products.items():
            _adapt_base(inventory, stem, of_layer)
        _skip_other_tuners(inventory, config)


def is_of_an_adapter(name: str) -> bool:
    """Whether the name is that of a part of an adapter, of LoRA or of another tuner."""
    return bool(_OF_A_TUNER.search(name))


def _find_pairs(inventory: Inventory) -> list[_Pair]:
    pairs: dict[tuple[str, str], _Pair] = {}
    for name in inventory.checkpoint.tensors:
        match = _HALF.fullmatch(name)
        if not match:
            continue
        stem = match["stem"]
        adapter = match["adapter"] or "default"
        pair = pairs.setdefault((stem, adapter), _Pair(stem, adapter))
        if match["half"] in ("A", "down"):
            pair.a = name
            pair.is_embedding = bool(match["embedding"])
        else:
            pair.b = name
    return list(pairs.values())


def _replace_pair(inventory: Inventory, config: Config, pair: _Pair) -> MatrixRef | None:
    """List the pair's product in place of its halves.

    Returns the product that the layer adds to its base, or None if each expert has its own.
    """
    view, product = _product(inventory, config, pair)

    reason = peft_settings.why_not_the_change(inventory, config, pair.stem, pair.adapter)
    user_insists = any(is_stated(inventory, half, LoraLayout.kinds) for half in pair.names)
    if reason and not user_insists:
        skip_all(inventory, pair.names, reason)
    else:
        replaced = pair.names
        if isinstance(view.scale, StoredAlpha):
            replaced.append(f"{pair.stem}.alpha")
        inventory.replace(replaced, product, confirm=True)
        if view.experts > 1:
            _split_by_expert(inventory, inventory[product.name], view)
    return product if view.experts == 1 else None


def _product(inventory: Inventory, config: Config, pair: _Pair) -> tuple[LowRank, MatrixRef]:
    """The view of scale B A, and its entry."""
    if len(pair.names) < 2 or not all(name in inventory for name in pair.names):
        raise UnreadableError("it is one half of a LoRA adapter, and the other cannot be read")
    a = inventory[pair.a]
    b = inventory[pair.b]
    are_matrices = len(a.shape) > 1 and len(b.shape) > 1
    can_be_multiplied = are_matrices and math.prod(b.shape[1:]) == a.shape[0] > 0
    if not can_be_multiplied or _is_variant(inventory, config, pair):
        raise UnreadableError(_NOT_PLAIN)

    name = f"{pair.stem}.lora"
    if pair.adapter != "default":
        name += f".{pair.adapter}"
    rank, scale = _rank_and_scale(inventory, config, pair)
    experts = a.shape[0] // rank
    view = LowRank(name, a.view, b.view, rank, scale, pair.is_embedding, experts=experts)
    shape = (a.shape[1], b.shape[0]) if pair.is_embedding else (b.shape[0], *a.shape[1:])
    return view, MatrixRef(name, shape, b.dtype, view)


def _split_by_expert(inventory: Inventory, entry: MatrixRef, view: LowRank) -> None:
    """Replace the adapter of a stack by one for each expert."""
    members = []
    for expert in range(view.experts):
        name = f"{entry.name}.{expert}"
        own_view = attrs.evolve(view, name=name, expert=expert)
        members.append(attrs.evolve(entry, name=name, view=own_view, type=entry.type or entry.name))
    inventory.replace([entry.name], *members, confirm=True)


def _is_another_tuner(config: Config) -> bool:
    return config.get("peft_type", "LORA") != "LORA"


def _is_variant(inventory: Inventory, config: Config, pair: _Pair) -> bool:
    """Whether the layer does anything else with the halves than add their product."""
    extra_tensors = (
        "dora_scale",
        "lora_magnitude_vector",
        "lora_magnitude_vector.weight",
        f"lora_magnitude_vector.{pair.adapter}.weight",
        "lora_E",
        f"lora_E.{pair.adapter}",
        "lora_mid.weight",
    )
    if any(f"{pair.stem}.{extra}" in inventory.checkpoint.tensors for extra in extra_tensors):
        return True
    if _is_another_tuner(config) or any(config.get(key) for key in _VARIANT_KEYS):
        return True

    live_variants = getattr(inventory.layers.get(pair.stem), "lora_variant", {})
    variant = live_variants.get(pair.adapter)
    if variant is None:
        return False
    return not type(variant).__name__.startswith("MiCA")  # MiCA only freezes B


def _rank_and_scale(inventory: Inventory, config: Config, pair: _Pair) -> tuple[int, Scale]:
    """From the first that gives them: the user, the live layer, a tensor, or the saved config."""
    rows = inventory[pair.a].shape[0]  # the rank, times the number of experts

    # The user may state the scale for either half. What is stated sorts above what is not.
    kind, words = max(inventory.stated(half, LoraLayout.kinds) for half in pair.names)
    if kind:
        return rows, _stated_scale(pair.a, words)

    layer: Any = inventory.layers.get(pair.stem)
    if isinstance(getattr(layer, "scaling", None), dict) and pair.adapter in layer.scaling:
        experts = getattr(layer, "num_experts", 1)
        return rows // experts, LiveScale(layer, pair.adapter)

    alpha = inventory.get(f"{pair.stem}.alpha")
    if alpha and alpha.entries == 1:
        return rows, StoredAlpha(alpha.view, rows)

    if not config:
        raise UnreadableError(
            f"it is half of a LoRA adapter with no adapter_config.json. {STATE_SCALE}"
        )
    return peft_settings.saved_rank_and_scale(inventory.checkpoint.tensors, config, pair.stem, rows)


def _stated_scale(name: str, words: list[str]) -> float:
    try:
        (scale,) = map(float, words)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise InputError(f"The layout of {name} must be written lora:SCALE, with a number.")
    return scale


def _adapt_base(inventory: Inventory, stem: str, products: dict[str, MatrixRef | None]) -> None:
    """List a live layer's weight with its adapters added, under the name that it had without them.

    Where rg cannot add every adapter, the base layer's weight stays, under its own name.
    """
    layer = inventory.layers.get(stem)
    is_tuner_layer = hasattr(layer, "active_adapters")
    wraps_one_parameter = hasattr(layer, "parameter_name")  # such as a stack of experts
    if not is_tuner_layer or wraps_one_parameter:
        return

    own_name = "weight" if f"{stem}.base_layer.weight" in inventory else "in_proj_weight"
    base = inventory.get(f"{stem}.base_layer.{own_name}")
    if base is None:
        return

    adapters = []
    for adapter, product in products.items():
        if not product or not isinstance(product.view, LowRank) or product.shape != base.shape:
            return
        adapters.append((adapter, product.view))

    dtype = "float64" if base.dtype == "float64" else "float32"
    view = Adapted(base.view, tuple(adapters), layer)
    adapted = MatrixRef(f"{stem}.{own_name}", base.shape, dtype, view)
    inventory.replace([base.name], adapted, confirm=True)


def _skip_other_tuners(inventory: Inventory, config: Config) -> None:
    """Skip the adapters' own tensors that are left. None of them is a layer's weight."""
    live_parts = _live_adapter_parts(inventory)
    for name, entry in inventory.items():
        if len(entry.shape) > 1 and not entry.is_factored and _is_tuners(name, config, live_parts):
            inventory.skip(name, _NOT_PLAIN)


def _live_adapter_parts(inventory: Inventory) -> set[str]:
    """The names of the modules and parameters that PEFT's live layers declare as adapters'."""
    parts = set()
    for name, layer in inventory.layers.items():
        for part in getattr(type(layer), "adapter_layer_names", ()):
            if part != "modules_to_save":  # which are whole layers
                parts.add(f"{name}.{part}")
    return parts


def _is_tuners(name: str, config: Config, live_parts: set[str]) -> bool:
    """Whether a tensor is a tuner's own, rather than a layer's."""
    if is_of_an_adapter(name):
        return True

    # Another tuner's file holds only its own tensors, apart from the layers that it saves whole.
    if _is_another_tuner(config) and name.startswith(("base_model.", "prompt_")):
        whole_layers = ["base_layer"]
        if isinstance(config.get("modules_to_save"), list):
            whole_layers += config["modules_to_save"]
        return not any(f".{layer}." in name for layer in whole_layers)

    while name and live_parts:
        if name in live_parts:
            return True
        name = owner(name)
    return False
