"""How each model arranges the outputs of a fused weight, as its forward pass cuts them.

An arrangement lists parts with their numbers of rows. It repeats until the rows are used up, so
one that is shorter than the weight is interleaved.
"""

import re

from rgcore import Inventory, MatrixRef

from .common import Config, ModelConfigs, count, table

Arrangement = list[tuple[str, int]]

FUSED = re.compile(
    r"(?:^|\.)(\w*qkv\w*|query_key_value|c_attn|W_pack|in_proj_weight|key_value|to_kv|kv_b_proj"
    r"|\w*gate_(?:and_)?up\w*|Wi|w12|w13\w*|weights_in|(?:(?<=moe\.)|(?<=mlp\.))input_linear)(?:\.|$)",
    re.I,
)
_PACKED = {  # all of q, then of k, then of v
    "c_attn": "gpt2 openai-gpt imagegpt decision_transformer qwen",
    "qkv_proj": "phi3 phi4_multimodal",
    "Wqkv": "mpt modernbert dbrx",
    "W_pack": "baichuan",
}
_BY_HEAD = {  # q, k and v of one head, then of the next
    "query_key_value": "gpt_neox gpt_neox_japanese bloom persimmon",
    "qkv_proj": "minimax",
}
_THIRDS = "blip blip_vision_model blip-2 blip_2_vision_model sam sam_vision_model timesformer"
_THIRDS += " qwen2_vl qwen2_vl_vision qwen2_5_vl qwen2_5_vl_vision"
_TIMM = ("vit_", "deit", "beit", "swin_", "eva")
_VIT_BLOCK = re.compile(r"(.*?)blocks\.[0-9]+\.attn\.qkv\..*")
_GGUF_PACKED = "gpt2 gptneox bloom falcon mpt starcoder phi2 phi3 dbrx"
_GATE_THEN_UP = """
    afmoe aria cohere2_moe dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dia dots1
    ernie4_5_moe exaone_moe flex_olmo gemma4 glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe
    glm_moe_dsa granitemoe granitemoehybrid granitemoeshared hunyuan_v1_moe jamba jetmoe
    kimi_linear lfm2_moe llama4 longcat_flash minimax minimax_m2 mistral4 mixtral modernbert
    modernbert-decoder olmoe phi3 phi4_multimodal phimoe qwen2_moe qwen3_5_moe qwen3_moe
    qwen3_next qwen3_omni_moe qwen3_vl_moe solar_open zamba2
"""


def arrangement(
    inventory: Inventory, configs: ModelConfigs, entry: MatrixRef, found: re.Match[str]
) -> Arrangement:
    """Empty if it is not known. `found` is the entry's match of FUSED."""
    own, rows, columns = found[1], entry.shape[0], entry.shape[1]
    config, model = configs.of(entry.name), configs.model_type(entry.name)
    if own in ("gate_up_proj", "input_linear", "Wi"):
        layer = inventory.layers.get(entry.name[: found.start()])
        are_halves = getattr(layer, "is_concatenated", None)
        if model == "gpt_oss" or are_halves is False:
            return [("gate", 1), ("up", 1)]
        # Phi-4's audio encoder has the up projection first.
        is_known = model in _GATE_THEN_UP.split() and "audio" not in entry.name
        return [("gate", rows // 2), ("up", rows // 2)] if are_halves or is_known else []
    if own == "in_proj_weight" or (
        own == "qkv" and _is_like_timms(inventory, entry, config, model)
    ):
        return _qkv(columns, columns) if rows == 3 * columns else []
    if own == "attn_qkv":
        parts = _of_gguf(table(inventory.checkpoint.config, "gguf"), columns)
        return parts if sum(size for _, size in parts) == rows else []
    return _attention(own, model, config, rows, is_cross="crossattention" in entry.name)


def _qkv(queries: int, keys: int) -> Arrangement:
    return [("q", queries), ("k", keys), ("v", keys)]


def _is_like_timms(inventory: Inventory, entry: MatrixRef, config: Config, model: str) -> bool:
    """Some of timm's models interleave a weight of this name, but no plain vision transformer."""
    if model in _THIRDS.split() or str(config.get("architecture")).startswith(_TIMM):
        return True
    found, stored = _VIT_BLOCK.fullmatch(entry.name), inventory.checkpoint.tensors
    return found is not None and any(found[1] + x in stored for x in ("cls_token", "pos_embed"))


def _of_gguf(metadata: Config, width: int) -> Arrangement:
    """Converting to GGUF puts every model's q, k and v one after another."""
    model = str(metadata.get("general.architecture"))
    heads = count(metadata, f"{model}.attention.head_count")
    if not heads or model not in _GGUF_PACKED.split():
        return []
    size = count(metadata, f"{model}.attention.key_length") or width // heads
    return _qkv(heads * size, (count(metadata, f"{model}.attention.head_count_kv") or heads) * size)


def _attention(own: str, model: str, config: Config, rows: int, is_cross: bool) -> Arrangement:
    width = count(config, "hidden_size", "n_embd", "d_model", "n_embed")
    heads = count(config, "num_attention_heads", "n_head", "n_heads")
    if not width or not heads:
        return []
    size = count(config, "head_dim") or width // heads
    shared = count(config, "num_key_value_heads") or heads  # the heads of k, and of v
    if model == "dbrx":
        shared = count(table(config, "attn_config"), "kv_n_heads")
    groups = 1
    if model in _PACKED.get(own, "").split():
        parts = [("k", width), ("v", width)] if is_cross else _qkv(heads * size, shared * size)
    elif model in _BY_HEAD.get(own, "").split():
        parts, groups = _qkv(size, size), heads
    elif (model, own) == ("codegen", "qkv_proj"):
        parts, groups = [(part, width // 4) for part in "qvk"], 4
    elif groups := _groups(own, model, config, heads, shared):
        parts = _qkv(heads // groups * size, size)
    else:
        return []
    return parts if groups * sum(size for _, size in parts) == rows else []


def _groups(own: str, model: str, config: Config, heads: int, shared: int) -> int:
    """For models that put each group's queries before the one key and value that they share."""
    if (model, own) == ("falcon", "query_key_value") and config.get("new_decoder_architecture"):
        return count(config, "num_kv_heads") or heads
    if (model, own) in (("falcon", "query_key_value"), ("gpt_bigcode", "c_attn")):
        return 1 if config.get("multi_query", True) else heads
    return shared if (model, own) == ("internlm2", "wqkv") else 0
