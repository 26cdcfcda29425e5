"""Tiny random models, saved and live, against what their own layers do."""

import re

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import rgcore

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | TOKENS
MLP = TEXT | {"intermediate_size": 24, "num_key_value_heads": 2}
MOE = MLP | {"head_dim": 8, "num_experts_per_tok": 2}
GPT = TEXT | {"n_positions": 20}
IMAGE = SIZES | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24}
SEQ2SEQ |= {"decoder_ffn_dim": 24, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
FUSED = {
    "gpt2": GPT,
    "gpt_neox": TEXT | {"intermediate_size": 24},
    "bloom": TEXT,
    "falcon": TEXT,
    "falcon grouped": TEXT | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon by head": TEXT | {"multi_query": False},
    "phi3": MLP,
    "gpt_bigcode": GPT,
    "gpt_bigcode by head": GPT | {"multi_query": False},
    "codegen": GPT | {"rotary_dim": 4},
    "mpt": TEXT,
    "modernbert": TEXT | {"intermediate_size": 24, "cls_token_id": 1, "sep_token_id": 2},
    "dbrx": TOKENS
    | {"d_model": 32, "n_heads": 4, "n_layers": 1}
    | {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"hidden_size": 32, "ffn_hidden_size": 24, "moe_num_experts": 3}},
}
EXPERTS = {
    "mixtral": MOE | {"num_local_experts": 3},
    "qwen3_moe": MOE | {"num_experts": 3, "moe_intermediate_size": 16},  # gate_up_proj is square
    "gpt_oss": MOE | {"num_local_experts": 3},
    "llama4_text": MOE | {"num_local_experts": 3, "intermediate_size_mlp": 24},
    "granitemoe": MLP | {"num_local_experts": 3},
}
OTHERS = {
    "llama": MLP | {"tie_word_embeddings": True},
    "bert": TEXT | {"intermediate_size": 24, "max_position_embeddings": 20},
    "t5": TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 4},
    "mamba": TEXT | {"state_size": 4},
    "vit": IMAGE | {"intermediate_size": 24},
    "swin": {"image_size": 8, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 12], "depths": [1, 1]},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "whisper": TOKENS
    | SEQ2SEQ
    | {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 10},
    "wav2vec2": SIZES
    | {"intermediate_size": 24, "conv_dim": [8, 8], "conv_kernel": [10, 2], "conv_stride": [5, 2]}
    | {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2},
}
MODELS = FUSED | EXPERTS | OTHERS


def build(name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name.split()[0], **MODELS[name])
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and name != "whisper"
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model = auto.from_config(config, attn_implementation="eager").eval()
    for key, parameter in model.named_parameters():
        parameter.data = torch.randn_like(parameter) / 5 * ("bias" not in key.split(".")[-1])
    return model


def applied(model):
    """For each layer, the ways to list it: as one matrix, or as the parts that a file may have."""
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear or type(layer).__name__ in ("Conv1D", "FalconLinear"):
            yield name, [[layer(torch.eye(getattr(layer, "in_features", 0) or layer.nx)).T]]
        elif isinstance(layer, nn.Embedding):
            yield name, [[nn.Embedding.forward(layer, torch.arange(layer.num_embeddings))]]
        elif re.search(r"Conv[12]d|Router", type(layer).__name__) and hasattr(layer, "weight"):
            yield name, [[layer.weight]]
        elif name.endswith("experts") and hasattr(layer, "down_proj"):
            yield from ((name, [[each]]) for each in layer.down_proj)
            yield from ((name, [[each], each.chunk(2)]) for each in layer.gate_up_proj)
        elif name.endswith("experts.mlp"):
            for joined in (layer.w1, layer.v1, layer.w2):
                yield from ((name, [[x]]) for x in joined.chunk(layer.moe_num_experts))


@pytest.mark.parametrize("name", MODELS)
def test_every_row_is_a_layer_and_every_layer_has_a_row(rows, tmp_path, name):
    model = build(name)
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        found = rows(source)
        spectra, explained = {row: found.values(row) for row in found.names}, set()
        for layer, ways in applied(model):
            matches = [
                [{row for row, x in spectra.items() if found.agree(x, part)} for part in parts]
                for parts in ways
            ]
            if whole := next(filter(all, matches), None):
                explained.update(*whole)
            else:
                assert "relative position" in found.skipped.get(f"{layer}.weight", ""), layer
        assert explained == set(spectra)


