"""Other people's optimizers, named in a spec, against loops written in plain PyTorch."""

import copy
import itertools

import pytest
import pytorch_optimizer as zoo
import schedulefree
import torch
from support import train_toy
from torch import nn
from torch.nn.functional import cross_entropy

import rgcore
from rgcore.testing import toy
from rgcore.testing.training import _descend

SEED, STEPS, WARMUP, CLIP = 5, 8, 2, 0.5
BATCH, ROUNDING = 16, 1e-4
CORPUS = {"use": "python-stdlib", "tokenizer": "bytes", "train_tokens": 20_000, "context": 16}
CORPUS |= {"probe_batches": 1, "bleu_prompts": 0}
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 2, "tie_word_embeddings": False}


def spec_of(data, model, optimizer, accumulate=1):
    train = {"steps": STEPS, "batch_size": BATCH, "accumulate": accumulate, "clip_norm": CLIP}
    return {
        "seed": SEED,
        "data": data,
        "model": model,
        "optimizer": optimizer,
        "schedule": {"use": "warmup-linear", "warmup_steps": WARMUP},
        "train": train | {"eval_every": 3},
        "capture": "none",
        "analysis": {"every": 4, "matrices": ["*0.mlp.up*" if data is CORPUS else "fc2*"]}
        | {"nulls": [], "metrics": []},
    }


def trained_and_resumed(spec):
    """The final weights, once a run that stopped on the way has come to the same bits."""
    whole = rgcore.run(spec, "whole")
    rgcore.run(spec, "parts", {"train.max_steps": 5})
    parts = rgcore.run(spec, "parts", resume=True)
    assert whole.status == parts.status == "complete"
    torch.testing.assert_close(parts.weights(), whole.weights(), rtol=0, atol=0)
    return whole.weights()


def plain_loop(network, loss_of, optimizers, data, accumulate=1, closure=False):
    dataset = rgcore.choose("dataset", data).build()
    dataset.load()
    stream = dataset.batches(SEED, BATCH, 0)

    def share(update):
        return (update + 1) / WARMUP if update < WARMUP else (STEPS - 1 - update) / 5

    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, share) for each in optimizers]
    has_modes = hasattr(optimizers[0], "eval")
    if has_modes:
        optimizers[0].train()
    for _ in range(STEPS):
        batches = list(itertools.islice(stream, accumulate))

        def backward(batches=batches):
            network.zero_grad()
            losses = [loss_of(*batch) / accumulate for batch in batches]
            for loss in losses:
                loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), CLIP)
            return sum(losses).detach()

        backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step(backward) if closure else optimizer.step()
            scheduler.step()
    if has_modes:
        optimizers[0].eval()


def distance(weights, others, start):
    """The largest of any parameter, against how far it has moved: far less than its size."""
    assert weights.keys() == others.keys() == start.keys()
    return max(
        float((weights[name] - other).norm() / (other - start[name]).norm())
        for name, other in others.items()
    )


def by_decay(parameters, **more):
    return [
        {"params": [p for p in parameters if p.ndim == 2], **more},
        {"params": [p for p in parameters if p.ndim == 1], **more, "weight_decay": 0.0},
    ]


def adamw(rest, lr=3e-4):
    return torch.optim.AdamW(
        by_decay(rest), lr=lr, betas=(0.9, 0.95), weight_decay=0.01, fused=True
    )


