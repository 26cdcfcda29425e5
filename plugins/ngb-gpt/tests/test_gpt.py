import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.nn.functional import cross_entropy

import rgcore
import rgcore.testing
from rgcore.cli import rg
from rgcore.kernels import head_loss, head_scores

TINY = {"model.width": 32, "data.context": 32, "data.train_tokens": 20_000, "train.steps": 8}
TINY |= {
    "data.probe_batches": 2,
    "data.bleu_prompts": 4,
    "train.eval_every": 4,
    "analysis.every": 4,
}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def gpt(vocabulary=50_257, context=256, **options):
    torch.manual_seed(0)
    data = rgcore.DataInfo("tokens", context, vocabulary)
    return rgcore.choose("model", {"use": "gpt"} | options).build(data)


def tokens(*shape, below=50_257):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(1))


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def results(folder):
    names = ("final.safetensors", "best.safetensors", "metrics.csv", "fits.csv", "summary.csv")
    return [Path(folder, name).read_bytes() for name in names]


def test_passes_its_suite():
    rgcore.testing.check("model", "gpt", data=rgcore.DataInfo("tokens", 16, 100))


@pytest.mark.parametrize(
    ("name", "parameters", "steps"),
    [
        ("v4_one_head", 6_662_656, 19_532),
        ("v4_small_4x4", 7_253_248, 19_532),
        ("v3_one_head", 6_662_656, 9_766),
    ],
)
def test_the_protocols_sizes(name, parameters, steps):
    done = CliRunner().invoke(rg, ["check", f"specs/ngb_{name}.toml", "--arm", "muon", "--json"])
    plan = json.loads(done.stdout)
    assert (plan["parameters"], plan["steps"]) == (parameters, steps)
    groups = {row["parameter"]: row["group"] for row in plan["routing"]}
    assert list(groups.values()).count("muon") == (24 if "4x4" in name else 6)
    assert groups["embedding.weight"] == "adamw" and "head.weight" not in groups


def test_the_width_is_checked():
    with pytest.raises(rgcore.InputError, match="multiple of heads"):
        gpt(heads=3)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.slow
def test_logits_equal_transformers(size):
    from transformers import GPT2Config, GPT2LMHeadModel

    network = gpt(blocks=size, heads=size).module.eval()
    for index, parameter in enumerate(network.parameters()):
        parameter.data += 0.05 * gaussian(*parameter.shape, seed=index)
    ours = network.state_dict()
    config = GPT2Config(n_positions=256, n_embd=128, n_layer=size, n_head=size)
    theirs = GPT2LMHeadModel(config).eval()
    state = {name: torch.zeros_like(x) for name, x in theirs.transformer.state_dict().items()}
    names = {"wte": "embedding", "wpe": "positions", "ln_f": "norm"}
    state |= {f"{a}.weight": ours[f"{b}.weight"] for a, b in names.items()}
    parts = {"ln_1": ["attn_norm"], "ln_2": ["mlp_norm"], "attn.c_proj": ["attn.out"]}
    parts |= {"attn.c_attn": ["attn.q", "attn.k", "attn.v"]}
    parts |= {"mlp.c_fc": ["mlp.up"], "mlp.c_proj": ["mlp.down"]}
    for block in range(size):
        for name, sources in parts.items():
            joined = torch.cat([ours[f"blocks.{block}.{source}.weight"] for source in sources])
            state[f"h.{block}.{name}.weight"] = joined.t()
    theirs.transformer.load_state_dict(state)
    with torch.no_grad():
        torch.testing.assert_close(
            network(tokens(2, 64)), theirs(tokens(2, 64)).logits, rtol=0, atol=2e-5
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("vocabulary", "tied"), [(50_257, True), (5000, False), (257, True)])
def test_the_fast_loss_and_its_gradients_equal_the_plain_ones(vocabulary, tied, device):
    model, text = gpt(vocabulary, blocks=1, tied=tied), tokens(3, 101, below=vocabulary).to(device)
    parameters, batch = list(model.module.to(device).parameters()), (text[:, :-1], text[:, 1:])
    plain = cross_entropy(model.module(batch[0]).flatten(0, 1), batch[1].flatten())
    expected = torch.autograd.grad(plain, parameters)
    for half, tolerance in ((False, 1e-5), (True, 3e-2)):
        with torch.autocast(device, torch.bfloat16, enabled=half):
            loss = model.loss(batch)
        assert loss.item() == pytest.approx(plain.item(), rel=tolerance / 10)
        for found, wanted in zip(torch.autograd.grad(loss, parameters), expected, strict=True):
            assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize("scale", [0, 1, 300])
