"""What watching a job's health costs: in a step, in the pilot, and after a million steps."""

import itertools
import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import attrs
import torch
from measuring import PYTHON, RG, alone, process, rg_run
from torch import nn

import rgcore

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "135M Llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TOKENS = (4, 256)  # sequences in a step, and their length
DEFAULT_EVERY = 10
PAIRS = 4
LONG_RUN = 1_000_000  # steps
BLOCKS = 150  # of two matrices each


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def _watched_steps(name: str, out: str) -> dict[str, float]:
    """Train in AdamW's plain loop, at first alone and then with a reading at every other step.

    Two whole runs differ by more than 2% by chance. So this takes the extra time of a step with a
    reading over the step before it, which covers the hooks in the passes too.
    """
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def train() -> torch.Tensor:
        tokens = torch.randint(model.config.vocab_size, TOKENS)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for _ in range(3):
        train()
    own_peak = _peak_megabytes()

    steps = []
    calls = []
    with rgcore.Recorder(model, out, capture="none", spectra=[], watch=2) as recorder:
        for _ in range(2 * PAIRS + 2):
            start = time.process_time()
            loss = train()
            trained = time.process_time()
            recorder.step(loss=loss)
            steps.append(trained - start)
            calls.append(time.process_time() - trained)
        peak = _peak_megabytes()
    assert recorder.error is None, recorder.error

    # Steps 1 and 2 are both read. Then the odd steps are plain, and their call prepares a reading.
    hooks = [read - plain for plain, read in zip(steps[2::2], steps[3::2], strict=True)]
    return {
        "step": statistics.median(steps[2::2]),
        "hooks": statistics.median(hooks),
        "calls": sum(calls[2:]) / PAIRS,
        "own_peak": own_peak,
        "peak": peak,
    }


def watch(repeat):
    for title, name in MODELS.items():
        rounds = []
        for _ in range(repeat):
            with tempfile.TemporaryDirectory() as out:
                program = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); "
                program += f"import bench_watch; bench_watch.print_steps({name!r}, {out!r})"
                rounds.append(json.loads(process(*PYTHON, "-c", program).output.splitlines()[-1]))
        got = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
        share = (got["hooks"] + got["calls"]) / (DEFAULT_EVERY * got["step"])
        yield alone(f"{title}: a step of 1,024 tokens", got["step"], "CPU s")
        yield alone("  a reading, within the step", got["hooks"], "CPU s")
        yield alone("  a reading, in the recorder's calls", got["calls"], "CPU s")
        yield alone("  one in ten steps slows the job by", 100 * share, "%", "at most 2")
        yield alone("  the job's own peak memory", got["own_peak"], "MB")
        extra = got["peak"] / got["own_peak"] - 1
        yield alone("  which the watch raises by", 100 * extra, "%", "at most 5")


def print_steps(name: str, out: str) -> None:
    print(json.dumps(_watched_steps(name, out)))


def watch_pilot(repeat):
    """The default pilot with and without the watch, in turns."""
    seconds = {0: [], DEFAULT_EVERY: []}
    for _ in range(repeat):
        for every, spent in seconds.items():
            finished, _ = rg_run("mnist_muon", {"train.device": "cpu", "watch.every": every})
            spent.append(finished.seconds)
    without = statistics.median(seconds[0])
    slower = statistics.median(seconds[DEFAULT_EVERY]) / without - 1
    yield alone("the pilot, not watched", without)
    yield alone("  the watch slows it by", 100 * slower, "%", "at most 5")


def _long_run(out: Path) -> list[float]:
    """Record a million steps, and return the CPU seconds of each hundredth of them.

    The readings are made up, since measuring costs the same at any step. All that follows a reading
    is real: the rules, the run folder and TensorBoard.
    """
    from rg_health.instruments import Instruments
    from rg_health.rule_suite import healthy_readings

    readings = itertools.cycle(list(healthy_readings(300, BLOCKS))[200:])

    def read(instruments: Instruments, step: int) -> rgcore.Reading:
        return attrs.evolve(next(readings), step=step)

    marks = []
    options = {"capture": "none", "spectra": [], "trackers": ["tensorboard"]}
    with (
        mock.patch.object(Instruments, "read", read),
        rgcore.Recorder(nn.Linear(4, 4), out, **options) as recorder,
    ):
        for step in range(LONG_RUN + 1):
            if step % (LONG_RUN // 100) == 0:
                marks.append(time.process_time())
            recorder.step(loss=2 + 1 / (step + 1))
    assert recorder.error is None, recorder.error
    return [after - before for before, after in itertools.pairwise(marks)]


def _seconds(call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def watch_long(repeat):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        spent = _long_run(out)
        per_step = 1e6 * 100 / LONG_RUN
        yield alone("a step, in the first tenth", per_step * statistics.fmean(spent[:10]), "CPU us")
        yield alone("  in the last tenth", per_step * statistics.fmean(spent[-10:]), "CPU us")

        def megabytes(pattern: str) -> float:
            return sum(each.stat().st_size for each in out.glob(pattern) if each.is_file()) / 1e6

        for pattern in ("**/*", "health.csv", "metrics.csv", "**/*.html", "**/*tfevents*"):
            yield alone(f"size of {pattern}", megabytes(pattern), "MB")
        yield alone("rows of health.csv", len(rgcore.open_run(out).health), "")
        yield alone("reading run.health", _seconds(lambda: rgcore.open_run(out).health), "CPU s")
        yield alone("rg report, the whole process", process(*RG, "report", out).seconds)
        events = EventAccumulator(str(next(out.glob("**/*tfevents*")).parent))
        yield alone("loading the events, in TensorBoard's Python", _seconds(events.Reload), "CPU s")
        yield alone("  curves", len(events.Tags()["scalars"]), "")
