"""GPT training beside plain PyTorch, and beside the same model under torch.compile."""

import itertools
import sys
import tempfile
import time
from functools import partial
from types import SimpleNamespace

import attrs
import torch
import training_speeds
from measuring import BASELINE, ROOT, TRAINING_STEPS, process, versus

import rgcore
from rgcore.kernels import cpu_has_bfloat16

ARCHITECTURES = {"ngb_v4_one_head": (1, 1), "ngb_v4_small_4x4": (4, 4)}
TOKENS_IN_A_STEP = 8192
# The baseline as it is, on the GPU. Its last line of a step is the optimizer's, so wait there.
ON_CUDA = """
import sys, torch
sys.path.append(sys.argv[1])
import plain_gpt
from torch.optim.optimizer import register_optimizer_step_post_hook
torch.set_default_device("cuda")
register_optimizer_step_post_hook(lambda *_: torch.cuda.synchronize())
print(plain_gpt.tokens_per_second(*map(int, sys.argv[2:]), steps=30))
"""
PRECISIONS = ("float32", "bfloat16")
GPU_STEPS = 200
GPU_WARM_UP = 10


def _changes(device, precision, steps):
    return {
        "data.use": "python-stdlib",
        "data.train_tokens": 500_000,
        "data.probe_batches": 1,
        "data.bleu_prompts": 0,
        "train.device": device,
        "train.precision": precision,
        "train.steps": steps,
        "train.eval_every": steps,
        "train.test_every_epochs": 100,
        "analysis.every": steps,
    }


def gpt(repeat):
    precisions = PRECISIONS if cpu_has_bfloat16() else ("float32",)
    for (spec, shape), precision in itertools.product(ARCHITECTURES.items(), precisions):
        baselines = ("plain", "compiled") if precision == "float32" else ("compiled",)
        loops = {}
        for loop in baselines:
            loops[loop] = partial(training_speeds.of_baseline, "gpt", loop, precision, *shape)
        file = ROOT / f"specs/{spec}.toml"
        changes = _changes("cpu", precision, TRAINING_STEPS)
        loops["rg"] = partial(training_speeds.of_rg, file, changes, TOKENS_IN_A_STEP)
        job = f"{shape[0]} x {shape[1]}, {precision}"
        yield from training_speeds.side_by_side(job, loops, repeat)


def _on_cuda(spec, changes):
    """Tokens a second after the warm-up, which includes any compiling."""
    marks = []

    @attrs.frozen
    class Clock(rgcore.Intervention):
        def build(self, model):
            return self

        def after_step(self, step):
            if step.number in (GPU_WARM_UP, GPU_STEPS):
                torch.cuda.synchronize()
                marks.append(time.perf_counter())

    hooks = SimpleNamespace(rg_interventions=rgcore.hookimpl(lambda: {"clock": Clock}))
    changes |= {"interventions": ["clock"], "analysis.spectra": []}
    with tempfile.TemporaryDirectory() as out:
        rgcore.run(ROOT / f"specs/{spec}.toml", out, changes, arm="muon", plugins={"clock": hooks})
    return (GPU_STEPS - GPU_WARM_UP) * TOKENS_IN_A_STEP / (marks[1] - marks[0])


def gpt_cuda(repeat):
    for spec, shape in ARCHITECTURES.items() if torch.cuda.is_available() else ():
        theirs = float(process(sys.executable, "-c", ON_CUDA, BASELINE, *shape).output)
        for precision, compiled in itertools.product(PRECISIONS, (False, True)):
            ours = _on_cuda(
                spec, _changes("cuda", precision, GPU_STEPS) | {"model.compile": compiled}
            )
            label = f"{shape[0]}x{shape[1]}, {precision}"
            if compiled:
                label += ", compiled"
            yield versus(label, theirs, ours, "tokens/s")
