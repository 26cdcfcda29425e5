"""PEFT's adapters, saved and live, against the layers that they change."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.slow
PREFIX = "base_model.model."


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def network():
    from transformers.pytorch_utils import Conv1D

    layers = {"words": nn.Embedding(20, 12), "fc": nn.Linear(12, 18), "old": Conv1D(14, 12)}
    return nn.ModuleDict(layers | {"conv": nn.Conv2d(4, 10, 3), "head": nn.Linear(12, 7)})


def trained(model):
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn_like(parameter) * ("bias" not in name)
    return model.eval()


def responses(model):
    """What each layer does to an identity."""
    inner = model.base_model.model
    return {
        "words": inner["words"](torch.arange(20)),
        "conv": inner["conv"](torch.eye(36).reshape(36, 4, 3, 3)).flatten(1).T.reshape(10, 4, 3, 3),
    } | {name: inner[name](torch.eye(12)).T for name in ("fc", "old", "head")}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "options",
    [{}, {"use_rslora": True}, {"rank_pattern": {"fc": 2}, "alpha_pattern": {"^c.nv": 11}}],
)
def test_an_adapter_is_the_change_that_it_makes(rows, peft, tmp_path, options):
    targets = ["words", "fc", "old", "conv"]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, **options)
    model = trained(peft.get_peft_model(network(), config))
    adapted = responses(model)
    with model.disable_adapter():
        base = responses(model)
        rows(model, matrices="*[dcvs].weight").are({f"{PREFIX}{x}.weight": base[x] for x in base})
    changes = {f"{PREFIX}{name}.lora": adapted[name] - base[name] for name in targets}
    model.save_pretrained(tmp_path)
    rows(tmp_path).are(changes)
    right = changes | {f"{PREFIX}{name}.weight": matrix for name, matrix in adapted.items()}
    rows(model).are(right)
    model.merge_adapter()
    rows(model).are(right)


def test_only_active_adapters_are_added_to_the_weight(rows, peft):
    model = peft.get_peft_model(network(), peft.LoraConfig(r=3, target_modules=["fc"]))
    model.add_adapter("other", peft.LoraConfig(r=2, lora_alpha=7, target_modules=["fc"]))
    layer = trained(model).base_model.model["fc"]
    right = {f"{PREFIX}fc.lora": layer.get_delta_weight("default")}
    right[f"{PREFIX}fc.lora.other"] = layer.get_delta_weight("other")
    for active in (["other"], ["default", "other"]):
        model.base_model.set_adapter(active)
        rows(model, matrices="*.fc.*").are(right | {f"{PREFIX}fc.weight": responses(model)["fc"]})


@pytest.mark.parametrize(
    "tuner", ["dora", "LoHaConfig", "AdaLoraConfig", "OFTConfig", "VeraConfig"]
)
def test_other_tuners_give_no_row(rows, peft, tmp_path, tuner):
    options = {"target_modules": ["fc"], "modules_to_save": ["head"]}
    options |= {"AdaLoraConfig": {"total_step": 9}, "OFTConfig": {"oft_block_size": 4}}.get(
        tuner, {}
    )
    make = peft.LoraConfig if tuner == "dora" else getattr(peft, tuner)
    config = make(**options | ({"use_dora": True} if tuner == "dora" else {}))
    model = trained(peft.get_peft_model(network(), config))
    model.save_pretrained(tmp_path)
    found = rows(tmp_path).are({f"{PREFIX}head.weight": responses(model)["head"]})
    assert any("merge_and_unload" in reason for reason in found.skipped.values())
    layers = {name.removeprefix(PREFIX).removesuffix(".weight") for name in rows(model).names}
    heads = {"head.original_module", "head.modules_to_save.default"}
    assert layers == {"words", "fc.base_layer", "old", "conv", *heads}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_on_a_fused_weight_is_split_with_it(rows, peft):
    from transformers import GPT2Config, GPT2Model

    base = GPT2Model(GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=9, vocab_size=9))
    model = trained(peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["c_attn"])))
    layer, basis, right = base.h[0].attn.c_attn, torch.eye(16), {}
    whole, change = layer(basis), layer(basis) - layer.base_layer(basis)
    for at, part in enumerate("qkv"):
        right[f"{PREFIX}h.0.attn.c_attn.{part}.weight"] = whole.split(16, dim=1)[at].T
        right[f"{PREFIX}h.0.attn.c_attn.lora.{part}"] = change.split(16, dim=1)[at].T
    rows(model, split=True, matrices="*c_attn*").are(right)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.down_proj = nn.Parameter(torch.randn(3, 10, 14))


def test_an_adapter_on_stacked_experts_gives_a_row_for_each(rows, peft, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = trained(peft.get_peft_model(nn.ModuleDict({"experts": Stack()}), config))
    changes = model.base_model.model["experts"].get_delta_weight("default")
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        found = rows(source, matrices="*lora*")
        found.are({f"{PREFIX}experts.lora.{at}": changes[at] for at in range(3)})


@pytest.mark.parametrize("use_rslora", [False, True])
def test_experts_that_are_targeted_by_their_usual_names(rows, peft, tmp_path, use_rslora):
    """PEFT itself then doubles the rank and alpha of the fused gate and up."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"vocab_size": 9, "hidden_size": 16, "moe_intermediate_size": 12, "num_experts": 4}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    base = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **counts, num_experts_per_tok=2))
    targets = ["gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=5, use_rslora=use_rslora, target_modules=targets)
    model = trained(peft.get_peft_model(base, config))
    right = {
        f"{name}.lora.{expert}": change
        for name, layer in model.named_modules()
        if hasattr(layer, "parameter_name")
        for expert, change in enumerate(layer.get_delta_weight("default"))
    }
    assert len(right) == 8
    model.save_pretrained(tmp_path)
    rows(tmp_path).are(right)
    rows(model, matrices="*lora*").are(right)


def started(peft, start):
    """A model whose adapter has moved from that start, and its layer's weight before all that."""
    base = nn.Sequential()
    base.add_module("fc", nn.Linear(12, 18))
    base.add_module("head", nn.Linear(18, 7))
    original = base.fc.weight.detach().clone()
    config = peft.LoraConfig(
        r=2, lora_alpha=5, target_modules=["fc"], modules_to_save=["head"], init_lora_weights=start
    )
    return peft.get_peft_model(base, config), original


def moved(model):
    """Stands for training. Returns the weight that the layer then applies."""
    layer = model.base_model.model.fc
    for half in (layer.lora_A, layer.lora_B):
        half["default"].weight.data += 0.3 * torch.randn_like(half["default"].weight)
    return (layer(torch.eye(12)) - layer.bias).T


@pytest.mark.filterwarnings("ignore:.*eva", "ignore:.*EVA")
@pytest.mark.parametrize("start", [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_a_start_that_keeps_the_base_gives_the_change(rows, peft, tmp_path, start):
    model, original = started(peft, start)
    change = {f"{PREFIX}fc.lora": moved(model) - original}
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        rows(source, matrices="*.lora").are(change)


@pytest.mark.filterwarnings("ignore:.*changes the base weights")
@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_a_start_that_takes_from_the_base_gives_no_false_change(rows, peft, tmp_path, start):
    model, original = started(peft, start)
    model.save_pretrained(tmp_path / "start")
    weight = moved(model)
    model.save_pretrained(tmp_path / "end")
    for source in (model, tmp_path / "end"):
        found = rows(source)
        assert not any("lora" in name for name in found.names)
        assert any(start[:5] in reason.lower() for reason in found.skipped.values())
    rows(model, matrices="*.fc.weight").are({f"{PREFIX}fc.weight": weight})
    part = nn.ModuleDict({"fc": model.base_model.model.fc})
    assert (
        "whole model" in rows(part).are({"fc.weight": weight}).skipped["fc.lora_A.default.weight"]
    )

    # PEFT can save the true change, as a plain adapter of twice the rank.
    initial = str(tmp_path / "start")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=initial)
    rows(tmp_path / "plain", matrices="*.lora").are({f"{PREFIX}fc.lora": weight - original})
