"""How each model arranges the outputs of a fused weight, as its forward pass cuts them.

An arrangement lists parts with their numbers of rows. It repeats until the rows are used up, so
one that is shorter than the weight is interleaved.
"""

import re
from typing import NamedTuple

from rgcore import Inventory, MatrixRef

from .configs import Config, ModelConfigs, positive_int, subtable


class Part(NamedTuple):
    """Some consecutive rows of a fused weight."""

    label: str  # such as "q" or "gate"
    rows: int


Arrangement = list[Part]

# The names of fused layers. The group is the layer's own name.
FUSED = re.compile(
    r"(?:^|\.)(\w*qkv\w*|query_key_value|c_attn|W_pack|in_proj_weight|key_value|to_kv|kv_b_proj"
    r"|\w*gate_(?:and_)?up\w*|Wi|w12|w13\w*|weights_in|(?:(?<=moe\.)|(?<=mlp\.))input_linear)(?:\.|$)",
    re.I,
)

# By the layer's own name, the types of model that have all of q, then of k, then of v.
_PACKED = {
    "c_attn": "gpt2 openai-gpt imagegpt decision_transformer qwen",
    "qkv_proj": "phi3 phi4_multimodal",
    "Wqkv": "mpt modernbert dbrx",
    "W_pack": "baichuan",
}
# Likewise, those that have q, k and v of one head, then of the next.
_BY_HEAD = {
    "query_key_value": "gpt_neox gpt_neox_japanese bloom persimmon",
    "qkv_proj": "minimax",
}
# The vision models whose `qkv` is three equal parts: types of model, and timm's architectures.
_THIRDS = """
    blip blip_vision_model blip-2 blip_2_vision_model sam sam_vision_model timesformer
    qwen2_vl qwen2_vl_vision qwen2_5_vl qwen2_5_vl_vision
"""
_TIMM = ("vit_", "deit", "beit", "swin_", "eva")
_VIT_BLOCK = re.compile(r"(.*?)blocks\.[0-9]+\.attn\.qkv\..*")
_GGUF_PACKED = "gpt2 gptneox bloom falcon mpt starcoder phi2 phi3 dbrx"
# The types of model that have all of the gate, then all of the up projection.
_GATE_THEN_UP = """
    afmoe aria cohere2_moe dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dia dots1
    ernie4_5_moe exaone_moe flex_olmo gemma4 glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe
    glm_moe_dsa granitemoe granitemoehybrid granitemoeshared hunyuan_v1_moe jamba jetmoe
    kimi_linear lfm2_moe llama4 longcat_flash minimax minimax_m2 mistral4 mixtral modernbert
    modernbert-decoder olmoe phi3 phi4_multimodal phimoe qwen2_moe qwen3_5_moe qwen3_moe
    qwen3_next qwen3_omni_moe qwen3_vl_moe solar_open zamba2
"""


def find_arrangement(
    inventory: Inventory, configs: ModelConfigs, entry: MatrixRef, match: re.Match[str]
) -> Arrangement:
    """The parts of a fused matrix, or no parts if they are not known. `match` is of FUSED."""
    layer_name = match[1]
    rows, columns = entry.shape
    config = configs.of(entry.name)
    model = configs.model_type(entry.name)

    if layer_name in ("gate_up_proj", "input_linear", "Wi"):
        layer = inventory.layers.get(entry.name[: match.start()])
        return _gate_and_up(entry, model, getattr(layer, "is_concatenated", None))

    is_torchs = layer_name == "in_proj_weight"  # of nn.MultiheadAttention
    if is_torchs or (layer_name == "qkv" and _is_plain_vit(inventory, entry, config, model)):
        return _qkv(columns, columns) if rows == 3 * columns else []

    if layer_name == "attn_qkv":
        parts = _gguf_attention(subtable(inventory.checkpoint.config, "gguf"), columns)
        return parts if total_rows(parts) == rows else []

    is_cross = "crossattention" in entry.name
    parts, repeats = _attention(layer_name, model, config, is_cross)
    return parts if repeats * total_rows(parts) == rows else []


