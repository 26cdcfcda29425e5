import numpy as np
import pytest
import torch

import rgcore
import rgcore.testing
from rgcore.testing import toy

TABLE = {"data": "toy", "model": "toy", "optimizer": "sgd", "train": {"steps": 6, "device": "cpu"}}


def train(out, spectra, changes=None):
    changes = {"analysis": {"every": 3, "spectra": spectra}} | (changes or {})
    return rgcore.run(TABLE, out, changes, plugins={"toy": toy}, resume=True)


def squares(tensor):
    return np.sort(torch.linalg.svdvals(tensor.double()).numpy() ** 2)


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["momentum-esd", "activation-esd"])
def test_contract(name):
    rgcore.testing.check("spectrum", name)


def test_momentum_is_that_steps_buffer_also_after_a_new_analysis():
    from click.testing import CliRunner

    from rgcore.cli import rg

    run = train("run", ["weight-esd", "momentum-esd"], {"optimizer.weight_decay": 0})
    torch.manual_seed(1337)
    model, batches = toy.ToyModel().build(toy.INFO), toy.Clusters().batches(1337, 128, 0)
    optimizer = torch.optim.SGD(model.module.parameters(), 0.05, momentum=0.9, nesterov=True)
    expected = {}
    for step in range(1, 7):
        optimizer.zero_grad()
        model.loss(next(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.module.parameters(), 1.0)
        optimizer.step()
        expected[step] = squares(optimizer.state[model.module.fc2.weight]["momentum_buffer"])
    for _ in range(2):
        rows = run.fits.query("spectrum == 'momentum-esd' and matrix == 'fc2.weight'")
        assert list(rows.step) == [3, 6] and rows.null_alpha.isna().all()
        for step in (3, 6):
            found = run.spectrum("fc2.weight", "momentum-esd", step)
            np.testing.assert_allclose(found[-40:], expected[step][-40:], rtol=1e-4)
        arguments = ["analyze", "run", "--set", "analysis.nulls=[shuffled-weights]"]
        assert CliRunner().invoke(rg, arguments).exit_code == 0
    summary = run.summary.query("matrix == 'fc2.weight'").set_index("spectrum")
    assert summary.null["weight-esd"] == "shuffled-weights"
    assert summary.verdict["momentum-esd"] == "inconclusive"


def test_activations_are_the_layers_inputs_and_change_nothing():
    run = train("run", [{"use": "activation-esd", "rows": 80}])
    model = toy.ToyModel().build(toy.INFO).module
    model.load_state_dict(run.weights())
    inputs = model[:2](toy.Clusters().probe("train")[0][0])[:80].detach()
    np.testing.assert_allclose(run.spectrum("fc2.weight", "activation-esd"), squares(inputs), 1e-5)
    assert set(run.fits.query("matrix == 'fc2.weight'")["shape"]) == {"80x64"}
    torch.testing.assert_close(run.weights(), train("plain", []).weights(), rtol=0, atol=0)


def test_a_resume_gives_the_same_rows():
    spectra = ["momentum-esd", "activation-esd"]
    train("parts", spectra, {"train.max_steps": 4})
    assert train("parts", spectra).fits.equals(train("whole", spectra).fits)


def test_what_has_no_buffer_says_so():
    run = train("run", ["momentum-esd"], {"optimizer.momentum": 0})
    assert set(run.fits.status) == {"degenerate"}
    assert 'nothing was published as "momentum"' in run.fits.reason[0]
    with pytest.raises(rgcore.InputError, match="needs a step of rg run"):
        rgcore.inspect(torch.nn.Linear(9, 9), spectra="momentum-esd")