class Operands(TorchFunctionMode):
    """Keeps what attention multiplies: first q and k, then the weights and v."""

    def __init__(self):
        super().__init__()
        self.pairs = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.pairs is not None and re.search("matmul|bmm", function.__name__):
            self.pairs.append(
                [*args, *(x for x in (kwargs or {}).values() if torch.is_tensor(x))][-2:]
            )
        return function(*args, **kwargs or {})


def heads_of(operand):
    """[batch * heads * size] as [heads * size, batch], with heads that are shared listed once."""
    heads = operand.reshape(32, -1, 8).permute(1, 2, 0)
    return torch.unique_consecutive(heads, dim=0).reshape(-1, 32)


@pytest.mark.parametrize("name", FUSED)
def test_q_k_and_v_are_what_attention_gets(rows, tmp_path, name):
    model, operands = build(name), Operands()
    fused = r"(c_attn|query_key_value|qkv_proj|Wqkv)$"
    path, layer = next(pair for pair in model.named_modules() if re.search(fused, pair[0]))
    # One token, which rotary positions leave alone, in each of 32 sequences: an identity.
    layer.register_forward_pre_hook(lambda *_: (torch.eye(32)[:, None],))
    layer.register_forward_hook(lambda *_: setattr(operands, "pairs", []))
    with operands, torch.no_grad():
        model(input_ids=torch.ones(32, 1, dtype=torch.long))
    (q, k), (_, v) = operands.pairs[:2]
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        found = rows(source, split=True, matrices=f"{path}.weight")
        found.are(
            {f"{path}.{x}.weight": heads_of(y) for x, y in zip("qkv", (q, k, v), strict=True)}
        )


@pytest.mark.parametrize("name", EXPERTS)
def test_gate_up_and_down_give_each_experts_output(rows, tmp_path, name):
    model, x = build(name), torch.randn(5, 32)
    path, experts = next(pair for pair in model.named_modules() if pair[0].endswith("experts"))
    run = rgcore.Recorder(model, tmp_path / "run", split=True, spectra=[]).close()
    model.save_pretrained(tmp_path / "saved")
    found = rows(tmp_path / "saved", split=True)
    spectra = [found.values(row) for row in found.names]
    for at in range(3):
        parts = (f"gate_up_proj.{at}.gate", f"gate_up_proj.{at}.up", f"down_proj.{at}")
        gate, up, down = matrices = [run.matrix(f"{path}.{part}", 0) for part in parts]
        if name == "gpt_oss":
            inner = x @ gate.T * torch.sigmoid(1.702 * x @ gate.T) * (x @ up.T + 1)
        else:
            inner = nn.functional.silu(x @ gate.T) * (x @ up.T)
        if name == "llama4_text":
            right = experts(x.repeat(3, 1)).chunk(3)[at]
        else:
            right = experts(x, torch.full((5, 1), at), torch.ones(5, 1))
        torch.testing.assert_close(inner @ down.T, right, rtol=1e-4, atol=1e-5)
        assert all(any(found.agree(each, matrix) for each in spectra) for matrix in matrices)


def test_mxfp4_is_what_transformers_unpacks(rows, saved):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    state, right = {}, {}
    for key, outputs in (("gate_up_proj", 64), ("down_proj", 64)):
        groups = 2 if key == "gate_up_proj" else 1
        blocks = torch.randint(256, (2, outputs, groups, 16), dtype=torch.uint8)
        scales = torch.randint(122, 128, (2, outputs, groups), dtype=torch.uint8)
        state |= {f"mlp.experts.{key}_blocks": blocks, f"mlp.experts.{key}_scales": scales}
        unpacked = mxfp4.convert_moe_packed_tensors(blocks, scales)
        right |= {f"mlp.experts.{key}.{at}": unpacked[at].T for at in range(2)}
    rows(saved(state, config={"model_type": "gpt_oss"})).are(right)
    stack = torch.stack([right[f"mlp.experts.down_proj.{at}"] for at in range(2)])
    rgcore.testing.check(
        "layout", "quantised", tensors=state, matrices={"mlp.experts.down_proj": stack}
    )


def test_a_live_fp8_layer_is_what_transformers_dequantises(rows):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    layer = fp8.FP8Linear(64, 96, block_size=(32, 32))
    layer.weight.data = (30 * torch.randn(96, 64)).to(layer.weight.dtype)
    layer.weight_scale_inv.data = torch.rand(3, 2)
    right = fp8.Fp8Dequantize(None)._dequantize_one(layer.weight, layer.weight_scale_inv)
    rows(layer).are({"weight": right})