def test_the_head_at_extremes(scale):
    hidden, weight = (scale * gaussian(70, 16)).requires_grad_(), gaussian(3000, 16, seed=1)
    logits = hidden @ weight.T
    targets = torch.where(torch.arange(70) % 2 == 0, logits.argmax(1), tokens(70, below=3000))
    plain, fast = cross_entropy(logits, targets), head_loss(hidden, weight, targets)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(x, hidden) for x in (fast, plain)))
    losses, right = head_scores(hidden.detach(), weight, targets)
    torch.testing.assert_close(losses.mean(), plain)
    assert right.bool().equal(logits.argmax(1) == targets)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_the_heads_routes_and_a_second_backward_pass(has_avx512, monkeypatch):
    monkeypatch.setattr(rgcore.kernels.head, "_HAS_AVX512", has_avx512)
    inputs = (gaussian(300, 16).requires_grad_(), gaussian(2100, 16, seed=1).requires_grad_())
    targets = tokens(300, below=2100)
    wanted = torch.autograd.grad(3 * cross_entropy(inputs[0] @ inputs[1].T, targets), inputs)
    loss = 3 * head_loss(*inputs, targets)
    for again in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs, retain_graph=again), wanted)


def test_the_cache_continues_as_the_whole_window_does():
    network, text = gpt(50, blocks=2).module.eval(), tokens(3, 10, below=50)
    for parameter in network.parameters():
        parameter.data *= 5
    with torch.no_grad():
        fast = network.continue_greedily(text, 12)
        for _ in range(12):
            text = torch.cat([text, network(text)[:, -1:].argmax(2)], dim=1)
    assert fast.equal(text[:, 10:]) and len(fast.unique()) > 3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.slow
def test_resume_is_exact_with_dropout(precision):
    changes = TINY | {"model.dropout": 0.1, "train.precision": precision, "capture": "none"}
    whole = rgcore.run("specs/ngb_quick.toml", "whole", changes)
    rgcore.run("specs/ngb_quick.toml", "parts", changes | {"train.max_steps": 4})
    rgcore.run("specs/ngb_quick.toml", "parts", changes, resume=True)
    assert results("parts") == results("whole")
    last, rows = whole.metrics.iloc[-1], whole.fits.query("spectrum == 'weight-esd' and step == 8")
    assert last.val_loss < 5 and last.test_bleu >= 0
    assert last.val_perplexity == pytest.approx(2.718281828**last.val_loss)
    assert len(rows.groupby(["type", "block"])) == 12 and rows.num_traps.notna().all()
    other = changes | {"model.heads": 2}
    assert (
        rgcore.run("specs/ngb_quick.toml", "other", other).manifest["model"]
        != whole.manifest["model"]
    )
    with pytest.raises(rgcore.InputError, match="heads: was 4, is now 2"):
        rgcore.run("specs/ngb_quick.toml", "whole", other, resume=True)


def test_joining_batches_changes_only_rounding(monkeypatch):
    changes = TINY | {"optimizer": "sgd", "train.accumulate": 3, "analysis.spectra": []}
    joined = rgcore.run("specs/ngb_quick.toml", "joined", changes).weights()
    monkeypatch.setattr(type(gpt(9)), "batches_per_pass", lambda *_: 2)
    torch.testing.assert_close(
        rgcore.run("specs/ngb_quick.toml", "apart", changes).weights(), joined
    )
