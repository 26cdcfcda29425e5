import json
import math
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.nn.functional import cross_entropy

import rgcore
from rgcore.cli import rg

TOKENS = rgcore.DataInfo("tokens", 8, 32)
FEATURES = rgcore.DataInfo("features", 64, 10)
GPT = {"use": "gpt", "blocks": 1, "width": 32, "heads": 4}
GPT_BASE = {"width": 8, "heads": 1}
MLP = {"use": "mlp3", "hidden": [32, 64]}
MLP_BASE = {"hidden": [8, 8]}


def built(table, data=TOKENS):
    torch.manual_seed(0)
    return rgcore.choose("model", table).build(data)


def scaled(table, base, data=TOKENS):
    model = built(table, data)
    model.rebuild = lambda changes: built(table | changes, data)
    return model, rgcore.choose("intervention", {"use": "mup", "base": base}).build(model)


def entry_size(model, name):
    return model.parameters()[name].detach().square().mean().sqrt().item()


def train(out, model, base=None, optimizer="adamw", steps=2, **options):
    spec = {
        "data": {
            "use": "python-stdlib",
            "tokenizer": "bytes",
            "train_tokens": 5000,
            "context": 8,
            "probe_batches": 1,
            "bleu_prompts": 0,
        },
        "model": model,
        "optimizer": optimizer,
        "interventions": [{"use": "mup", "base": base}] if base else [],
        "train": {"steps": 4, "max_steps": steps, "batch_size": 4, "clip_norm": 0},
        "capture": "none",
        "analysis": {"matrices": ["*.0.*v*"], "nulls": [], "metrics": []},
    }
    return rgcore.run(spec, out, **options)


def first_rates(run):
    rows = [row for row in run.rows("health") if row["step"] == 1 and row.get("lr")]
    return {row["type"]: row["lr"] for row in rows}


def test_rg_check_says_which_rates_are_scaled():
    Path("spec.toml").write_text("""
        data = { use = "python-stdlib", tokenizer = "bytes", train_tokens = 5000, context = 8 }
        model = { use = "gpt", blocks = 1, width = 32, heads = 4, tied = false }
        interventions = [{ use = "mup", base = { width = 8, heads = 1 } }]
        optimizer = "adamw"
        train.steps = 2
    """)
    checked = CliRunner().invoke(rg, ["check", "spec.toml", "--json"])
    rows = json.loads(checked.stdout)["routing"]
    setters = {row["parameter"]: row.get("lr_set_by") for row in rows}
    assert setters["blocks.0.attn.q.weight"] == "mup"
    assert {setters[row["parameter"]] for row in rows if "x" not in row["shape"]} == {None}


def test_initial_scales_follow_the_fan_in():
    model, _ = scaled(MLP, MLP_BASE, FEATURES)
    base = built(MLP | MLP_BASE, FEATURES)
    for name, factor in {"fc1.weight": 1, "fc2.weight": 1 / 2, "fc3.weight": 1 / 8}.items():
        assert entry_size(model, name) == pytest.approx(factor * entry_size(base, name), rel=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "hidden"),
    [
        ({"use": "adamw", "lr": 0.01}, 1 / 4),
        ({"use": "muon", "lr": 0.01, "aux_lr": 0.01}, 1),
        ({"use": "muon", "lr": 0.01, "aux_lr": 0.01, "match_rms": 0.2}, 1 / 2),
    ],
)
def test_rates_follow_the_rule_of_each_matrix(optimizer, hidden):
    rates = first_rates(train("run", GPT | {"tied": False}, GPT_BASE, optimizer))
    assert rates["embedding"] == pytest.approx(0.01)
    assert rates["head"] == pytest.approx(0.01 / 4)
    assert rates["attn.q"] == pytest.approx(0.01 * hidden)
    assert rates["mlp.down"] == pytest.approx(0.01 * hidden)


@pytest.mark.parametrize("optimizer", ["muon", "muon-plus"])
def test_muons_updates_have_the_norm_that_its_rule_declares(optimizer):
    model = built({"use": "mlp3", "hidden": [256, 16]}, FEATURES)
    table = {"use": optimizer, "lr": 1.0, "weight_decay": 0, "coefficients": "polar-express"}
    muon = rgcore.choose("optimizer", table | {"iterations": 5}).build(model)
    for weights in muon.param_groups[0]["params"]:
        before = weights.detach().clone()
        weights.grad = torch.randn_like(weights)
        muon.step()
        declared = muon.param_groups[0]["rule"].update_spectral_norm(*weights.shape)
        norm = torch.linalg.matrix_norm(weights.detach() - before, 2)
        assert norm.item() == pytest.approx(declared, rel=0.2)


