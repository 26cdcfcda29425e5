"""With a GPU, every other test trains on it too. These check what only a GPU can show."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kills import fingerprint
from safetensors.torch import save_file
from support import gaussian, plugin

import rgcore
from rgcore.spec.sections import Train
from rgcore.training.gradients import Gradients
from rgcore.training.ranks import Ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SHORT = {"train.steps": 12, "data.train_tokens": 20_000, "data.probe_batches": 1}


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_a_step_does_not_wait_for_the_gpu(optimizer, request):
    class Strict(rgcore.Intervention):
        def before_step(self, step):
            torch.cuda.set_sync_debug_mode("error" if 3 <= step.number < 9 else "default")

    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    changes = SHORT | {"optimizer": optimizer, "interventions": ["strict"]}
    extra = {"extra": plugin(intervention={"strict": Strict()})}
    run = rgcore.run("specs/ngb_quick.toml", "run", changes, plugins=extra)
    assert (run.status, run.manifest["device"]) == ("complete", "cuda")


def test_a_compiled_model_agrees_and_resumes_exactly():
    changes = SHORT | {"optimizer": "sgd", "capture": "none", "analysis.every": 6}
    eager, compiled = (
        rgcore.run("specs/ngb_quick.toml", str(on), changes | {"model.compile": on})
        for on in (False, True)
    )
    torch.testing.assert_close(compiled.weights(), eager.weights(), rtol=0, atol=1e-4)
    changes |= {"model.compile": True, "model.dropout": 0.1}
    rgcore.run("specs/ngb_quick.toml", "whole", changes)
    rgcore.run("specs/ngb_quick.toml", "parts", changes | {"train.max_steps": 6})
    rgcore.run("specs/ngb_quick.toml", "parts", changes, resume=True)
    assert fingerprint("parts") == fingerprint("whole")


def test_the_gpu_agrees_with_the_cpu(spec):
    runs = (
        rgcore.run(spec, name, {"train.device": name, "optimizer": "sgd"})
        for name in ("cpu", "cuda")
    )
    torch.testing.assert_close(*(run.weights() for run in runs), rtol=0, atol=1e-5)


def fits(series, device, **options):
    table = rgcore.inspect(series, device=device, **options).fits
    assert "error" not in set(table.status)
    return table


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-3)])
def test_fits_on_the_gpu_equal_the_cpus(dtype, tolerance):
    shapes = {"wide": (300, 700), "tall": (520, 260), "square": (300, 300), "small": (20, 30)}
    files = [f"step-{step}.safetensors" for step in (0, 1)]
    for step, file in enumerate(files):
        weights = {n: gaussian(*s) + step * gaussian(*s, seed=1) for n, s in shapes.items()}
        save_file({name: each.to(dtype) for name, each in weights.items()}, file)
    spectra = ["weight-esd", "update-esd", "log-flow", "core-flow", "grassmann-angles"]
    here, there = (fits(files, device, spectra=spectra) for device in ("cpu", "cuda"))
    for column in ("status", "n_values", "n_tail", "rank_loss"):
        assert there[column].equals(here[column]), column
    np.testing.assert_allclose(there.alpha, here.alpha, rtol=tolerance)
    np.testing.assert_allclose(there.null_alpha, here.null_alpha, rtol=1e-3)  # drawn in float32


def test_a_matrix_that_does_not_fit_on_the_gpu_goes_to_the_cpu(request):
    weights = {"large": gaussian(300, 60_000)}
    expected = fits(weights, "cpu", nulls=[])
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats(0).get("num_ooms", 0)
    allowed = torch.cuda.memory_reserved(0) + weights["large"].nbytes // 2
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0, 0))
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(allowed / total, 0)
    found = fits(weights, "cuda:0", nulls=[])
    assert torch.cuda.memory_stats(0)["num_ooms"] > failures
    assert list(found.redone_on) == ["cpu"]
    np.testing.assert_allclose(found.alpha, expected.alpha, rtol=1e-9)


def test_a_compiled_model_accumulates_as_an_eager_one_does(monkeypatch):
    monkeypatch.setattr("_rg_bundled.rg_ngb_gpt.model.GPU_PASS", 1)  # a pass for each batch
    changes = SHORT | {"optimizer": "sgd", "capture": "none", "train.accumulate": 3}
    eager, compiled = (
        rgcore.run("specs/ngb_quick.toml", str(on), changes | {"model.compile": on})
        for on in (False, True)
    )
    np.testing.assert_allclose(compiled.metrics.grad_norm, eager.metrics.grad_norm, rtol=1e-3)
    torch.testing.assert_close(compiled.weights(), eager.weights(), rtol=0, atol=1e-4)


@pytest.fixture
def nccl_group(tmp_path):
    """Of one rank, since NCCL gives no GPU to two."""
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    ranks = Ranks(world_size=2)
    ranks.init_device_group(torch.device("cuda"))
    yield ranks
    torch.cuda.set_sync_debug_mode("default")
    ranks.group.abort()  # as after a failure
    torch.distributed.destroy_process_group()


def test_a_step_under_ddp_does_not_wait_for_the_gpu(nccl_group):
    layer = torch.nn.Linear(8, 8).cuda()
    model = SimpleNamespace(
        module=layer,
        loss_terms=lambda batch: len(batch[0]),
        batches_per_pass=lambda batch: 1,
        loss=lambda batch: layer(batch[0]).mean(),
    )
    spec = SimpleNamespace(train=Train(), seed=0)
    experiment = SimpleNamespace(spec=spec, model=model, device=torch.device("cuda"))
    gradients = Gradients(experiment, nccl_group)
    for step in range(1, 6):
        torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
        gradients.compute([(torch.ones(4, 8),)], step)
    assert layer.weight.grad is not None


def test_a_run_on_the_cpu_leaves_the_gpu_alone(spec):
    allocations = torch.cuda.memory_stats(0).get("allocation.all.allocated", 0)
    rgcore.run(spec, "run", {"train.device": "cpu"})
    assert torch.cuda.memory_stats(0).get("allocation.all.allocated", 0) == allocations


def test_a_recorder_waits_for_the_gpu_only_at_a_sample(request):
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    model = torch.nn.Linear(64, 96)
    with rgcore.Recorder(model, "run", every=50) as recorder:
        model.cuda()  # only now, as Trainer and Lightning may
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for step in range(1, 51):
            torch.cuda.set_sync_debug_mode("error" if 3 < step < 45 else "default")
            loss = model(torch.randn(8, 64, device="cuda")).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            recorder.step(loss=loss)
            losses.append(loss.detach())
    assert recorder.error is None
    np.testing.assert_allclose(rgcore.open_run("run").metrics.loss, torch.stack(losses).cpu())
