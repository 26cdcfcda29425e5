from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

import rgcore
import rgcore.testing
from rgcore.cli import rg


def test_keeps_the_contract():
    rgcore.testing.check("spectrum", "tangent-kernel")


def test_of_a_linear_model_it_is_the_kernel_of_the_inputs():
    torch.manual_seed(0)
    model = torch.nn.Linear(30, 4, bias=False)
    inputs = torch.randn(20, 30)

    def probe():
        return torch.nn.functional.cross_entropy(model(inputs), torch.arange(20) % 4)

    run = rgcore.inspect(model, probe=probe, spectra=["tangent-kernel"])
    leaders = model(inputs).argmax(1)
    kernel = (inputs @ inputs.T) * (leaders[:, None] == leaders)
    values = run.spectrum("(all)", "tangent-kernel")
    np.testing.assert_allclose(values, torch.linalg.eigvalsh(kernel), rtol=1e-4)


def test_is_added_to_a_finished_run(tmp_path):
    changes = {"train.steps": 10, "model.hidden": [8, 8]}
    rgcore.run(Path(__file__).parent.parent / "spec.toml", tmp_path, changes)
    added = 'analysis.spectra=["weight-esd", "tangent-kernel"]'
    assert CliRunner().invoke(rg, ["analyze", str(tmp_path), "--set", added]).exit_code == 0
    rows = rgcore.open_run(tmp_path).fits.query("spectrum == 'tangent-kernel'")
    assert set(rows.step) == {0, 10}
    assert set(rows.query("matrix == '(all)'").status) == {"ok"}