SOAP = {"precondition_frequency": 3, "weight_decay": 0.1}
SHAMPOO = {"lr": 0.01, "momentum": 0.9, "matrix_eps": 1e-4}
SCALABLE = {"lr": 0.001, "start_preconditioning_step": 2, "preconditioning_compute_steps": 2}
SCALABLE |= {"matrix_eps": 1e-4, "block_size": 16, "graft_type": 3}
FREE = {"lr": 0.01, "weight_decay": 0.1}
ON_LLAMA = {
    "pytorch_optimizer.SOAP": (
        SOAP,
        lambda hidden, rest: [zoo.SOAP(by_decay(hidden + rest), **SOAP)],
    ),
    "pytorch_optimizer.Shampoo": (
        SHAMPOO | {"applies_to": "hidden", "aux_lr": 0.002},
        lambda hidden, rest: [zoo.Shampoo(hidden, **SHAMPOO), adamw(rest, 0.002)],
    ),
    "pytorch_optimizer.ScalableShampoo": (
        SCALABLE,
        lambda hidden, rest: [zoo.ScalableShampoo(hidden + rest, **SCALABLE)],
    ),
    "pytorch_optimizer.NorMuon": (
        {"lr": 0.01, "weight_decay": 0.1, "aux_lr": 0.002, "adamw_wd": 0.2},
        lambda hidden, rest: [
            zoo.NorMuon(
                [{"params": hidden, "use_muon": True}, *by_decay(rest, use_muon=False)],
                lr=0.01,
                weight_decay=0.1,
                adamw_lr=0.002,
                adamw_wd=0.2,
            )
        ],
    ),
    "pytorch_optimizer.ScheduleFreeAdamW": (
        FREE,
        lambda hidden, rest: [zoo.ScheduleFreeAdamW(by_decay(hidden + rest), **FREE)],
    ),
    "schedulefree.AdamWScheduleFree": (
        FREE,
        lambda hidden, rest: [schedulefree.AdamWScheduleFree(by_decay(hidden + rest), **FREE)],
    ),
    "torch.optim.Muon": (
        {"lr": 0.01},
        lambda hidden, rest: [torch.optim.Muon(hidden, lr=0.01), adamw(rest)],
    ),
}
# These can also be held to a loop with the library's own loss. The others magnify a gradient's last
# bit to percents, in eigenvectors or in bfloat16, even between two orders of a batch's examples.
STEADY = [use for use in ON_LLAMA if "ScheduleFree" in use or use.endswith(".Shampoo")]


@pytest.mark.slow
@pytest.mark.parametrize("use", ON_LLAMA)
def test_a_llama_trains_as_in_a_plain_loop_and_resumes(use):
    from transformers import LlamaConfig, LlamaForCausalLM

    options, plain_optimizers = ON_LLAMA[use]
    model = {"use": "transformers", "type": "llama", "config": LLAMA}
    ours = trained_and_resumed(spec_of(CORPUS, model, {"use": use} | options))

    def plainly_trained(network, loss_of):
        hidden = [p for name, p in network.named_parameters() if "_proj" in name]
        rest = [p for name, p in network.named_parameters() if "_proj" not in name]
        plain_loop(network, loss_of, plain_optimizers(hidden, rest), CORPUS)
        return network.state_dict()

    torch.manual_seed(SEED)
    fast = rgcore.choose("model", model).build(rgcore.DataInfo("tokens", 16, 257))
    start = copy.deepcopy(fast.module.state_dict())
    same_loss = plainly_trained(fast.module, lambda *batch: fast.loss(batch))
    assert distance(ours, same_loss, start) < ROUNDING
    if use in STEADY:
        torch.manual_seed(SEED)
        llama = LlamaForCausalLM(LlamaConfig(**LLAMA, vocab_size=257))
        plain = plainly_trained(llama, lambda x, y: cross_entropy(llama(x).logits.mT, y))
        assert distance(ours, plain, start) < 20 * ROUNDING


LBFGS = {"lr": 0.3, "max_iter": 3, "history_size": 4}
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}
ON_MLP3 = {
    "torch.optim.LBFGS": (LBFGS, lambda every: torch.optim.LBFGS(every, **LBFGS)),
    "pytorch_optimizer.SAM": (
        {"base_optimizer": "torch.optim.SGD", "rho": 0.2} | SGD,
        lambda every: zoo.SAM(by_decay(every), torch.optim.SGD, rho=0.2, **SGD),
    ),
}


def mlp3_spec(digits, optimizer):
    return spec_of(
        {"use": "mnist", "path": digits}, {"use": "mlp3", "hidden": [24, 24]}, optimizer, 2
    )


@pytest.mark.parametrize("use", ON_MLP3)
def test_mlp3_trains_with_a_closure_as_in_a_plain_loop_and_resumes(use, digits):
    options, plain_optimizer = ON_MLP3[use]
    spec = mlp3_spec(str(digits), {"use": use} | options)
    ours = trained_and_resumed(spec)

    torch.manual_seed(SEED)
    model = rgcore.choose("model", spec["model"]).build(rgcore.DataInfo("features", 36, 10))
    start = model.module.state_dict()
    network = nn.ModuleDict(
        {"fc1": nn.Linear(36, 24), "fc2": nn.Linear(24, 24), "fc3": nn.Linear(24, 10)}
    )
    network.load_state_dict(start)

    def loss_of(images, labels):
        return cross_entropy(network.fc3(network.fc2(network.fc1(images).relu()).relu()), labels)

    plain_loop(network, loss_of, [plain_optimizer([*network.parameters()])], spec["data"], 2, True)
    assert distance(ours, network.state_dict(), start) < ROUNDING


