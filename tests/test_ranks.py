"""Data-parallel runs under torchrun, on gloo."""

import io
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kills import fingerprint
from support import ROOT, rg, sets
from torch import distributed

import rgcore
from rgcore.spec.sections import Train
from rgcore.training import follower
from rgcore.training.batches import joined, shard
from rgcore.training.gradients import Gradients
from rgcore.training.ranks import Ranks

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
# Odd sizes, so that the ranks' shares differ. MNIST's epochs end with a batch of one example.
MNIST = sets("train.batch_size=439", "train.device=cpu")
GPT = [
    *sets("train.steps=16", "train.batch_size=3", "train.accumulate=3", "train.device=cpu"),
    *sets("train.checkpoint_every=4", "train.eval_every=8", "analysis.every=8", "model.width=32"),
    *sets("data.train_tokens=20000", "data.val_tokens=2000", "data.test_tokens=2000"),
    *sets("data.context=16", "data.probe_batches=2", "data.bleu_prompts=0", "model.blocks=1"),
]


def on_two_ranks(*arguments, dying=None):
    program = ["-m", "rgcore"] if dying is None else [ROOT / "tests/rank_that_dies.py"]
    command = [*TORCHRUN, "--local-addr=127.0.0.1", *program, "run", *arguments]
    variables = os.environ | {"DYING_RANK": str(dying)}
    return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=600)


def test_ranks_divide_the_examples_in_order():
    rng = np.random.default_rng(0)
    for _ in range(100):
        sizes, ranks = rng.integers(1, 9, rng.integers(1, 5)).tolist(), int(rng.integers(1, 7))
        batches = [{"x": x, "y": -x} for x in torch.arange(sum(sizes)).split(sizes)]
        parts = [shard(batches, rank, ranks) for rank in range(ranks)]
        rows = [[n for batch in joined(own, 2) for n in batch["y"].tolist()] for own in parts]
        assert [-n for own in rows for n in own] == list(range(sum(sizes)))
        assert max(map(len, rows)) - min(map(len, rows)) <= 1


def test_batches_of_different_lengths_are_not_joined():
    batches = [(torch.zeros(2, length), torch.zeros(2)) for length in (3, 3, 3, 4)]
    assert [x.shape for x, _ in joined(batches, 2)] == [(4, 3), (2, 3), (2, 4)]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "dying"), [("mnist", 0), ("gpt", 1)])
