import numpy as np
import plain_spectra as plain
import pytest
import torch
from support import ROOT, gaussian, rg
from torch import nn

import rgcore


def own_loop(after_step, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(12):
        optimizer.zero_grad()
        loss = model(torch.randn(64, 20)).square().mean()
        loss.backward()
        optimizer.step()
        after_step(loss=loss)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 16))


def test_the_recorder_writes_a_normal_run_and_changes_nothing():
    own_loop(lambda loss: None, unwatched := network())
    model = network()
    with rgcore.Recorder(model, "run", every=4) as recorder:
        own_loop(recorder.step, model)
        recorder.log(val_loss=0.5)
    run = rgcore.open_run("run")
    torch.testing.assert_close(run.weights(), dict(unwatched.state_dict()), rtol=0, atol=0)
    assert run.status == "complete" and list(run.metrics.step) == list(range(1, 13))
    assert run.metrics.val_loss.iloc[-1] == 0.5 and set(run.fits.step) == {0, 4, 8, 12}
    np.testing.assert_allclose(
        run.spectrum("0.weight"), plain.weight_esd(model[0].weight.detach()), rtol=1e-6
    )
    rg("analyze", "run", "--set", "analysis.spectra=[core-flow]")
    assert set(run.fits.spectrum) == {"core-flow"}
    with pytest.raises(rgcore.InputError, match="overwrite=True"):
        rgcore.Recorder(model, "run")


def test_the_recorder_keeps_what_it_had_when_the_loop_fails():
    model = network()
    with pytest.raises(ZeroDivisionError), rgcore.Recorder(model, "run", every=4) as recorder:
        own_loop(lambda loss: (recorder.step(), 1 / (9 - recorder.steps)), model)
    run = rgcore.open_run("run")
    assert run.status == "failed" and set(run.fits.step) == {0, 4, 8}


def test_the_recorder_stops_capturing_at_the_limit(monkeypatch):
    monkeypatch.setattr("rg_recorder.recorder.LARGE_CAPTURE", 3 * 4 * (20 * 24 + 24 * 16))
    model = network()
    with rgcore.Recorder(model, "run", every=4) as recorder:
        own_loop(recorder.step, model)
    run = rgcore.open_run("run")
    assert run.captured_steps == [0, 3, 4] and set(run.fits.step) == {0, 4, 8, 12}
    assert "Captures stop" in (run.path / "report.html").read_text()


def test_mistakes_raise_input_error():
    run = rgcore.inspect({"w": gaussian(9, 12)})
    for mistake, cause in (
        (lambda: run.spectrum("v"), "no matrix"),
        (lambda: run.matrix("w", 0), "did not capture"),
        (lambda: rgcore.inspect({"w": gaussian(9, 12)}, spectrum="x"), 'mean "spectra"'),
        (lambda: rgcore.open_run("nowhere"), "not a run"),
        (lambda: rgcore.fit(["a"]), "real numbers"),
    ):
        with pytest.raises(rgcore.InputError, match=cause):
            mistake()


@pytest.mark.slow
def test_the_notebook_plots_alpha_against_step():
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/alpha_against_step.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=200).execute()
    assert any("image/png" in output.get("data", {}) for output in notebook.cells[-1].outputs)
