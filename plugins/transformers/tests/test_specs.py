"""Specs as users write them, the wrong ones too."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest
import torch
from safetensors.torch import load_file

import rgcore

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
LLAMA = SMALL | {"intermediate_size": 48}
MIXTRAL = LLAMA | {"num_key_value_heads": 2, "num_local_experts": 2, "output_router_logits": True}
DATA = rgcore.DataInfo("tokens", 16, 257)
SENTENCE = "The spectrum of a matrix tells how it stretches the space that it acts on."


def build(data=DATA, **options):
    return rgcore.choose("model", {"use": "transformers"} | options).build(data)


def spec(model, **data):
    corpus = {"use": "python-stdlib", "tokenizer": "bytes", "train_tokens": 5000, "context": 16}
    return {
        "data": corpus | {"probe_batches": 1, "bleu_prompts": 0} | data,
        "model": {"use": "transformers"} | model,
        "optimizer": "muon",
        "train": {"steps": 4, "batch_size": 2, "accumulate": 2, "eval_every": 2},
        "capture": "none",
        "analysis": {"every": 4, "matrices": ["*.0.*"], "spectra": ["weight-esd"], "nulls": []},
    }


def save_tokenizer(folder, words):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = {word: number for number, word in enumerate(["<end>", "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(numbers, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


@pytest.fixture
def trained():
    """A folder with a model in bfloat16, and its tokenizer."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**LLAMA, vocab_size=300, max_position_embeddings=16)
    LlamaForCausalLM(config).bfloat16().save_pretrained("trained")
    save_tokenizer("trained", ["def", "self", "return"])
    return Path("trained")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give a type"),
        ({"type": "llama", "pretrained": "a/b"}, "only one of pretrained and type"),
        ({"type": "llama", "config": 3}, "must be a table"),
        ({"type": "llama"}, "this data set holds features"),
    ],
)
def test_what_is_refused_before_the_library_loads(options, words):
    with pytest.raises(rgcore.InputError, match=words):
        build(attrs.evolve(DATA, kind="features"), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("lama", {}, 'Did you mean "llama"?'),
        ("t5", {}, "not a causal language model"),
        ("llama", {"hiden_size": 8, "mlp_bais": True}, '"hidden_size"?\nmodel.config.mlp_bais'),
        ("llama", {"rope_parameters": {"rope_teta": 5.0}}, 'Did you mean "rope_theta"?'),
        ("gemma3", {"text_config": {"head_dims": 8}}, "model.config.text_config.head_dims is not"),
        ("llama", LLAMA | {"hidden_size": "32"}, "hidden_size"),
        ("llama", LLAMA | {"hidden_size": 30}, "not a multiple"),
        ("llama", LLAMA | {"num_key_value_heads": 3}, "cannot run with this model.config"),
        ("llama", LLAMA | {"vocab_size": 256}, "256 tokens, and the data's has 257"),
        ("llama", LLAMA | {"attn_implementation": "owner/kernel"}, "no remote kernels"),
        ("gpt2", SMALL | {"n_positions": 8}, "Lower data.context"),
        ("gpt2", SMALL | {"n_embd": 64}, "hidden_size is another name for n_embd"),
        ("bert", LLAMA | {"is_decoder": False}, "is not causal"),
    ],
)
def test_a_wrong_config(kind, config, words):
    with pytest.raises(rgcore.InputError, match=re.escape(words)):
        build(type=kind, config=config)


@pytest.mark.slow
def test_a_new_model_is_the_librarys_own_with_the_sizes_of_the_data():
    from transformers import GemmaConfig, GemmaForCausalLM

    config = LLAMA | {"num_key_value_heads": 2, "head_dim": 8, "rope_theta": 500.0}
    torch.manual_seed(0)
    ours = build(type="gemma", config=config).module
    torch.manual_seed(0)
    theirs = GemmaForCausalLM(GemmaConfig(**config, vocab_size=257, pad_token_id=None))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.config.rope_parameters["rope_theta"] == 500 and ours.training
    assert ours.get_input_embeddings().padding_idx is None  # or token 0 would never be trained


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "config"), [("gpt2", SMALL), ("mixtral", MIXTRAL)])
def test_a_run_resumes_exactly_and_its_weights_load_in_transformers(kind, config):
    from transformers import AutoModelForCausalLM

    table = spec({"type": kind, "config": config})
    whole = rgcore.run(table, "whole")
    rgcore.run(table, "parts", {"train.max_steps": 2})
    parts = rgcore.run(table, "parts", resume=True)
    torch.testing.assert_close(parts.weights(), whole.weights(), rtol=0, atol=0)
    assert whole.fits.query("step == 4").matrix.nunique() == (4 if kind == "gpt2" else 9)

    theirs = AutoModelForCausalLM.from_config(build(type=kind, config=config).module.config)
    theirs.load_state_dict(load_file("whole/final.safetensors"), strict=False)
    corpus = rgcore.choose("dataset", table["data"]).build()
    corpus.load()
    ((inputs, targets),) = corpus.probe("val")
    loss = torch.nn.functional.cross_entropy(theirs.eval()(inputs).logits.mT, targets)
    assert whole.metrics.val_loss.iloc[-1] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.slow