def test_the_base_width_trains_as_it_does_without_mup():
    plain = train("plain", GPT).weights()
    with_mup = train("mup", GPT, {"width": 32}).weights()
    assert all(torch.equal(plain[name], with_mup[name]) for name in plain)


def test_a_resumed_run_equals_an_unbroken_one():
    whole = train("whole", GPT, GPT_BASE, "muon", steps=4).weights()
    train("parts", GPT, GPT_BASE, "muon", steps=2)
    parts = train("parts", GPT, GPT_BASE, "muon", steps=4, resume=True).weights()
    assert all(torch.equal(whole[name], parts[name]) for name in whole)


class PlainStep:
    """As much of a step as mup uses, on an optimizer with one group for each parameter."""

    def __init__(self, model, **options):
        groups = [{"params": [each]} for each in model.parameters().values()]
        self.optimizer = torch.optim.AdamW(groups, lr=0.01, **options)
        self.groups = dict(zip(model.parameters(), self.optimizer.param_groups, strict=True))

    def rate(self, name):
        return 0.01

    def set_rate(self, name, rate):
        self.groups[name]["lr"] = rate


def test_a_tied_model_learns_as_one_whose_logits_are_divided_by_the_growth():
    tokens = torch.randint(32, (4, 8), generator=torch.Generator().manual_seed(1))

    def logits_after_training(has_multiplier):
        model, mup = scaled(GPT, GPT_BASE)
        step = PlainStep(model, eps=1e-20, weight_decay=0)
        mup.see_optimizer(step.optimizer)
        mup.before_step(step)
        multiplier = 1
        if has_multiplier:
            torch.nn.init.ones_(model.parameters()["norm.weight"])
            step.set_rate("norm.weight", 0.01)
            multiplier = 1 / 4
        for _ in range(5):
            step.optimizer.zero_grad()
            logits = multiplier * model.module(tokens)
            cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten()).backward()
            step.optimizer.step()
        return logits

    torch.testing.assert_close(logits_after_training(False), logits_after_training(True))


def test_the_decay_in_a_step_is_that_of_the_base_model():
    model, mup = scaled(MLP, MLP_BASE, FEATURES)
    step = PlainStep(model, weight_decay=0.1)
    mup.see_optimizer(step.optimizer)
    mup.before_step(step)
    assert step.groups["fc3.weight"]["lr"] == pytest.approx(0.01 / 8)
    for group in step.groups.values():
        assert group["lr"] * group["weight_decay"] == pytest.approx(0.01 * 0.1)


@pytest.mark.parametrize(
    ("base", "optimizer", "message"),
    [
        ({"width": 8}, "adamw", "have size 8, and 2 in the base model"),
        ({"blocks": 2}, "adamw", "differ in width alone"),
        ({"widht": 8}, "adamw", 'Did you mean "width"'),
        (GPT_BASE, "sgd", "does not know how the rate"),
    ],
)
def test_refuses_what_it_cannot_scale(base, optimizer, message):
    with pytest.raises(rgcore.InputError, match=message):
        train("run", GPT, base, optimizer)


def sizes(width):
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": width // 8,
        "num_key_value_heads": width // 8,
    }


@pytest.mark.slow
def test_scales_a_tied_llama():
    config = sizes(32) | {"num_hidden_layers": 1, "tie_word_embeddings": True}
    model = {"use": "transformers", "type": "llama", "config": config}
    run = train("run", model, {"config": sizes(8)}, {"use": "adamw", "lr": 0.01}, steps=1)
    assert first_rates(run)["mlp.down_proj"] == pytest.approx(0.01 / 4)
    # The gain starts at a quarter, and Adam's first step moves each entry by its rate.
    moves = (run.weights()["model.norm.weight"] - 1 / 4).abs()
    assert math.isclose(moves.median(), 0.01 / 4, rel_tol=1e-2)


@pytest.mark.slow
def test_refuses_a_model_that_scales_its_own_embeddings():
    config = sizes(32) | {"num_hidden_layers": 1, "head_dim": 8, "tie_word_embeddings": False}
    model = {"use": "transformers", "type": "gemma", "config": config}
    with pytest.raises(rgcore.InputError, match="multiplies the embeddings"):
        train("run", model, {"config": sizes(8)})
