"""Against transformers' own loss and gradients."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rgcore
import rgcore.testing

pytestmark = pytest.mark.slow

WORDS = 2500  # enough for the loss to take them in tiles
DATA = rgcore.DataInfo("tokens", 12, WORDS)
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2}
ROUTED = GATED | {"num_experts_per_tok": 2, "output_router_logits": True}
ROUTED |= {"router_aux_loss_coef": 0.5}
# The type, its config, and whether its head allows the fast loss.
CASES = {
    "llama": ("llama", GATED, True),
    "tied": ("llama", GATED | {"tie_word_embeddings": True}, True),
    "conv1d": ("gpt2", SMALL, True),
    "soft cap": ("gemma2", GATED | {"head_dim": 8, "final_logit_softcapping": 0.5}, False),
    "multiplied": ("cohere", GATED | {"logit_scale": 3.0, "use_qk_norm": True}, True),
    "divided": ("granite", GATED | {"logits_scaling": 0.25}, True),
    "bias": ("phi", GATED, True),
    "router": ("mixtral", ROUTED | {"num_local_experts": 3}, True),
    "qwen": ("qwen3_moe", ROUTED | {"num_experts": 3, "moe_intermediate_size": 24}, True),
    "transposed": ("gpt_oss", ROUTED | {"num_local_experts": 3, "head_dim": 8}, True),
    "recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 1}, True),
}


def build(kind, config):
    torch.manual_seed(0)
    table = {"use": "transformers", "type": kind, "config": config}
    return rgcore.choose("model", table).build(DATA)


def twins(kind, config):
    """Ours, with no parameter left at zero, and the library's own with the same weights."""
    from transformers import AutoModelForCausalLM

    ours = build(kind, config)
    for parameter in ours.module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs = AutoModelForCausalLM.from_config(ours.module.config)
    theirs.load_state_dict(ours.module.state_dict())
    ours.module.eval()
    return ours, theirs.eval()


def text():
    return torch.randint(WORDS, (3, 13), generator=torch.Generator().manual_seed(1))


def gradients(module, loss):
    """Under the names and in the shapes of the state dict. They take the weights' place."""
    loss.backward()
    for parameter in module.parameters():
        parameter.data = parameter.grad
    return module.state_dict()


