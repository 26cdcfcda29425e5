"""The models and the data of the sick and healthy jobs, each small enough for a few CPU seconds.

The text is the English of Python's own manual, and the images are MNIST's. Most of the pretrained
models are cut to their first blocks, which keep the weights that they were published with.
"""

import functools
import gzip
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import peft
import torch
import transformers
from measuring import ROOT
from torch import Tensor, nn
from torch.nn import functional

MNIST = ROOT / "plugins/mnist-mlp3/rg_mnist_mlp3/data"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
DINOV2 = "facebook/dinov2-small"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}


class Task(NamedTuple):
    """A model, its examples in a fixed random order, and its loss on a batch of them."""

    model: nn.Module
    inputs: Tensor
    targets: Tensor
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]
    batch: int


@functools.cache
def _tokens(tokenizer: str | None) -> Tensor:
    """The manual in a model's tokens, or in bytes."""
    text = " ".join(" ".join(topics.values()).split())
    if tokenizer is None:
        return torch.tensor(list(text.encode()))
    encoder = transformers.AutoTokenizer.from_pretrained(tokenizer)
    return torch.tensor(encoder(text, add_special_tokens=False).input_ids)


def _text(length: int, tokenizer: str | None = None) -> tuple[Tensor, Tensor]:
    """Sequences, and for each the token that follows at every position."""
    windows = _tokens(tokenizer).unfold(0, length + 1, length + 1)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order, :-1], windows[order, 1:]


def _tagged_text(length: int, tokenizer: str) -> tuple[Tensor, Tensor]:
    """Sequences, and for each token whether it is long and whether the one before it is."""
    inputs, _ = _text(length, tokenizer)
    encoder = transformers.AutoTokenizer.from_pretrained(tokenizer)
    words = encoder.convert_ids_to_tokens(list(range(len(encoder))))
    is_long = torch.tensor([len(word) > 3 for word in words])[inputs]
    return inputs, 2 * is_long + is_long.roll(1, dims=1)


@functools.cache
def _digits() -> tuple[Tensor, Tensor]:
    def payload(name: str, header: int) -> Tensor:
        stored = gzip.decompress((MNIST / name).read_bytes())
        return torch.frombuffer(bytearray(stored[header:]), dtype=torch.uint8)

    pixels = payload("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    labels = payload("t10k-labels-idx1-ubyte.gz", 8).long()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return (pixels[order] / 255 - 0.1307) / 0.3081, labels[order]


def _cross_entropy(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    output = model(inputs)
    logits = output if isinstance(output, Tensor) else output.logits
    return functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def _own_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    """The library's loss, which for a mixture of experts includes the routers' balance."""
    return model(inputs, labels=inputs).loss


def _language(family: str, loss: Callable = _cross_entropy, **config) -> Task:
    settings = {"vocab_size": 256, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **TINY, **settings, **config)
    return Task(transformers.AutoModelForCausalLM.from_config(config), *_text(32), loss, 8)


def llama() -> Task:
    return _language("llama", intermediate_size=128, num_key_value_heads=2)


def gpt2() -> Task:
    no_dropout = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    return _language("gpt2", n_positions=32, **no_dropout)


def opt() -> Task:
    """A transformer with ReLUs."""
    return _language("opt", ffn_dim=128, word_embed_proj_dim=64, dropout=0.0)


def mixtral() -> Task:
    experts = {"num_local_experts": 4, "intermediate_size": 48, "output_router_logits": True}
    return _language("mixtral", _own_loss, num_key_value_heads=2, **experts)


def qwen_moe() -> Task:
    """Sixteen experts and no balancing loss, so that some experts get no tokens."""
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return _language("qwen3_moe", _own_loss, num_key_value_heads=2, head_dim=16, **experts)


def vit() -> Task:
    images = {"image_size": 28, "patch_size": 7, "num_channels": 1, "num_labels": 10}
    config = transformers.ViTConfig(**TINY, intermediate_size=128, **images)
    return Task(transformers.ViTForImageClassification(config), *_digits(), _cross_entropy, 16)


def resnet() -> Task:
    stages = {"hidden_sizes": [16, 32], "depths": [2, 2], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_channels=1, embedding_size=16, num_labels=10, **stages)
    return Task(transformers.ResNetForImageClassification(config), *_digits(), _cross_entropy, 16)


def mlp() -> Task:
    layers = [nn.Flatten(), nn.Linear(784, 128), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Linear(128, 128), nn.ReLU()]
    return Task(nn.Sequential(*layers, nn.Linear(128, 10)), *_digits(), _cross_entropy, 64)


def cnn() -> Task:
    layers = []
    for inputs, outputs in ((1, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)]
    return Task(nn.Sequential(*layers), *_digits(), _cross_entropy, 32)


def minilm() -> Task:
    """A pretrained encoder with a new head. Its table of words is frozen on purpose."""
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        MINILM, num_labels=4, num_hidden_layers=3
    )
    model.bert.embeddings.word_embeddings.requires_grad_(False)
    return Task(model, *_tagged_text(16, MINILM), _cross_entropy, 8)


def dinov2() -> Task:
    model = transformers.AutoModelForImageClassification.from_pretrained(
        DINOV2, num_labels=10, num_hidden_layers=3
    )
    images, labels = _digits()
    return Task(model, images.expand(-1, 3, -1, -1), labels, _cross_entropy, 16)


def _pretrained_language(name: str) -> Task:
    """Three blocks, and a vocabulary cut to the manual's commonest tokens, to save time."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, num_hidden_layers=3, use_cache=False, dtype=torch.float32
    )
    counts = _tokens(name).bincount()
    kept = counts.argsort(descending=True, stable=True)[:2048]
    renumbered = torch.zeros_like(counts)
    renumbered[kept] = torch.arange(len(kept))
    table = model.get_input_embeddings().weight.detach()[kept]
    model.resize_token_embeddings(len(kept))
    model.get_input_embeddings().weight.data.copy_(table)
    inputs, targets = _text(24, name)
    return Task(model, renumbered[inputs], renumbered[targets], _cross_entropy, 2)


def smollm2() -> Task:
    return _pretrained_language(SMOLLM2)


def _with_lora(task: Task, modules: list[str], **options) -> Task:
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=modules, **options)
    return task._replace(model=peft.get_peft_model(task.model, config))


def distilgpt2_lora() -> Task:
    return _with_lora(_pretrained_language(DISTILGPT2), ["c_attn"], fan_in_fan_out=True)


def smollm2_lora() -> Task:
    return _with_lora(smollm2(), ["q_proj", "v_proj", "down_proj"])


def minilm_lora() -> Task:
    return _with_lora(minilm(), ["query", "value"], modules_to_save=["classifier"])


def dinov2_lora() -> Task:
    return _with_lora(dinov2(), ["fc1", "fc2"], modules_to_save=["classifier"])
