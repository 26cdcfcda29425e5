import copy
import math
from types import SimpleNamespace

import attrs
import pytest
import torch
from torch import nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention

import rgcore

VOCABULARY, WINDOW, WIDTH, HEADS = 17, 12, 16, 4


def tokens(seed, examples=3, window=WINDOW):
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(VOCABULARY, (examples, window + 1), generator=generator)
    return drawn[:, :-1], drawn[:, 1:]


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build()
        for parameter in model.module.parameters():
            nn.init.normal_(parameter, std=0.6)
    return model


def gpt(**options):
    table = {"use": "gpt", "width": WIDTH, "heads": HEADS, "blocks": 1} | options
    data = rgcore.DataInfo("tokens", WINDOW, VOCABULARY)
    return seeded(lambda: rgcore.choose("model", table).build(data))


def clip(model, **options):
    table = {"use": "qk-clip", "log_every": 1} | options
    return rgcore.choose("intervention", table).build(model)


@attrs.frozen
class Probing:
    """A spectrum whose own forward pass is not one of training's."""

    def build(self):
        class Probe(rgcore.Spectrum):
            reads = "probe"

            def publish(self, step):
                with torch.enable_grad():
                    step.model.loss(tokens(99, examples=64))

            def compute(self, pair):
                return pair.after.singular_values

        return Probe()


def take_step(model, clipper, batches, reduce=lambda tensor, how: tensor, between=lambda: None):
    """A step whose optimizer does not move. Returns the logged rows."""
    rows = []
    step = SimpleNamespace(number=1, model=model, batches=batches, reduce=reduce)
    step.log, step.announce = lambda table, **row: rows.append(row), lambda *_: None
    for batch in batches:
        model.loss(batch).backward()
    with torch.no_grad():
        clipper.before_step(step)
    between()
    with torch.no_grad():
        clipper.after_step(step)
    return rows


@torch.no_grad()
def gpt_logits(model, batches):
    """The largest of each head in the first block, by the plain formula."""
    network, inputs = model.module, torch.cat([batch[0] for batch in batches])
    block = network.blocks[0]
    x = block.attn_norm(network.embedding(inputs) + network.positions.weight)
    q, k = (f(x).unflatten(2, (HEADS, -1)) for f in (block.attn.q, block.attn.k))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(WIDTH / HEADS)
    return logits.masked_fill(~torch.ones(WINDOW, WINDOW).tril().bool(), -math.inf).amax((0, 2, 3))


