"""With a GPU, every other test trains on it too. These check what only a GPU can show."""

import pytest
import torch
from kills import fingerprint
from support import plugin

import rgcore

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
