"""In 16-bit training, the recorder reads the optimizer's float32 masters, and never a wrong one."""

import copy
from types import SimpleNamespace

import pytest
import torch
from recorded_jobs import CHEAP, batch, events, network
from support import gaussian
from torch import nn

import rgcore
from rg_inspect.shards import assemble
from rg_recorder.masters import Masters, rounds_to
from rg_recorder.optimizers import with_wrapped


def master_found(optimizer, parameters, parameter):
    masters = Masters(lambda: parameters)
    masters.look_in(with_wrapped(optimizer))
    piece = masters.piece(parameter)
    master = assemble(parameter.shape, [piece])
    return master if master is not None and rounds_to(master, parameter.detach()) else None


def pairs(count=3):
    masters = [nn.Parameter(gaussian(9, 12, seed=seed)) for seed in range(count)]
    return masters, [nn.Parameter(master.detach().bfloat16()) for master in masters]


def in_groups(masters, parameters):
    return torch.optim.SGD(masters[::-1])


def wrapped(masters, parameters):
    return [SimpleNamespace(step=print, optimizer=torch.optim.SGD(masters))]


def flat(masters, parameters):
    return torch.optim.SGD([torch.cat([master.detach().flatten() for master in masters])])


def in_state(masters, parameters):
    optimizer = torch.optim.SGD(parameters)
    for master, parameter in zip(masters, parameters, strict=True):
        optimizer.state[parameter] = {"slow": parameter.float(), "master_param": master}
    return optimizer


def as_apex(masters, parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.param_groups_master = [{"params": masters}]
    return optimizer


def as_megatron(masters, parameters):
    for master, parameter in zip(masters, parameters, strict=True):
        parameter.main_param = master
    return torch.optim.SGD(parameters)


@pytest.mark.parametrize("keep", [in_groups, wrapped, flat, in_state, as_apex, as_megatron])
def test_each_way_to_keep_masters(keep):
    masters, parameters = pairs()
    optimizer = keep(masters, parameters)
    for master, parameter in zip(masters, parameters, strict=True):
        assert master_found(optimizer, parameters, parameter).equal(master)


def test_what_is_only_like_a_master_is_not_taken():
    masters, parameters = pairs(2)
    averaging = torch.optim.SGD(parameters)
    averaging.state[parameters[0]] = {"ema": masters[0], "master_param": masters[1]}
    assert master_found(averaging, parameters, parameters[0]) is None
    twin = nn.Parameter(parameters[0].detach().clone())
    assert master_found(torch.optim.SGD(masters), [*parameters, twin], twin) is None
    assert master_found(torch.optim.SGD(masters), [*parameters, twin], parameters[0]) is None
    twin.requires_grad_(False)  # as a frozen teacher is
    assert master_found(torch.optim.SGD(masters), [*parameters, twin], twin) is None


def record(out, model, optimizer, update, **options):
    options = CHEAP | {"every": 3, "spectra": "log-flow", "matrices": "2.weight"} | options
    with rgcore.Recorder(model, out, optimizer=optimizer, **options) as recorder:
        for step in (1, 2, 3):
            model.zero_grad()
            model(batch(step).bfloat16()).square().mean().backward()
            update()
            recorder.step()
    return rgcore.open_run(out)


def test_flows_work_in_16_bits_given_the_optimizer():
    fine = network()
    model, optimizer = copy.deepcopy(fine).bfloat16(), torch.optim.AdamW(fine.parameters(), 1e-4)

    def update():
        for master, parameter in zip(fine.parameters(), model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        model.load_state_dict(fine.state_dict())

    run = record("run", model, optimizer, update)
    assert list(run.fits.status) == ["ok"] and run.matrix("2.weight", 3).equal(fine[2].weight)
    run = record("found", model, None, update)
    assert list(run.fits.status) == ["ok"] and run.matrix("2.weight", 3).equal(fine[2].weight)
    run = record("other", model, torch.optim.SGD(model.parameters()), update)
    assert list(run.fits.status) == ["below-precision"] and events(run) == ["no-master"]


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "status"), [(2e-4, "ok"), (3e-6, "below-precision")])
def test_kahan_compensation_is_added_and_its_own_rounding_counts(lr, status):
    from pytorch_optimizer import StableAdamW

    model = network().bfloat16()
    fine = copy.deepcopy(model).float()
    optimizer, exact = (StableAdamW(x.parameters(), lr, weight_decay=0) for x in (model, fine))

    def update():
        for master, parameter in zip(fine.parameters(), model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        exact.step()
        optimizer.step()

    start = fine[2].weight.detach().clone()
    run = record("run", model, optimizer, update)
    error = (run.matrix("2.weight", 3) - fine[2].weight).norm() / (fine[2].weight - start).norm()
    assert list(run.fits.status) == [status] and error < 0.03