def test_it_bounds_the_logits_that_it_was_given():
    model, batches = gpt(), [tokens(1), tokens(2)]
    before, weights = gpt_logits(model, batches), copy.deepcopy(model.module.state_dict())
    threshold = float(before.quantile(0.5))
    (row,) = take_step(model, clip(model, threshold=threshold), batches)
    torch.testing.assert_close(gpt_logits(model, batches), before.clamp(max=threshold))
    assert row["clipped_heads"] == 2
    assert row["max_logit"] == pytest.approx(float(before.max()), rel=1e-5)
    factors = (threshold / before).clamp(max=1).sqrt().repeat_interleave(WIDTH // HEADS)[:, None]
    for name, weight in model.module.state_dict().items():
        if name.endswith(("attn.q.weight", "attn.k.weight")):
            torch.testing.assert_close(weight, weights[name] * factors)
        else:
            assert weight.equal(weights[name])


def test_below_the_threshold_it_changes_no_bit():
    model, twin = gpt(blocks=2, dropout=0.1), gpt(blocks=2, dropout=0.1)
    with torch.random.fork_rng(devices=[]):
        twin.loss(tokens(1)).backward()
        random_state = torch.get_rng_state()
    take_step(model, clip(model, threshold=1e30), [tokens(1)])
    assert torch.get_rng_state().equal(random_state) and model.module.blocks[0].training
    for ours, theirs in zip(model.module.parameters(), twin.module.parameters(), strict=True):
        assert ours.equal(theirs) and ours.grad.equal(theirs.grad)


def test_evaluations_and_closures_do_not_count():
    model, small, large = gpt(), tokens(1, examples=1), tokens(2, examples=64)
    clipper, expected = clip(model, threshold=1e30), gpt_logits(model, [small]).max()
    assert gpt_logits(model, [large]).max() > 1.1 * expected
    for _ in range(2):
        model.module.eval()
        model.loss(large)
        model.module.train()
        with torch.no_grad():
            model.loss(large)
        (row,) = take_step(model, clipper, [small], between=lambda: model.loss(large))
        assert row["max_logit"] == pytest.approx(float(expected), rel=1e-5)


def test_another_ranks_logit_counts():
    def reduce(tensor, how):
        assert how == "max"
        return tensor.maximum(torch.tensor([0, 400, 0, 0]))

    model = gpt()
    before = gpt_logits(model, [tokens(1)])
    take_step(model, clip(model), [tokens(1)], reduce)
    after = gpt_logits(model, [tokens(1)])
    torch.testing.assert_close(after, before * torch.tensor([1, 0.25, 1, 1]))


def test_bfloat16():
    model = gpt()
    clipper, expected = clip(model), gpt_logits(model, [tokens(1)]).max()
    with torch.autocast("cpu", torch.bfloat16):
        model.loss(tokens(1))
    step = SimpleNamespace(number=3, model=model, batches=[tokens(1)], reduce=lambda x, _: x)
    step.log = lambda *_, **__: None
    clipper.before_step(step)
    clipper.after_step(step)
    assert clipper.metrics()["max_attention_logit"] == pytest.approx(float(expected), rel=0.02)


class OwnAttention(nn.Module):
    """Two heads to a key. `change` edits the queries, and `settings` go to the attention."""

    heads = HEADS

    def __init__(self, change=lambda q: q, **settings):
        super().__init__()
        self.embedding, self.change, self.settings = nn.Embedding(VOCABULARY, 8), change, settings
        self.wq, self.wk = nn.Linear(8, 3 * HEADS), nn.Linear(8, 3 * HEADS // 2)

    def queries_and_keys(self, inputs):
        x = self.embedding(inputs) + torch.arange(inputs.shape[1])[:, None].mul(0.37).sin()
        return [f(x).unflatten(2, (-1, 3)).transpose(1, 2) for f in (self.wq, self.wk)]

    def forward(self, inputs):
        q, k = self.queries_and_keys(inputs)
        mixed = scaled_dot_product_attention(self.change(q), k, k, enable_gqa=True, **self.settings)
        return SimpleNamespace(loss=mixed.square().mean())


@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "additive"])
def test_long_windows_with_shared_keys(masking):
    window = 700  # several blocks of queries, and of examples
    allowed = torch.ones(window, window).tril().bool() | (masking == "none")
    allowed = allowed.triu(-5) if masking in ("boolean", "additive") else allowed
    additive = torch.zeros(window, window).masked_fill(~allowed, -math.inf)
    mask = {"boolean": allowed, "additive": additive}.get(masking)
    settings = {"attn_mask": mask, "is_causal": masking == "causal", "scale": 0.3}
    model = seeded(lambda: rgcore.Model(OwnAttention(**settings), {}))
    inputs = tokens(1, examples=5, window=window)[0]

    @torch.no_grad()
    def largest():
        q, k = model.module.queries_and_keys(inputs)
        return (0.3 * q @ k.repeat_interleave(2, 1).mT + additive).amax((0, 2, 3))

    before, keys = largest(), model.module.wk.weight.clone()
    threshold = 1.001 * float(before.min())
    take_step(model, clip(model, threshold=threshold), [{"inputs": inputs}])
    torch.testing.assert_close(largest(), before.clamp(max=threshold))
    assert model.module.wk.weight.equal(keys)


def test_a_norm_without_a_name_is_found_by_trial():
    model = seeded(lambda: rgcore.Model(OwnAttention(lambda q: layer_norm(q, [3])), {}))
    weights = copy.deepcopy(model.module.state_dict())
    with pytest.raises(rgcore.InputError, match=r"OwnAttention\): scaling its query and key rows"):
        take_step(model, clip(model), [{"inputs": tokens(1)[0]}])
    torch.testing.assert_close(model.module.state_dict(), weights, rtol=0, atol=0)


def test_what_cannot_be_clipped_is_named_and_can_be_skipped():
    def refused(module, message, **options):
        with pytest.raises(rgcore.InputError, match=message):
            clip(rgcore.Model(module, {}), **options)

    refused(nn.Linear(2, 2), "no attention layer to clip in Linear")
    mixed = nn.ModuleDict({"ours": OwnAttention(), "other": nn.MultiheadAttention(4, 2)})
    refused(mixed, r"other \(MultiheadAttention\): it has no query and key")
    refused(mixed, 'nothing matches "others"', skip=["others"])
    clip(rgcore.Model(mixed, {}), skip=["other"])
    mixed["ours"].wk.requires_grad_(False)
    refused(mixed, "ours .* its wk is frozen")
    mixed["ours"].wq = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 12))
    refused(mixed, "its wq is not one dense weight matrix")


class Tokens(rgcore.Dataset):
    info = rgcore.DataInfo("tokens", WINDOW, VOCABULARY)

    def batches_per_epoch(self, batch_size):
        return 4

    def load(self):
        return {}

    def batches(self, seed, batch_size, start):
        return (tokens(index, batch_size) for index in range(start, 1000))

    def probe(self, split):
        return [tokens(1000)]


