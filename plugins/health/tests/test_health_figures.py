"""Each figure of health.csv against its plain formula, and the job's bits with and without it."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rgcore

CHEAP = {"capture": "none", "nulls": [], "spectra": ["weight-esd"], "every": 1000}


class Attention(nn.Module):
    """Causal, with four query heads and two key heads. It keeps the logits of its last pass."""

    def __init__(self, is_fused):
        super().__init__()
        self.is_fused = is_fused
        self.query = nn.Linear(16, 16)
        self.key = nn.Linear(16, 8)

    def forward(self, x):
        query = self.query(x).unflatten(2, (4, 4)).transpose(1, 2)
        key = self.key(x).unflatten(2, (2, 4)).transpose(1, 2)
        repeated = key.repeat_interleave(2, dim=1)
        logits = query @ repeated.mT / 2 + torch.full((8, 8), -math.inf).triu(1)
        self.logits = logits.detach()
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(
                query, key, key, is_causal=True, enable_gqa=True
            )
        else:
            mixed = logits.softmax(-1) @ repeated
        return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.attention = Attention(is_fused)
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        x = x + self.attention(x)
        x = x + self.down(functional.dropout(self.up(x).relu(), 0.1))
        self.output = x.detach()
        return x


class Network(nn.Module):
    def __init__(self, is_fused=True, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.embed = nn.Linear(16, 16)
        self.blocks = nn.ModuleList(Block(is_fused) for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def loss_of(model):
    return (model(torch.randn(3, 8, 16)).float() - 1).square().mean()


def rows_at(step, out="run"):
    rows = rgcore.open_run(out).rows("health")
    return {row["matrix"]: row for row in rows if row["step"] == step}


def entropy_of(logits):
    return torch.special.entr(logits.softmax(-1)).sum(-1).mean().item()


@pytest.mark.parametrize("is_fused", [True, False])
def test_every_figure_follows_its_formula(is_fused):
    model = Network(is_fused)
    with torch.no_grad():
        model.blocks[1].up.bias[:8] = -100
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for _ in range(20):
            loss = loss_of(model)
            loss.backward()
            losses.append(loss.item())
            matrices = {name: p for name, p in model.named_parameters() if p.ndim == 2}
            before = {name: p.detach().clone() for name, p in matrices.items()}
            gradients = {name: p.grad.clone() for name, p in matrices.items()}
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(loss=loss, grad_norm=2 * loss, val_loss=3 * loss)

    assert sorted(set(rgcore.open_run("run").health.step)) == [0, 1, 10, 20]
    rows = rows_at(20)
    for name, parameter in matrices.items():
        weights = parameter.detach()
        largest = torch.linalg.matrix_norm(weights, 2).item()
        norm = weights.norm().item()
        row = rows[name]
        assert row["norm"] == pytest.approx(norm, rel=1e-5)
        assert row["spectral_norm"] == pytest.approx(largest, rel=0.02)
        assert row["stable_rank"] == pytest.approx((norm / largest) ** 2, rel=0.04)
        assert row["grad_norm"] == pytest.approx(gradients[name].norm().item(), rel=1e-5)
        update = (weights - before[name]).norm().item()
        assert row["update_ratio"] == pytest.approx(update / norm, rel=1e-5)
        assert row["dead_rows"] == (gradients[name] == 0).all(1).double().mean().item()
        assert row["lr"] == 3e-3
        assert row["in_optimizer"]
    assert rows["blocks.1.up.weight"]["dead_rows"] >= 0.25

    for index, block in enumerate(model.blocks):
        rms = block.output.square().mean().sqrt().item()
        assert rows[f"blocks.{index}"]["output_rms"] == pytest.approx(rms, rel=1e-5)
        row = rows[f"blocks.{index}.attention"]
        logits = block.attention.logits
        assert row["max_logit"] == pytest.approx(logits.max().item(), rel=1e-5)
        assert row["attention_entropy"] == pytest.approx(entropy_of(logits), rel=1e-5)
        assert row["uniform_entropy"] == pytest.approx(math.log(math.factorial(8)) / 8)

    job = rows["(all)"]
    total = math.hypot(*(each.norm().item() for each in gradients.values()))
    assert job["grad_norm"] == pytest.approx(total, rel=1e-5)
    assert job["loss"] == pytest.approx(sum(losses[10:]) / 10)
    assert job["max_loss"] == max(losses[10:])
    assert job["max_grad_norm"] == pytest.approx(2 * max(losses[10:]))
    assert job["val_loss"] == pytest.approx(3 * losses[-1])


def test_the_update_of_a_large_matrix_is_estimated_from_a_sample():
    torch.manual_seed(0)
    model = nn.Linear(300, 400)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        model(torch.randn(4, 300)).square().mean().backward()
        optimizer.step()
        recorder.step()
    ratio = 0.1 * model.weight.grad.norm() / model.weight.norm()
    assert rows_at(1)["weight"]["update_ratio"] == pytest.approx(ratio.item(), rel=0.05)


def test_torchs_own_attention_with_both_of_its_masks():
    torch.manual_seed(0)
    model = nn.ModuleDict({"mixer": nn.MultiheadAttention(16, 2, batch_first=True)})
    x = 3 * torch.randn(3, 8, 16)
    masks = {
        "attn_mask": torch.ones(8, 8, dtype=torch.bool).triu(1),
        "key_padding_mask": torch.arange(8) >= torch.tensor([[8], [5], [3]]),
    }
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        _, weights = model["mixer"](x, x, x, average_attn_weights=False, **masks)
        recorder.step()
    entropy = torch.special.entr(weights).sum(-1).mean().item()
    assert rows_at(1)["mixer"]["attention_entropy"] == pytest.approx(entropy, rel=1e-5)


def mixed_precision_job(model, out, watch, fused=False):
    """With accumulation and a GradScaler, which throws step 10 away. Returns the last gradient."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    with rgcore.Recorder(model, out, watch=watch, **CHEAP) as recorder:
        for step in range(1, 21):
            optimizer.zero_grad()
            for _ in range(2):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = loss_of(model)
                scaler.scale(loss).backward()
            if step == 10:
                model.embed.weight.grad[0, 0] = math.inf
            gradient = model.embed.weight.grad / scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            recorder.step(loss=loss)
    return gradient