def test_experts_have_momenta_and_layers_have_activations():
    table = spec({"type": "mixtral", "config": MIXTRAL})
    run = rgcore.run(table, "run", {"analysis.spectra": ["momentum-esd", "activation-esd"]})
    fitted = run.fits.query("step == 4 and status == 'ok'").groupby("spectrum").type
    assert "mlp.experts.down_proj" in set(fitted.get_group("momentum-esd"))
    assert "self_attn.q_proj" in set(fitted.get_group("activation-esd"))


@pytest.mark.slow
def test_a_pretrained_model_trains_on_its_own_tokens_only(trained):
    save_tokenizer("other", ["self", "def", "return"])
    model = {"pretrained": "trained", "config": {"attention_dropout": 0.1}}
    for tokenizer in ("bytes", "other"):
        with pytest.raises(rgcore.InputError, match=r'Set data\.tokenizer = ".*trained"'):
            rgcore.run(spec(model, tokenizer=tokenizer), "refused")
    run = rgcore.run(spec(model, tokenizer="trained"), "run")
    assert run.metrics.val_loss.iloc[-1] < run.metrics.val_loss.iloc[0]
    assert {x.dtype for x in run.weights().values()} == {torch.float32}
    assert (run.path / "spec.toml").read_text().count(f'"{trained.absolute()}"') == 2


@pytest.mark.slow
def test_tokens_that_cannot_be_checked_need_the_users_word(trained):
    with pytest.raises(rgcore.InputError, match=r"has no vocabulary.*check_tokenizer = false"):
        build(pretrained="trained")
    for file in trained.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(rgcore.InputError, match=r"no tokenizer.*check_tokenizer = false"):
        rgcore.run(spec({"pretrained": "trained"}), "run")
    loaded = build(pretrained="trained", check_tokenizer=False).module.state_dict()
    saved = {name: x.float() for name, x in load_file(trained / "model.safetensors").items()}
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 2}, "9 of the model's tensors"),
        ({"intermediate_size": 64}, "3 of the model's tensors"),
        ({"max_position_embeddings": 8}, "Lower data.context"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"attn_implementation": "owner/kernel"}, "no remote kernels"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "no remote code"),
    ],
)
def test_a_folder_that_cannot_be_trained(trained, changes, words):
    (trained / "mine.py").write_text("open('ran', 'w').close()")
    edit_config(trained, **changes)
    with pytest.raises(rgcore.InputError, match=words):
        build(pretrained="trained", check_tokenizer=False)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_distilgpt2_has_its_own_loss_and_gradients():
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoModelForCausalLM

    if not isinstance(
        file := try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str
    ):
        pytest.skip("distilbert/distilgpt2 has not been downloaded")
    folder, data = Path(file).parent, attrs.evolve(DATA, classes=50_257)
    ours = build(data, pretrained=str(folder), check_tokenizer=False)
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.tensor([list(SENTENCE.encode())[:16]])
    batch = {"input_ids": tokens, "labels": tokens}
    ours.module.eval()
    losses = [ours.loss(batch), theirs(**batch).loss]
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    sum(losses).backward()
    for (name, found), wanted in zip(ours.parameters().items(), theirs.parameters(), strict=True):
        gradient = found.grad.T if ours.role(name) == "hidden" else found.grad
        assert (gradient - wanted.grad).norm() < 1e-3 * wanted.grad.norm(), name


class Answers(rgcore.Dataset):
    """Four examples, with 0, 1, 4 and 15 tokens to predict."""

    info = DATA

    def batches_per_epoch(self, batch_size):
        return 4 / batch_size

    def load(self):
        return {}

    def batches(self, seed, batch_size, start):
        tokens = torch.randint(257, (4, 16), generator=torch.Generator().manual_seed(0))
        is_prompt = torch.arange(16) < torch.tensor([[16], [15], [12], [1]])
        labels = tokens.masked_fill(is_prompt, -100)
        while True:
            for inputs, wanted in zip(
                tokens.split(batch_size), labels.split(batch_size), strict=True
            ):
                yield {"input_ids": inputs, "labels": wanted}

    def probe(self, split):
        return [next(self.batches(0, 4, 0))]


def test_accumulation_weighs_each_predicted_token_alike():
    config = attrs.make_class("Config", [], class_body={"build": lambda _: Answers()})
    plugins = {"answers": SimpleNamespace(rg_datasets=rgcore.hookimpl(lambda: {"answers": config}))}
    table = spec({"type": "llama", "config": LLAMA}) | {"data": "answers", "optimizer": "sgd"}
    weights = []
    for size in (4, 1):
        changes = {"train.batch_size": size, "train.accumulate": 4 // size}
        weights.append(rgcore.run(table, f"run{size}", changes, plugins=plugins).weights())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