class Widths(TorchDispatchMode):
    """The last axis of every result that has several."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1:
            self.seen.add(result.shape[-1])
        return result


def assert_same_training(ours, loss, theirs, wanted):
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-6)
    found, expected = gradients(ours.module, loss), gradients(theirs, wanted)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 2e-5 * gradient.norm() + 1e-7, name


@pytest.mark.parametrize("case", CASES)
def test_loss_scores_and_gradients(case):
    kind, config, is_fast = CASES[case]
    ours, theirs = twins(kind, config)
    inputs, targets = text()[:, :-1], text()[:, 1:].contiguous()
    with torch.no_grad():
        logits = theirs(inputs).logits
        targets[:, ::3] = logits.argmax(2)[:, ::3]
        scores = ours.evaluate([(inputs, targets)])
    plain = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert scores["loss"] == pytest.approx(plain.item(), rel=1e-6)
    assert scores["accuracy"] == pytest.approx((logits.argmax(2) == targets).double().mean().item())
    with Widths() as widths:
        loss = ours.loss((inputs, targets))
    assert (WORDS not in widths.seen) == is_fast
    wanted = theirs(inputs, labels=inputs, shift_labels=targets).loss
    assert (wanted > plain + 0.1) == ("output_router_logits" in config)
    assert_same_training(ours, loss, theirs, wanted)


@pytest.mark.parametrize("case", ["llama", "soft cap", "router"])
@pytest.mark.parametrize("labelled", [True, False])
def test_a_dict_with_padding(case, labelled):
    ours, theirs = twins(*CASES[case][:2])
    mask = (torch.arange(12) < torch.tensor([[12], [7], [3]])).long()
    batch = {"input_ids": text()[:, :12], "attention_mask": mask}
    labels = {"labels": batch["input_ids"].masked_fill(mask == 0, -100)}
    if labelled:
        labels["labels"][0, :4] = -100  # a prompt
    loss = ours.loss(batch | labels if labelled else batch)
    assert ours.batches_per_pass(batch) == 1
    assert_same_training(ours, loss, theirs, theirs(**batch, **labels).loss)


def test_logits_that_are_changed_in_place_are_not_taken_for_the_product(monkeypatch):
    ours, theirs = twins(*CASES["llama"][:2])
    layers = sys.modules[type(ours.module.lm_head).__module__]
    monkeypatch.setattr(layers, "_GAINS_FROM_ONEDNN", True)  # the route on which it is hardest

    def forbid(_layer, _inputs, logits):
        logits[..., ::2] -= 3

    for module in (ours.module, theirs):
        module.lm_head.register_forward_hook(forbid)
    batch = {"input_ids": text()[:, :12], "labels": text()[:, :12]}
    assert_same_training(ours, ours.loss(batch), theirs, theirs(**batch).loss)


@pytest.mark.parametrize("case", ["tied", "conv1d", "soft cap", "multiplied", "router"])
def test_bfloat16_stays_near(case):
    model, batch = twins(*CASES[case][:2])[0], (text()[:, :-1], text()[:, 1:])
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(batch)
    loss.backward()
    assert loss.item() == pytest.approx(model.loss(batch).item(), rel=5e-3)


def test_a_head_that_an_intervention_has_factored_keeps_the_fast_loss():
    model, inputs = twins(*CASES["bias"][:2])[0], text()[:, :12]
    rgcore.choose("intervention", {"use": "sct", "rank": 8, "layers": ["lm_head"]}).build(model)
    with Widths() as widths:
        loss = model.loss({"input_ids": inputs})
    assert WORDS not in widths.seen
    plain, parameters = model.module(inputs, labels=inputs).loss, list(model.parameters().values())
    torch.testing.assert_close(*((x, torch.autograd.grad(x, parameters)) for x in (loss, plain)))


def test_only_batches_with_independent_fast_losses_are_joined():
    batch = (text(), text())
    joins = {x: build(*CASES[x][:2]).batches_per_pass(batch) > 1 for x in CASES}
    assert {x for x in CASES if not joins[x]} == {"soft cap", "router", "qwen", "transposed"}


def listed(case):
    model = build(*CASES[case][:2])
    shapes = {name: tuple(p.shape) for name, p in model.parameters().items()}
    return {n: (x.role, x.type, x.block, shapes[n]) for n, x in model.matrices.items()}


def test_roles_types_and_blocks():
    llama, tied, gpt2 = map(listed, ("llama", "tied", "conv1d"))
    assert len(llama) == 16 and llama.keys() - tied.keys() == {"lm_head.weight"}
    assert llama["lm_head.weight"] == ("head", "lm_head", None, (WORDS, 32))
    assert tied["model.embed_tokens.weight"] == ("embedding", "embed_tokens", None, (WORDS, 32))
    assert llama["model.layers.1.mlp.up_proj.weight"] == ("hidden", "mlp.up_proj", 1, (48, 32))
    assert gpt2["transformer.h.1.mlp.c_fc.weight"] == ("hidden", "mlp.c_fc", 1, (128, 32))
    assert gpt2["transformer.wpe.weight"] == ("embedding", "wpe", None, (12, 32))
    assert not [name for name in listed("multiplied") if "norm" in name]
    assert not [name for name in listed("recurrent") if "conv" in name or "A_log" in name]


@pytest.mark.parametrize("case", ["router", "transposed"])
def test_each_expert_is_a_matrix(case):
    experts = {name: about for name, about in listed(case).items() if "1.mlp.experts" in name}
    assert experts == {
        f"model.layers.1.mlp.experts.{kind}.{index}": ("hidden", f"mlp.experts.{kind}", 1, shape)
        for kind, shape in (("gate_up_proj", (96, 32)), ("down_proj", (32, 48)))
        for index in range(3)
    }


def test_passes_its_suite():
    table = {"use": "transformers", "type": "llama", "config": GATED}
    rgcore.testing.check("model", table, data=DATA)
