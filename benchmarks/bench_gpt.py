"""GPT training beside plain PyTorch. Ours is the mean over a real run; theirs, the best step."""

import itertools
import sys
import tempfile
import time
from statistics import median
from types import SimpleNamespace

import attrs
import torch
from measuring import BASELINE, ROOT, process, rg_run, versus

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


PRECISIONS = {"float32": "3x", "bfloat16": "5x"}
CPU_STEPS, GPU_STEPS, GPU_WARM_UP = 12, 200, 10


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
    precisions = PRECISIONS if cpu_has_bfloat16() else {"float32": PRECISIONS["float32"]}
    for spec, shape in ARCHITECTURES.items():
        rounds = []
        for _ in range(repeat):
            plain = process(sys.executable, BASELINE / "plain_gpt.py", *shape)
            rounds.append([(float(plain.output), plain.megabytes)])
            for precision in precisions:
                finished, phases = rg_run(spec, _changes("cpu", precision, CPU_STEPS))
                rounds[-1].append(
                    (CPU_STEPS * TOKENS_IN_A_STEP / phases["train"], finished.megabytes)
                )
        theirs, *ours = (list(map(median, zip(*x, strict=True))) for x in zip(*rounds, strict=True))
        for (name, target), (speed, peak) in zip(precisions.items(), ours, strict=True):
            label = f"{shape[0]}x{shape[1]}, {name}"
            yield versus(label, theirs[0], speed, "tokens/s", target)
            yield versus(f"{label}, peak memory", theirs[1], peak, "MB", "1x")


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
            label = f"{shape[0]}x{shape[1]}, {precision}{', compiled' * compiled}"
            yield versus(label, theirs, ours, "tokens/s")