@attrs.frozen
class TokensConfig:
    """Random tokens."""

    def build(self):
        return Tokens()


@pytest.mark.slow
def test_a_run_stays_near_the_threshold_and_resumes_to_the_same_bits(tmp_path):
    plugin = SimpleNamespace(
        RG_API_VERSION=1, rg_datasets=rgcore.hookimpl(lambda: {"random": TokensConfig})
    )

    def run(name, threshold, steps, spectra=()):
        spec = {
            "data": "random",
            "model": {"use": "gpt", "width": WIDTH, "heads": HEADS, "blocks": 2},
            "optimizer": {"use": "muon", "lr": 0.1},
            "interventions": [{"use": "qk-clip", "threshold": threshold, "log_every": 3}],
            "capture": "none",
            "analysis": {"spectra": list(spectra), "every": 3, "matrices": ["*0.attn.q*"]},
            "train": {"steps": 12, "max_steps": steps, "batch_size": 4, "accumulate": 2},
        }
        return rgcore.run(spec, tmp_path / name, resume=True, plugins={"random": plugin})

    plugin.rg_spectra = rgcore.hookimpl(lambda: {"probing": Probing})
    run("parts", 0.1, 5)
    whole, parts, free = run("whole", 0.1, 12), run("parts", 0.1, 12), run("free", 1e30, 12)
    torch.testing.assert_close(parts.weights(), whole.weights(), rtol=0, atol=0)
    probed = run("probed", 0.1, 12, ["probing"])
    torch.testing.assert_close(probed.weights(), whole.weights(), rtol=0, atol=0)
    assert parts.table("qk_clip").equals(whole.table("qk_clip"))
    assert list(parts.table("events").event).count("qk-clip") == 1
    largest = whole.metrics.max_attention_logit.iloc[-1]
    assert largest == pytest.approx(whole.table("qk_clip").max_logit.max())
    assert 0.1 < largest < free.metrics.max_attention_logit.iloc[-1] / 2


@pytest.mark.slow
def test_a_compiled_model():
    model = gpt()
    clipper, expected = clip(model), gpt_logits(model, [tokens(1)]).max()
    model.module.hidden = torch.compile(model.module.hidden, backend="eager")
    (row,) = take_step(model, clipper, [tokens(1)])
    assert row["max_logit"] == pytest.approx(float(expected), rel=1e-5)


class CausalModel(rgcore.Model):
    def loss(self, batch):
        return self.module(input_ids=batch[0], labels=batch[0]).loss


def from_transformers(kind, implementation="sdpa", **config):
    import transformers

    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 8, "vocab_size": VOCABULARY}
    special = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | special | config)
    build = transformers.AutoModelForCausalLM.from_config
    return seeded(lambda: CausalModel(build(config, attn_implementation=implementation), {}))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"num_key_value_heads": 2, "head_dim": 6}),
        ("mistral", {"num_key_value_heads": 1, "sliding_window": 3}),
        ("qwen2", {"num_key_value_heads": 2}),
        ("phi3", {"num_key_value_heads": 2}),
        ("gpt2", {"embd_pdrop": 0.0}),
        ("gpt_neox", {"rotary_pct": 0.5}),
    ],
)
def test_transformers(kind, config, implementation, monkeypatch):
    model, batch = from_transformers(kind, implementation, **config), tokens(1)
    oracle = from_transformers(kind, "eager", **config).module

    def largest():
        """From what the library's own plain attention hands to its softmax."""
        seen, softmax = [], nn.functional.softmax
        oracle.load_state_dict(model.module.state_dict())
        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(
                nn.functional, "softmax", lambda x, **k: seen.append(x) or softmax(x, **k)
            )
            oracle(batch[0])
        return seen[0].amax((0, 2, 3))

    before = largest()
    threshold = float(before.quantile(0.5))
    take_step(model, clip(model, threshold=threshold), [batch])
    torch.testing.assert_close(largest(), before.clamp(max=threshold), rtol=1e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("qwen3", {"num_key_value_heads": 2}, r"layers.0.self_attn \(Qwen3Attention\): its q_norm"),
        ("olmo2", {}, "its q_norm"),
        ("gemma2", {"num_key_value_heads": 2}, "soft-caps"),
        ("olmo", {"clip_qkv": 1.0}, "does not scale its logits"),
        ("bloom", {}, "does not scale its logits"),  # it adds a bias for each position
    ],
)
def test_transformers_that_are_refused(kind, config, message):
    model = from_transformers(kind, "eager", **config)
    with pytest.raises(rgcore.InputError, match=message):
        take_step(model, clip(model), [tokens(1)])