@pytest.mark.parametrize("base", [{"use": "torch.optim.SGD"} | SGD, {"use": "torch.optim.Muon"}])
def test_sam_without_a_radius_is_its_base(base, digits):
    sam = {"use": "pytorch_optimizer.SAM", "rho": 0, "base_optimizer": base}
    alone = rgcore.run(mlp3_spec(str(digits), base), "alone").weights()
    torch.testing.assert_close(
        trained_and_resumed(mlp3_spec(str(digits), sam)), alone, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        {"use": "schedulefree.AdamWScheduleFree"},
        {"use": "pytorch_optimizer.ScheduleFreeAdamW", "applies_to": "hidden"},
    ],
)
def test_a_schedule_free_run_saves_and_fits_the_weights_that_it_scores(optimizer):
    changes = {"optimizer": optimizer | {"lr": 0.02}, "train.eval_every": 4, "analysis.nulls": []}
    run = train_toy("run", changes)
    network, losses = toy.ToyModel().build(toy.INFO).module, run.metrics.set_index("step").val_loss
    [(inputs, labels)] = toy.Clusters().probe("val")
    for which, step in (("final", 12), ("best", losses.idxmin())):
        network.load_state_dict(run.weights(which))
        with torch.no_grad():
            assert float(cross_entropy(network(inputs), labels)) == pytest.approx(
                losses[step], 1e-5
            )
            assert torch.equal(run.matrix("fc2.weight", step), network.fc2.weight)
            squares = torch.linalg.svdvals(network.fc2.weight.double()).square()
        fitted = torch.as_tensor(run.spectrum("fc2.weight", step=step)).sort(descending=True)[0]
        torch.testing.assert_close(fitted / fitted[0], squares / squares[0], rtol=0, atol=1e-6)


def test_the_gradients_spectrum_is_of_the_steps_own_gradient():
    """SAM leaves the gradient of another point behind."""
    changes = {"train.steps": 1, "analysis.spectra": ["gradient-esd"], "analysis.nulls": []}
    sam = {"use": "pytorch_optimizer.SAM", "rho": 1, "base_optimizer": "sgd"}
    spectra = [
        train_toy(name, changes | {"optimizer": each}).spectrum("fc2.weight", "gradient-esd", 1)
        for name, each in (("sgd", "sgd"), ("sam", sam))
    ]
    assert spectra[0].tolist() == spectra[1].tolist()


@pytest.mark.parametrize(("name", "closure"), [("ASGD", False), ("AliG", True)])
def test_an_optimizer_may_keep_its_own_rate(name, closure):
    """ASGD adapts group["lr"], and AliG has none."""
    changes = {"optimizer": f"pytorch_optimizer.{name}", "train.clip_norm": 0, "seed": SEED}
    changes |= {"train.steps": 5, "analysis.nulls": []}
    train_toy("run", changes | {"train.max_steps": 3})
    ours = train_toy("run", changes, resume=True).weights()

    torch.manual_seed(SEED)
    network = toy.ToyModel().build(toy.INFO).module
    start = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    optimizer = getattr(zoo, name)(network.parameters())
    for inputs, labels in itertools.islice(toy.Clusters().batches(SEED, 128, 0), 5):
        network.zero_grad()
        (loss := cross_entropy(network(inputs), labels)).backward()
        optimizer.step(loss.detach if closure else None)
    assert distance(ours, network.state_dict(), start) < ROUNDING


def test_a_schedule_needs_a_rate_to_set():
    with pytest.raises(rgcore.InputError, match="has no lr for a schedule"):
        train_toy("run", {"optimizer": "pytorch_optimizer.AliG", "schedule": "warmup-linear"})


@pytest.mark.parametrize(
    "make",
    [
        lambda every: zoo.SAM(every, torch.optim.SGD, lr=0.1),
        lambda every: schedulefree.SGDScheduleFree(every, lr=0.1),
    ],
)
def test_the_contract_suite_gives_closures_and_training_mode(make):
    model = toy.ToyModel().build(toy.INFO)
    before = model.evaluate(toy.Clusters().probe("val"))["loss"]
    _descend(model, make(model.module.parameters()), 0, 10)
    assert model.evaluate(toy.Clusters().probe("val"))["loss"] < 0.9 * before
