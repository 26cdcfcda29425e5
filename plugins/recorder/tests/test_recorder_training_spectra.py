"""The spectra of the momentum and of activations, in someone else's loop."""

import numpy as np
import pytest
import torch
from torch import nn

import rgcore


def squared_singular_values(matrix):
    return np.sort(torch.linalg.svdvals(matrix.double()).square().numpy())


@pytest.mark.parametrize(("kind", "key"), [("AdamW", "exp_avg"), ("SGD", "momentum_buffer")])
def test_they_are_those_of_the_optimizers_buffer_and_of_the_steps_first_inputs(kind, key):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 22))
    options = {"momentum": 0.9} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)
    spectra = ["momentum-esd", {"use": "activation-esd", "rows": 50}]
    hooks = set(nn.modules.module._global_forward_pre_hooks)

    with rgcore.Recorder(model, "run", spectra=spectra, every=2, nulls=[]) as recorder:
        for _ in range(4):
            batches = torch.randn(2, 32, 20)
            for batch in batches:
                model(batch).square().mean().backward()
            inputs = torch.tanh(batches.flatten(0, 1) @ model[0].weight.T + model[0].bias).detach()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step()

    run = rgcore.open_run("run")
    momentum = squared_singular_values(optimizer.state[model[2].weight][key])
    assert run.spectrum("2.weight", "momentum-esd", 4) == pytest.approx(momentum, rel=1e-4)
    label = next(name for name in run.fits.spectrum if name.startswith("activation-esd"))
    activations = squared_singular_values(inputs[:50])
    assert run.spectrum("2.weight", label, 4) == pytest.approx(activations, rel=1e-4)
    assert set(nn.modules.module._global_forward_pre_hooks) <= hooks
