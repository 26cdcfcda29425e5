"""What recording distilgpt2 costs, beside the last release and WeightWatcher in the loop."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import old_release
import torch
from measuring import PYTHON, alone, process, versus

import rgcore

DISTILGPT2 = "distilbert/distilgpt2"
# Every tool's first default sample with an update is at step 10, which also needs step 9.
LOOP = """
import json, logging, resource, statistics, sys, time, warnings
import torch
from transformers import AutoModelForCausalLM

tool, name, out = sys.argv[1:]
model, spent = AutoModelForCausalLM.from_pretrained(name), []

def timed(call, *arguments, **options):
    start = time.process_time()
    result = call(*arguments, **options)
    spent.append(time.process_time() - start)
    return result

@torch.no_grad()
def update():
    for parameter in model.parameters():
        for part in parameter.view(-1).split(2**20):  # so that the noise takes no memory
            part.add_(torch.randn_like(part), alpha=1e-4)

def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)

update()
own = peak_megabytes()
if tool == "weightwatcher":
    import weightwatcher

    logging.getLogger("weightwatcher").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    timed(weightwatcher.WeightWatcher(model=model).analyze)
    figures = {"sample": spent[0]}
else:
    import rgcore

    recorder = timed(rgcore.Recorder, model, out)
    for step in range(1, 11):
        if step >= 9:
            update()
        timed(recorder.step, loss=torch.tensor(1.0))
    assert timed(recorder.close).status == "complete"
    figures = {"opening": spent[0], "sample": sum(spent[9:11]), "closing": spent[11]}
    figures["unsampled"] = 1e6 * statistics.median(spent[1:9])
print(json.dumps(figures | {"memory": peak_megabytes() - own}))
"""
STEPS, SEQUENCE, BATCH, ACCUMULATE = 100, 1024, 32, 16  # 524,288 tokens a step


def loop(python, tool, repeat=1):
    """The medians of its figures, each time in a new process."""
    rounds = []
    for _ in range(repeat):
        with tempfile.TemporaryDirectory() as out:
            output = process(*python, "-c", LOOP, tool, DISTILGPT2, out).output
        rounds.append(json.loads(output.splitlines()[-1]))
    return {key: median(each[key] for each in rounds) for key in rounds[0]}


def recorder(repeat):
    ours, watcher = loop(PYTHON, "rg", repeat), loop(PYTHON, "weightwatcher", repeat)
    what = "a default sample of distilgpt2"
    yield versus(f"{what}, against WeightWatcher", watcher["sample"], ours["sample"], "CPU s")
    yield versus("  memory beyond the model's", watcher["memory"], ours["memory"], "MB")
    if not old_release.is_in_history():
        rgcore.note(f"Skipped: this clone's history lacks release {old_release.VERSION}.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        old = loop(old_release.python_with(old_release.install(Path(scratch))), "rg", repeat)
    for key, title, unit, target in (
        ("sample", f"{what}, against {old_release.VERSION}", "CPU s", ""),
        ("memory", "  memory beyond the model's, closing included", "MB", "under 1,000"),
        ("unsampled", "  a step that is not sampled", "CPU us", ""),
        ("opening", "  opening, which samples step 0", "CPU s", ""),
        ("closing", "  closing", "CPU s", ""),
    ):
        yield versus(title, old[key], ours[key], unit, target)


def recorder_cuda(repeat):
    """GPT-2 small on random tokens, in bfloat16 autocast, sampled every 100 steps.

    The device is synchronised around the recorder's calls, so all that they cost is counted.
    """
    if not torch.cuda.is_available():
        rgcore.note("Skipped: there is no CUDA device.")
        return
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)

    def train():
        optimizer.zero_grad()
        for _ in range(ACCUMULATE):
            tokens = torch.randint(model.config.vocab_size, (BATCH, SEQUENCE), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            (loss / ACCUMULATE).backward()
        optimizer.step()
        return loss

    def now():
        torch.cuda.synchronize()
        return time.perf_counter()

    train()
    training = recording = 0.0
    with tempfile.TemporaryDirectory() as out, rgcore.Recorder(model, out, every=STEPS) as watching:
        for _ in range(repeat * STEPS):
            start, loss, trained = now(), train(), now()
            watching.step(loss=loss)
            training, recording = training + trained - start, recording + now() - trained
        assert watching.error is None, watching.error
    yield alone(f"GPT-2 small, {STEPS} steps of half a million tokens", training / repeat)
    yield alone("  the recorder's calls", recording / repeat)
    yield alone("  which slow it by", 100 * recording / training, "%", "under 3")