def total_rows(parts: Arrangement) -> int:
    return sum(part.rows for part in parts)


def _qkv(query_rows: int, key_rows: int) -> Arrangement:
    return [Part("q", query_rows), Part("k", key_rows), Part("v", key_rows)]


def _gate_and_up(entry: MatrixRef, model: str, is_concatenated: bool | None) -> Arrangement:
    """The parts of a gated MLP's input. Some live layers declare `is_concatenated`."""
    if model == "gpt_oss" or is_concatenated is False:
        return [Part("gate", 1), Part("up", 1)]

    # Phi-4's audio encoder has the up projection first.
    is_known = model in _GATE_THEN_UP.split() and "audio" not in entry.name
    if is_concatenated or is_known:
        half = entry.shape[0] // 2
        return [Part("gate", half), Part("up", half)]
    return []


def _is_plain_vit(inventory: Inventory, entry: MatrixRef, config: Config, model: str) -> bool:
    """Some of timm's models interleave a weight named `qkv`, but no plain vision transformer."""
    if model in _THIRDS.split() or str(config.get("architecture")).startswith(_TIMM):
        return True

    # With no config, a vision transformer is known by the tensors beside its blocks.
    block = _VIT_BLOCK.fullmatch(entry.name)
    if not block:
        return False
    stored = inventory.checkpoint.tensors
    return f"{block[1]}cls_token" in stored or f"{block[1]}pos_embed" in stored


def _gguf_attention(metadata: Config, width: int) -> Arrangement:
    """Converting to GGUF puts every model's q, k and v one after another."""
    model = str(metadata.get("general.architecture"))
    heads = positive_int(metadata, f"{model}.attention.head_count")
    if not heads or model not in _GGUF_PACKED.split():
        return []
    head_size = positive_int(metadata, f"{model}.attention.key_length") or width // heads
    kv_heads = positive_int(metadata, f"{model}.attention.head_count_kv") or heads
    return _qkv(heads * head_size, kv_heads * head_size)


def _attention(
    layer_name: str, model: str, config: Config, is_cross: bool
) -> tuple[Arrangement, int]:
    """The arrangement of a model of the transformers library, and how often it repeats."""
    width = positive_int(config, "hidden_size", "n_embd", "d_model", "n_embed")
    heads = positive_int(config, "num_attention_heads", "n_head", "n_heads")
    if not width or not heads:
        return [], 0
    head_size = positive_int(config, "head_dim") or width // heads
    kv_heads = positive_int(config, "num_key_value_heads") or heads
    if model == "dbrx":
        kv_heads = positive_int(subtable(config, "attn_config"), "kv_n_heads")

    if model in _PACKED.get(layer_name, "").split():
        if is_cross:  # the queries have a layer of their own
            return [Part("k", width), Part("v", width)], 1
        return _qkv(heads * head_size, kv_heads * head_size), 1

    if model in _BY_HEAD.get(layer_name, "").split():
        return _qkv(head_size, head_size), heads

    if model == "codegen" and layer_name == "qkv_proj":  # in four shards, each with v before k
        return [Part(label, width // 4) for label in ("q", "v", "k")], 4

    groups = _query_groups(layer_name, model, config, heads, kv_heads)
    if not groups:
        return [], 0
    return _qkv(heads // groups * head_size, head_size), groups


def _query_groups(layer_name: str, model: str, config: Config, heads: int, kv_heads: int) -> int:
    """The number of groups, where each has its queries before the key and value that they share.

    It is 0 for a model that is not known to be arranged so.
    """
    is_falcon = model == "falcon" and layer_name == "query_key_value"
    is_bigcode = model == "gpt_bigcode" and layer_name == "c_attn"
    if is_falcon and config.get("new_decoder_architecture"):
        return positive_int(config, "num_kv_heads") or heads
    if is_falcon or is_bigcode:
        return 1 if config.get("multi_query", True) else heads
    if model == "internlm2" and layer_name == "wqkv":
        return kv_heads
    return 0
