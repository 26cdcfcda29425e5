"""A schedule-free job is recorded at the weights that it evaluates, and keeps its own bits."""

import copy
import gc
import weakref

import pytest
import torch
from recorded_jobs import CHEAP, batch, network
from torch.optim.optimizer import _global_optimizer_post_hooks

import rgcore

OPTIONS = CHEAP | {"every": 3, "spectra": "weight-esd", "matrices": "2.weight"}


def adamw(parameters):
    import schedulefree  # late, since every recorder searches for its optimizers once it is loaded

    return schedulefree.AdamWScheduleFree(parameters, 0.03)


def wrapper(parameters):
    import schedulefree

    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, 0.3))


def take_steps(model, optimizer, count, after_step=lambda: None):
    optimizer.train()
    for step in range(count):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        optimizer.step()
        after_step()


def plain_job(make, count):
    """Its weights at the training point, and at the evaluation point."""
    model = network()
    optimizer = make(model.parameters())
    take_steps(model, optimizer, count)
    trained_at = copy.deepcopy(model.state_dict())
    optimizer.eval()
    assert not model[2].weight.allclose(trained_at["2.weight"])
    return trained_at, model.state_dict()


def assert_same_bits(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("make", [adamw, wrapper])
@pytest.mark.parametrize(
    ("ending", "is_given"), [("train", True), ("eval", True), ("train", False), ("error", False)]
)
def test_the_evaluated_weights_are_recorded(make, ending, is_given):
    model = network()
    optimizer = make(model.parameters())
    recorder = rgcore.Recorder(model, "run", optimizer=optimizer if is_given else None, **OPTIONS)
    take_steps(model, optimizer, 5, recorder.step)
    if ending == "eval":
        optimizer.eval()
    run = recorder.close(ValueError() if ending == "error" else None)

    trained_at, evaluated = plain_job(make, 5)
    assert_same_bits(run.matrix("2.weight", 3), plain_job(make, 3)[1]["2.weight"])
    assert_same_bits(run.weights(), evaluated)
    assert_same_bits(model.state_dict(), evaluated if ending == "eval" else trained_at)
    optimizer.eval()  # which moves the weights only if the optimizer is in its training mode
    assert_same_bits(model.state_dict(), evaluated)


@pytest.mark.parametrize("make", [adamw, wrapper])
def test_a_restart_finds_the_optimizer_before_its_first_step(make):
    model = network()
    optimizer = make(model.parameters())
    for start in (0, 3):
        with rgcore.Recorder(model, "run", resume=True, start=start, **OPTIONS) as recorder:
            take_steps(model, optimizer, 3, recorder.step)
    run = rgcore.open_run("run")
    assert sorted(set(run.fits.step)) == [0, 3, 6]
    assert not (run.path / "set-aside").exists()


def test_only_the_optimizer_in_use_counts_and_none_is_kept_alive():
    hooks = len(_global_optimizer_post_hooks)
    model = network()
    recorder = rgcore.Recorder(model, "run", **OPTIONS)
    first = adamw(model.parameters())
    take_steps(model, first, 3, recorder.step)

    second = torch.optim.SGD(model.parameters(), 0.1)
    second.step()
    recorder.step(step=6)
    assert_same_bits(rgcore.open_run("run").matrix("2.weight", 6), model[2].weight.detach())

    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None
    recorder.close()
    assert len(_global_optimizer_post_hooks) == hooks
