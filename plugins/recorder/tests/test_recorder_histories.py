"""A recorder through random histories of launches, and through a job that is requeued for ever."""

import contextlib
import copy
import itertools
import random
from pathlib import Path

import attrs
import pytest
from recorded_jobs import Killed, aside, events, light_recorder, network, take_step

import rgcore


@attrs.define
class Job:
    """A model on its way. Its losses so far name its history."""

    model: object
    rate: float = 0.5
    losses: tuple = ()

    @property
    def step(self):
        return len(self.losses)

    def advance(self):
        self.losses += (float(take_step(self.model, self.step + 1, self.rate)),)


class World:
    """Launches jobs at one folder, and notes all that they have had recorded."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.checkpoints = [Job(network())]
        self.histories = set()  # each is the losses up to a recorded step
        self.captures = set()

    def next_job(self):
        kind = self.random.choice(["requeue", "requeue", "restart", "branch", "rerun", "other"])
        if kind == "other":
            job = Job(network(seed=self.random.randrange(1, 10**6)))
            for _ in range(self.random.choice([0, 0, 4, 5])):  # trained elsewhere
                job.advance()
            return job
        if kind == "rerun":
            return Job(network())
        if kind == "requeue":
            return copy.deepcopy(self.checkpoints[-1])
        job = copy.deepcopy(self.random.choice(self.checkpoints))
        if kind == "branch":
            job.rate *= 0.7
        return job

    def launch(self):
        job = self.next_job()
        launched = copy.deepcopy(job)
        start = self.random.choice([None, job.step])
        with contextlib.suppress(Killed), light_recorder(job.model, start=start, every=2) as made:
            if self.random.random() < 0.15:
                raise Killed
            self.train(job, made)
            if self.random.random() < 0.15:
                job.model.load_state_dict(launched.model.state_dict())
                job.losses = launched.losses
                job.rate *= self.random.choice([1, 0.7])
                self.train(job, made)
            if self.random.random() < 0.6:
                raise Killed
        assert made.error is None

    def train(self, job, recorder):
        for _ in range(self.random.randint(1, 6)):
            job.advance()
            recorder.step(step=job.step, loss=job.losses[-1])
            self.histories.add(job.losses)
            if job.step % 2 == 0:
                self.captures.add((job.step, job.model[2].weight.detach().numpy().tobytes()))
                self.checkpoints.append(copy.deepcopy(job))

    def check(self):
        rows = set()
        captures = set()
        for run in (rgcore.open_run("run"), *aside()):
            own = list(zip(run.metrics.step, run.metrics.get("loss", ()), strict=True))
            rows.update(own)
            for step in run.captured_steps:
                captures.add((step, run.matrix("2.weight", step).numpy().tobytes()))
            # Only a job that skips ahead has no digest to be held to, and then rg says so.
            for _, stretch in itertools.groupby(enumerate(own), lambda x: x[1][0] - x[0]):
                unbroken = {row for _, row in stretch}
                assert any(unbroken <= set(enumerate(each, 1)) for each in self.histories)
                assert len(unbroken) == len(own) or "restart" in events(run)
        assert rows == {(len(each), each[-1]) for each in self.histories}
        assert captures >= self.captures


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
)
def test_no_history_loses_or_splices_what_was_recorded(seed):
    world = World(seed)
    for launch in range(12):
        world.launch()
        if launch % 4 == 3:
            world.check()


def afresh(launch):
    """It is killed before its first checkpoint, and draws other weights each time."""
    return Job(network(seed=launch)), 1 + launch % 3


def before_any_step(launch):
    return Job(network(seed=launch)), 0


def never_the_same(launch):
    """It comes back to one checkpoint, and goes on from there with other batches or dropout."""
    job = Job(network())
    if launch:
        job.advance()
        job.advance()
        job.rate = 0.1 + launch * 0.618 % 1
    return job, 3


def requeue(kind, launches):
    for launch in launches:
        job, steps = kind(launch)
        with pytest.raises(Killed), light_recorder(job.model, every=2) as recorder:
            for _ in range(steps):
                job.advance()
                recorder.step(step=job.step, loss=job.losses[-1])
            raise Killed
        assert recorder.error is None


def bytes_beside_the_manifests():
    """Those still grow at first, since they list a job's first twenty launches."""
    files = (file for file in Path("run").rglob("*") if file.name != "manifest.json")
    return sum(file.stat().st_size for file in files if file.is_file())


@pytest.mark.parametrize("kind", [afresh, before_any_step, never_the_same])
@pytest.mark.parametrize("count", [10, 60])
@pytest.mark.slow
def test_a_job_that_is_requeued_for_ever_does_not_fill_the_disk(kind, count, monkeypatch):
    monkeypatch.setattr("rg_recorder.set_aside.MAX_FALSE_STARTS", 2)
    with light_recorder(network(seed=10**6), every=2) as finished:
        finished.step(loss=1.0)
    requeue(kind, range(count // 2))
    halfway = bytes_beside_the_manifests()
    requeue(kind, range(count // 2, count))
    assert bytes_beside_the_manifests() < 1.2 * halfway
    runs = [rgcore.open_run("run"), *aside()]
    assert len(runs) == (1 if kind is before_any_step else 4)
    assert [run.status for run in runs].count("complete") == 1