def test_two_ranks_equal_one_process_and_survive_a_kill(spec, model, dying):
    arguments = [spec, *MNIST] if model == "mnist" else [ROOT / "specs/ngb_quick.toml", *GPT]
    rg("run", *arguments, "--out", "one")
    done = on_two_ranks(*arguments, "--out", "two")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert done.stdout.count("val_loss") == 1
    one, two = rgcore.open_run("one"), rgcore.open_run("two")
    assert (one.manifest["ranks"], two.manifest["ranks"]) == (1, 2)
    torch.testing.assert_close(two.weights(), one.weights(), rtol=0, atol=2e-5)
    for column in ("batch_loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(two.metrics[column], one.metrics[column], rtol=1e-4)

    assert on_two_ranks(*arguments, "--out", "killed", dying=dying).returncode != 0
    assert rgcore.open_run("killed").manifest["step"] == 8
    done = on_two_ranks(*arguments, "--out", "killed", "--resume")
    assert done.returncode == 0 and "Resuming from step 8" in done.stderr, done.stderr
    assert fingerprint("killed") == fingerprint("two")


@pytest.mark.slow
def test_a_refusal_is_said_once_and_hangs_no_rank(spec):
    rg("run", spec, "--out", "run")
    done = on_two_ranks(spec, "--out", "run")
    assert done.returncode != 0 and done.stderr.count("already holds a run") == 1


MEDDLER = """
import io
import os
import attrs, rgcore

class Meddle(rgcore.Intervention):
    def __init__(self, config):
        self.config = config

    def after_step(self, step):
        alpha = step.latest_fit("fc2.weight").alpha
        step.set_update("fc1.weight", step.update("fc1.weight") / alpha)
        step.log("seen", examples=len(step.batches[0][0]))
        step.parameter("fc1.bias").add_(self.config.drift * int(os.environ.get("RANK", 0)))

@attrs.frozen
class Config:
    drift: float = 0.0

    def build(self, model):
        return Meddle(self)
"""


@pytest.mark.slow
def test_every_rank_reads_the_fits_and_one_that_strays_stops_the_run(spec):
    Path("meddler.py").write_text(MEDDLER)
    arguments = (spec, *sets("train.steps=6", "train.device=cpu"), "--set")
    rg("run", *arguments, "interventions=[meddler.py:Config]", "--out", "one")
    done = on_two_ranks(*arguments, "interventions=[meddler.py:Config]", "--out", "two")
    assert done.returncode == 0, done.stderr
    one, two = rgcore.open_run("one"), rgcore.open_run("two")
    torch.testing.assert_close(two.weights(), one.weights(), rtol=0, atol=2e-5)
    assert list(two.table("seen").examples) == [64] * 6
    straying = 'interventions=[{use="meddler.py:Config", drift=1e-6}]'
    assert "By step 4 the ranks hold different" in on_two_ranks(*arguments, straying).stderr


def test_a_failing_rank_gives_up_on_the_gpus_at_once(monkeypatch):
    """The stand-in for NCCL's group notes what is done to it, since the real one needs GPUs."""
    done = []

    def new_group(backend, timeout):
        done.append((backend, timeout.total_seconds()))
        return SimpleNamespace(abort=lambda: done.append("abort"))

    monkeypatch.setattr(distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(distributed, "new_group", new_group)
    monkeypatch.setattr(distributed, "destroy_process_group", lambda: done.append("destroy"))
    with pytest.raises(ZeroDivisionError), Ranks.from_environment() as ranks:
        ranks.init_device_group(torch.device("cuda"))
        raise ZeroDivisionError
    assert done == [("nccl", 600), "abort", "destroy"]


def test_a_resume_sends_the_other_ranks_no_tensor_to_unpickle(spec, monkeypatch):
    """torch rebuilds a pickled tensor on the very GPU that it came from."""
    rgcore.run(spec, "run", {"train.max_steps": 4})
    sent = []

    def as_if_on_two_ranks(ranks, learner, data):
        two = SimpleNamespace(world_size=2, broadcast=sent.append)
        two.all_equal = two.init_device_group = lambda _: True
        follower.call_followers(two, learner, data)

    monkeypatch.setattr("rgcore.training.launch.call_followers", as_if_on_two_ranks)
    rgcore.run(spec, "run", {"train.max_steps": 6}, resume=True)
    ((_, state),) = sent
    assert torch.load(io.BytesIO(state), weights_only=True)["step"] == 4


class ReusesItsBuffer(torch.autograd.Function):
    """The identity, with every gradient in one buffer, as a CUDA graph's backward pass has it."""

    @staticmethod
    def forward(context, weight, buffer):
        context.buffer = buffer
        return weight.clone()

    @staticmethod
    def backward(context, gradient):
        return context.buffer.copy_(gradient).detach(), None


def test_gradients_add_up_though_the_backward_pass_reuses_its_buffer():
    layer = torch.nn.Linear(3, 1, bias=False)
    buffer = torch.empty(1, 3)
    model = SimpleNamespace(
        module=layer,
        loss_terms=lambda batch: len(batch[0]),
        batches_per_pass=lambda batch: 1,
        loss=lambda batch: (ReusesItsBuffer.apply(layer.weight, buffer) * batch[0]).sum(),
    )
    spec = SimpleNamespace(train=Train(clip_norm=0), seed=0)
    experiment = SimpleNamespace(spec=spec, model=model, device=torch.device("cpu"))
    rows = torch.arange(9.0).reshape(3, 3) ** 2
    Gradients(experiment, Ranks()).compute([(row[None],) for row in rows], step=1)
    torch.testing.assert_close(layer.weight.grad[0], rows.mean(0))