@pytest.mark.parametrize(("reentrant", "fused"), [(False, False), (True, True)])
def test_a_scaled_and_checkpointed_job_keeps_its_bits(reentrant, fused):
    plain = Network(reentrant=reentrant)
    mixed_precision_job(plain, "plain", watch=0, fused=fused)
    watched = Network(reentrant=reentrant)
    gradient = mixed_precision_job(watched, "run", watch=10, fused=fused)

    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert rgcore.open_run("plain").health.empty
    assert rgcore.open_run("run").alerts.empty
    assert rows_at(10)["(all)"]["is_skipped"]
    rows = rows_at(20)
    assert rows["embed.weight"]["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-5)
    assert {"blocks.1", "blocks.1.attention"} <= set(rows)


def test_nothing_is_left_on_the_model_or_in_torch():
    model = Network()
    size = len(pickle.dumps(model))
    with rgcore.Recorder(model, "run", **CHEAP):
        assert len(pickle.dumps(copy.deepcopy(model))) == size
        hooks = set(nn.modules.module._global_forward_hooks)
    assert hooks - set(nn.modules.module._global_forward_hooks)


@pytest.mark.parametrize(
    ("fault", "layer"),
    [("activation", "blocks.1"), ("weight", "blocks.1.up.weight")],
)
def test_the_first_layer_with_a_nan_is_caught_between_readings(fault, layer):
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters())
    up = model.blocks[1].up
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for step in range(1, 18):
            if step == 13 and fault == "activation":
                up.register_forward_hook(lambda _, inputs, output: output.log())
            if step == 13 and fault == "weight":
                up.weight.data[0, 0] = math.nan
            loss_of(model).backward()
            optimizer.step()
            recorder.step()
    job = rows_at(17)["(all)"]
    assert job["non_finite_step"] == 13
    assert job["non_finite_layer"] == layer


def test_a_rising_validation_loss_names_the_step_of_its_best_value():
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for step in range(1, 301):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            recorder.step()
            if step % 10 == 0:  # after that step's reading
                recorder.log(val_loss=1 + abs(step - 150) / 100)
    alerts = rgcore.open_run("run").alerts.set_index("kind")
    assert alerts.since["validation-rising"] == 150


@pytest.mark.parametrize(("logged_every", "last_good_step"), [(1, 4), (4, 3), (8, 1)])
def test_only_a_logged_finite_loss_vouches_for_a_step(logged_every, last_good_step):
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters())
    with rgcore.Recorder(model, "run", **CHEAP) as recorder:
        for step in range(1, 11):
            loss_of(model).backward()
            optimizer.step()
            logged = {"loss": 1.0 if step < 6 else math.nan} if step % logged_every == 0 else {}
            recorder.step(**logged)
    assert list(rgcore.open_run("run").alerts.since) == [last_good_step]


@pytest.mark.slow
@pytest.mark.parametrize("given", ["compiled", "original", "compiled later", "function"])
def test_a_compiled_model_is_not_compiled_again(given, capsys):
    from torch._dynamo.testing import CompileCounter

    torch._dynamo.reset()
    counter = CompileCounter()
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters())
    if given == "compiled later":
        recorder = rgcore.Recorder(model, "run", **CHEAP)
    if given == "function":
        compiled = torch.compile(lambda x: model(x), backend=counter, fullgraph=True)
    else:
        compiled = torch.compile(model, backend=counter, fullgraph=True)
    if given != "compiled later":
        recorder = rgcore.Recorder(compiled if given == "compiled" else model, "run", **CHEAP)

    with recorder:
        for _ in range(21):
            loss_of(compiled).backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step()
    torch._dynamo.reset()
    assert counter.frame_count == 1
    assert rows_at(20)["embed.weight"]["grad_norm"] > 0
    assert capsys.readouterr().err.count("The model is compiled") == 1
