"""How many sick jobs get the right alert, and how many healthy ones get any.

Each job trains under a recorder with the default watch. The baselines see the same job: they call
a spike a loss, or a gradient norm, that lies six standard deviations above the last 128 steps'.
"""

import contextlib
import io
import math
import statistics
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import health_jobs
import transformers
from health_jobs import Job, Training

import rgcore

WINDOW = 128
FEWEST_STEPS = 20  # before the baselines have a standard deviation worth the name
WORSE = 1.2
SEED = 0


class Outcome(NamedTuple):
    """What one job did, and what was said about it."""

    alerts: list[rgcore.Alert]
    losses: list[float]  # of every step, from step 1
    grad_norms: list[float]
    val_losses: list[float]  # from before the first step


def record(job: Job, seed: int, out: str) -> Outcome:
    """Train the job, and watch it. The spectra are off, since the rules do not use them."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    training = Training(job, seed)
    outcome = Outcome([], [], [], [training.validation_loss()])
    options = {"optimizer": training.optimizers, "on_alert": outcome.alerts.append}
    with (
        contextlib.redirect_stderr(io.StringIO()),
        rgcore.Recorder(training.model, out, capture="none", spectra=[], **options) as recorder,
    ):
        for figures in training:
            recorder.step(**figures)
            outcome.losses.append(figures["loss"])
            outcome.grad_norms.append(figures["grad_norm"])
            if "val_loss" in figures:
                outcome.val_losses.append(figures["val_loss"])
    assert recorder.error is None, recorder.error
    return outcome


def spikes(values: list[float]) -> Iterator[int]:
    """The steps whose value is not finite, or lies six standard deviations above the last ones."""
    for index, value in enumerate(values):
        if not math.isfinite(value):
            yield index + 1
            return
        recent = values[max(0, index - WINDOW) : index]
        if len(recent) >= FEWEST_STEPS:
            mean = statistics.fmean(recent)
            if value > mean + 6 * statistics.stdev(recent, mean):
                yield index + 1


def first_steps(job: Job, outcome: Outcome) -> dict[str, int | None]:
    """When each method first speaks. In a sick job it counts from the onset on, and rg's alert
    must name the faulty module, if there is one, or a matrix in it."""
    right = [each for each in outcome.alerts if _names(each.where, job.where)]
    steps = {
        "rg": [each.step for each in right],
        "loss": spikes(outcome.losses),
        "gradient": spikes(outcome.grad_norms),
    }
    return {
        method: next((step for step in spoken if step >= job.onset), None)
        for method, spoken in steps.items()
    }


def _names(layer: str, module: str) -> bool:
    return not module or f"{layer}.".startswith(f"{module}.")


def is_as_labelled(job: Job, outcomes: dict[Job, Outcome]) -> bool:
    """Whether the job's validation loss bears out its label. An injected fault needs no proof."""
    losses = outcomes[job].val_losses
    if job.fault:
        return True
    if job.good is None:
        return losses[-1] < losses[0]
    bound = WORSE * min(*losses, outcomes[job.good].val_losses[-1])
    return not losses[-1] <= bound


def job_rows(jobs: list[Job], outcomes: dict[Job, Outcome]) -> Iterator[dict]:
    for job in jobs:
        kinds = " ".join(f"{each.kind}@{each.step}" for each in outcomes[job].alerts)
        label = "sick" if job.is_sick else "healthy"
        if not is_as_labelled(job, outcomes):
            label += "?"
        yield {"job": job.name, "label": label, **first_steps(job, outcomes[job]), "alerts": kinds}


def score_rows(jobs: list[Job], outcomes: dict[Job, Outcome]) -> Iterator[dict]:
    steps = {job: first_steps(job, outcomes[job]) for job in jobs}
    sick = [job for job in jobs if job.is_sick]
    healthy = [job for job in jobs if not job.is_sick]
    for method in ("rg", "loss", "gradient"):
        found = [job for job in sick if steps[job][method]]
        by_both = [job for job in found if steps[job]["rg"]]
        leads = [steps[job][method] - steps[job]["rg"] for job in by_both]
        delays = [steps[job][method] - job.onset for job in found]
        alarms = [job for job in healthy if steps[job][method]]
        yield {
            "method": method,
            "sick jobs found": f"{len(found)} of {len(sick)}",
            "healthy jobs alerted": f"{len(alarms)} of {len(healthy)}",
            "median steps after the onset": statistics.median(delays) if delays else None,
            "rg's median lead": statistics.median(leads) if leads else None,
        }


def alerts(repeat):
    """Each round of `repeat` is another seed."""
    for seed in range(SEED, SEED + repeat):
        halves = health_jobs.halves()
        jobs = [job for half in halves.values() for job in half]
        outcomes = {}
        for job in dict.fromkeys(jobs + [job.good for job in jobs if job.good]):
            with tempfile.TemporaryDirectory() as out:
                outcomes[job] = record(job, seed, out)
        for name, half in halves.items():
            rgcore.print_table(list(job_rows(half, outcomes)), title=f"{name}, seed {seed}")
            yield from ({"half": name, "seed": seed} | row for row in score_rows(half, outcomes))
