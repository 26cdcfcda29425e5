"""GPT training beside plain PyTorch. Ours is the mean over a real run; theirs, the best step."""

import sys
from statistics import median

import torch
from measuring import BASELINE, process, rg_run, versus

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


def _ours(spec, device, steps, changes):
    changes = changes | {
        "data.use": "python-stdlib",
        "data.train_tokens": 500_000,
        "data.probe_batches": 1,
        "data.bleu_prompts": 0,
        "train.steps": steps,
        "train.device": device,
        "train.test_every_epochs": "",
        "train.eval_every": steps,
        "analysis.every": steps,
    }
    finished, phases = rg_run(spec, changes)
    return steps * TOKENS_IN_A_STEP / phases["train"], finished.megabytes


def _compare(device, steps, repeat, plain_command, variants):
    for spec, shape in ARCHITECTURES.items():
        rounds = []
        for _ in range(repeat):
            plain = process(sys.executable, *plain_command, *shape)
            ours = [_ours(spec, device, steps, changes) for changes, _ in variants.values()]
            rounds.append([(float(plain.output), plain.megabytes), *ours])
        theirs, *ours = (list(map(median, zip(*x, strict=True))) for x in zip(*rounds, strict=True))
        for (name, (_, target)), (speed, peak) in zip(variants.items(), ours, strict=True):
            label = f"{shape[0]}x{shape[1]}, {name}"
            yield versus(label, theirs[0], speed, "tokens/s", target if device == "cpu" else "")
            if device == "cpu":
                yield versus(f"{label}, peak memory", theirs[1], peak, "MB", "1x")


PRECISIONS = {"float32": ({}, "3x"), "bfloat16": ({"train.precision": "bfloat16"}, "5x")}


def gpt(repeat):
    yield from _compare("cpu", 12, repeat, [BASELINE / "plain_gpt.py"], PRECISIONS)


def gpt_cuda(repeat):
    """As the specs ship, with the time to compile included."""
    if torch.cuda.is_available():
        yield from _compare("cuda", 3000, repeat, ["-c", ON_CUDA, BASELINE], PRECISIONS)
