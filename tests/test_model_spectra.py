"""Spectra that need the model: in a run, afterwards, in a recorder and in an inspection."""

import copy
import itertools
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import torch
from support import gaussian, plugin, refusal, rg, sets, train_toy
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

import rgcore
from rgcore import DataInfo, InputError, ModelSpectrum
from rgcore.testing import ContractError, check

QUICK = {"scope": "model", "least": False, "trace_draws": 0}
HESSIAN = {"use": "hessian", **QUICK}
BOTH = [HESSIAN, {"use": "gauss-newton", **QUICK}]
SET_HESSIAN = 'analysis.spectra=[{use="hessian", scope="model", least=false, trace_draws=0}]'


def dense_matrices(module, inputs, targets, names=None):
    """The Hessian and the Gauss-Newton matrix in float64, row by row."""
    module = copy.deepcopy(module).double().eval()
    parameters = [p for name, p in module.named_parameters() if names is None or name in names]
    if inputs.is_floating_point():
        inputs = inputs.double()

    def flat_gradient(number, **options):
        pieces = torch.autograd.grad(
            number, parameters, retain_graph=True, materialize_grads=True, **options
        )
        return torch.cat([piece.flatten() for piece in pieces])

    with sdpa_kernel(SDPBackend.MATH):
        output = module(inputs)
    logits = getattr(output, "logits", output).flatten(0, -2)
    gradient = flat_gradient(cross_entropy(logits, targets.flatten()), create_graph=True)
    hessian = torch.stack([flat_gradient(entry) for entry in gradient])

    jacobian = torch.stack([flat_gradient(logit) for logit in logits.flatten()])
    jacobian = jacobian.unflatten(0, logits.shape)
    shares = logits.detach().softmax(1)
    middle = torch.diag_embed(shares) - shares[:, :, None] * shares[:, None]
    gauss_newton = torch.einsum("nap,nab,nbq->pq", jacobian, middle, jacobian) / len(logits)
    return {"hessian": hessian, "gauss-newton": gauss_newton}


def assert_top_ten(run, matrix, spectrum, dense):
    expected = torch.linalg.eigvalsh(dense)[-10:]
    rows = run.fits.query("matrix == @matrix and spectrum == @spectrum")
    if spectrum.startswith("preconditioned"):  # Adam magnifies a bias before a norm a millionfold
        expected = expected[expected > rows.resolution.iloc[-1]]
    np.testing.assert_allclose(run.spectrum(matrix, spectrum), expected, rtol=1e-3)


class Spy(ModelSpectrum):
    """Keeps the last probe's model, batch and optimizer state."""

    scope = "model"

    def measure(self, probe, matrix):
        self.module = copy.deepcopy(probe.module)
        self.batch = probe.parts(12)[0].batch
        self.state = {name: probe.optimizer_state(name) for name in probe.parameters(matrix)}
        return torch.ones(1)


class Tokens(rgcore.Dataset):
    info = DataInfo("tokens", 4, 7)

    def batches_per_epoch(self, batch_size):
        return 4

    def load(self):
        return {}

    def batches(self, seed, batch_size, start):
        return map(self._batch, itertools.count(start + 1))

    def probe(self, split):
        return [self._batch(0)]

    def _batch(self, seed):
        tokens = torch.randint(7, (12, 5), generator=torch.Generator().manual_seed(seed))
        return tokens[:, :-1], tokens[:, 1:]


def cnn():
    torch.manual_seed(0)
    layers = OrderedDict(image=nn.Unflatten(1, (2, 6, 6)), conv=nn.Conv2d(2, 3, 3))
    layers |= {"norm": nn.BatchNorm2d(3), "relu": nn.ReLU(), "pool": nn.MaxPool2d(2)}
    layers |= {"drop": nn.Dropout(0.3), "flat": nn.Flatten(), "head": nn.Linear(12, 6)}
    return nn.Sequential(layers)


LLAMA = {"hidden_size": 8, "intermediate_size": 8}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "cnn": {"model": "cnn"},
    "mlp3": {"model": {"use": "mlp3", "hidden": [4, 4]}},
    "gpt": {"data": "tokens", "model": {"use": "gpt", "blocks": 1, "heads": 2, "width": 4}},
    "llama": {"data": "tokens", "model": {"use": "transformers", "type": "llama", "config": LLAMA}},
}


@pytest.mark.parametrize(
    "name",
    ["cnn", "mlp3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt", "llama"))],
)
def test_the_top_ten_equal_the_dense_ones_and_training_keeps_its_bits(name):
    def train(out, spectra):
        models = {"cnn": rgcore.Model(cnn(), {})}
        extra = plugin(spectrum={"spy": spy}, dataset={"tokens": Tokens()}, model=models)
        changes = {
            "analysis": {"every": 2, "spectra": spectra, "matrices": ["*"]},
            "train.steps": 3,
            "capture": "none",
        }
        return train_toy(out, MODELS[name] | changes, extra)

    spy = Spy()
    spectra = [each | {"examples": 12} for each in BOTH]
    spectra += [spectra[0] | {"use": "preconditioned-hessian"}, "spy"]
    run = train("run", spectra)
    dense = dense_matrices(spy.module, *spy.batch)
    second_moments = torch.cat([state["exp_avg_sq"].flatten() for state in spy.state.values()])
    scales = ((second_moments.double() / (1 - 0.999**3)).sqrt() + 1e-8).rsqrt()
    dense["preconditioned-hessian"] = scales[:, None] * dense["hessian"] * scales
    for spectrum, matrix in dense.items():
        assert_top_ten(run, "(all)", spectrum, matrix)

    last = run.fits.query("spectrum == 'preconditioned-hessian'").iloc[-1]
    assert last.edge == pytest.approx(38 / 1e-3 * (1 - 1e-3 * 0.01 / 2))
    assert last.sharpness_over_edge == pytest.approx(last.sharpness / last.edge)
    plain = train("plain", []).weights()
    assert all(plain[key].equal(tensor) for key, tensor in run.weights().items())


def test_live_and_afterwards_agree(spec):
    spectra = 'analysis.spectra=[{use="preconditioned-hessian", top=3, least=false}]'
    common = ("train.steps=4", "capture.every=analysis", "optimizer=adamw", "model.hidden=[6,6]")
    rg("run", spec, "--out", "live", *sets(*common, spectra))
    rg("run", spec, "--out", "later", *sets(*common, "capture.state=true"))
    rg("analyze", "later", *sets(spectra))
    live = rgcore.open_run("live").fits
    assert set(live.matrix) == {"(all)", "fc1.weight", "fc2.weight"}
    pd.testing.assert_frame_equal(live, rgcore.open_run("later").fits, rtol=1e-3)

    # With no state, what is stored serves again, and anything else is refused.
    rg("analyze", "live", *sets('analysis.metrics=["traps"]'))
    pd.testing.assert_frame_equal(live, rgcore.open_run("live").fits)
    assert "capture.state = true" in refusal("analyze", "live", *sets(SET_HESSIAN))


NET = """
import pathlib
from torch import nn
pathlib.Path("ran").touch()
def net():
    return nn.Sequential(nn.Linear(36, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 10))
"""


def test_code_that_a_run_names_needs_trust_and_must_be_the_same(spec, tmp_path):
    code = tmp_path / "net.py"
    code.write_text(NET)
    changes = ("model={use='net.py:net'}", "analysis.matrices=['*']", "train.steps=4")
    rg("run", spec, "--out", "run", *sets(*changes, "capture.state=true"))

    (tmp_path / "ran").unlink()
    code.write_text(NET.replace("Tanh", "ReLU"))
    assert "--trust-code" in refusal("analyze", "run", *sets(SET_HESSIAN))
    assert not (tmp_path / "ran").exists()
    assert "is not the one" in refusal("analyze", "run", "--trust-code", *sets(SET_HESSIAN))

    code.write_text(NET)
    rg("analyze", "run", "--trust-code", *sets(SET_HESSIAN))
    assert list(rgcore.open_run("run").fits.n_values) == [10, 10, 10]


def test_the_state_counts_towards_the_storage_guard(spec):
    large = sets("model.hidden=[512,512]", "train.steps=4000", "analysis.every=1")
    large += sets("analysis.spectra=['weight-esd']")
    rg("check", spec, *large)
    assert "captures would take" in refusal("run", spec, *large, *sets("capture.state=true"))


INPUTS = gaussian(12, 72)
LABELS = torch.arange(12) % 6


def job(out=None, **options):
    model = cnn()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    options.setdefault("probe", lambda: cross_entropy(model(INPUTS), LABELS))
    recorder = out and rgcore.Recorder(model, out, every=2, **options)
    for _ in range(3):
        cross_entropy(model(INPUTS), LABELS).backward()  # it accumulates, so .grad must be kept
        optimizer.step()
        if recorder:
            recorder.step()
    return model, recorder and recorder.close()


def test_a_recorder_probes_and_leaves_the_job_alone():
    spectra = [{"use": "hessian", "least": False}, {"use": "preconditioned-hessian", **QUICK}]
    model, run = job("run", spectra=spectra)
    plain, _ = job()
    assert model.training
    assert all(map(torch.equal, model.state_dict().values(), plain.state_dict().values()))
    assert_top_ten(run, "(all)", "hessian", dense_matrices(model, INPUTS, LABELS)["hessian"])
    of_conv = dense_matrices(model, INPUTS, LABELS, ["conv.weight"])["hessian"]
    assert_top_ten(run, "conv.weight", "hessian", of_conv)
    assert list(run.fits.edge.dropna()) == pytest.approx([3800, 3800])


def test_a_recorder_outlives_a_probe_that_fails(capsys):
    _, run = job("run", probe=lambda: 1 / 0)
    assert run.status == "complete"
    assert set(run.fits.query("spectrum == 'hessian'").status) == {"error"}
    assert capsys.readouterr().err.count("the probe failed: ZeroDivisionError") == 1
    with pytest.raises(InputError, match="needs probe="):
        job("other", probe=None, spectra=["hessian"])


def test_16_bits_and_autocast_do_not_spoil_the_values():
    model = cnn().bfloat16()

    def probe():
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model(INPUTS), LABELS)

    with torch.no_grad():
        run = rgcore.inspect(model, probe=probe, spectra=BOTH)
    assert model.conv.weight.dtype == torch.bfloat16
    for spectrum, dense in dense_matrices(model, INPUTS, LABELS).items():
        assert_top_ten(run, "(all)", spectrum, dense)


BAD_PROBES = {
    "has no gradient": lambda model: model(INPUTS).mean().detach(),
    "not a float": lambda model: model(INPUTS).mean().item(),
    "one loss, not 72": lambda model: model(INPUTS),
    "same batch each time": lambda model: model(torch.randn(4, 72)).mean(),
    "does not depend on this model": lambda model: cnn().eval()(INPUTS).mean(),
    "NaN or infinite": lambda model: model(INPUTS).mean() / 0,
    "the probe failed: RuntimeError": lambda model: model(INPUTS.T).mean(),
}


@pytest.mark.parametrize("message", BAD_PROBES)
def test_an_inspection_refuses_a_bad_probe(message, tmp_path):
    model = cnn()
    with pytest.raises(InputError, match=message):
        rgcore.inspect(model, probe=lambda: BAD_PROBES[message](model), out="out")
    assert not (tmp_path / "out").exists()


def test_weights_with_no_model_are_refused():
    torch.save(cnn().state_dict(), "weights.pt")
    assert "only weights" in refusal("inspect", "weights.pt", *sets(SET_HESSIAN))


class Noise(ModelSpectrum):
    scope = "model"
    null = "more-noise"

    def measure(self, probe, matrix):
        return self.draw(probe, matrix, -1)

    def draw(self, probe, matrix, index):
        return np.linalg.svd(probe.rng(index).standard_normal((80, 120)), compute_uv=False) ** 2


def test_a_spectrum_meets_only_its_own_null():
    run = train_toy("run", {"analysis.spectra": ["noise"]}, plugin(spectrum={"noise": Noise()}))
    verdicts = run.summary[["null", "spectrum_verdict"]].to_numpy().tolist()
    assert verdicts == [["more-noise", "same-as-null"]]


@pytest.mark.slow
def test_the_suite_fails_a_spectrum_that_remembers_or_edits_the_optimizer():
    counter = itertools.count(1)

    class Remembering(ModelSpectrum):
        def measure(self, probe, matrix):
            return torch.ones(3) * next(counter)

    class Editing(ModelSpectrum):
        needs_optimizer_state = True

        def measure(self, probe, matrix):
            return probe.optimizer_state("fc1.weight")["exp_avg_sq"].mul_(2)[0]

    for spectrum, message in ((Remembering(), "other values"), (Editing(), "changes the run")):
        with pytest.raises(ContractError, match=message):
            check("spectrum", plugin(spectrum={"mine": spectrum}).rg_spectra()["mine"]())


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
ON_TWO_RANKS = """
import torch, rgcore
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(16, 8)
model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8))
ddp = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with rgcore.Recorder(ddp, "ddp", every=1, probe=lambda: ddp(inputs).square().mean()) as recorder:
    for _ in range(2):
        optimizer.zero_grad()
        ddp(inputs + torch.distributed.get_rank()).square().mean().backward()
        optimizer.step()
        recorder.step()
if torch.distributed.get_rank() == 0:
    rgcore.inspect(model, out="alone", probe=lambda: model(inputs).square().mean())

sharded = fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))
for start in (rgcore.Recorder, rgcore.inspect):
    try:
        start(sharded, out="sharded", probe=lambda: sharded(inputs).square().mean())
    except rgcore.InputError as error:
        print(error)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_recorder_on_two_ranks_agrees_with_one_and_refuses_shards(tmp_path):
    (tmp_path / "job.py").write_text(ON_TWO_RANKS)
    done = subprocess.run([*TORCHRUN, "job.py"], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("which a sharded model does not give") == 4
    values = [rgcore.open_run(out).spectrum("(all)", "hessian") for out in ("ddp", "alone")]
    np.testing.assert_allclose(*values, rtol=1e-3)


@pytest.mark.slow
def test_a_run_on_two_ranks_agrees_with_one(spec):
    changes = sets("train.steps=4", "optimizer=sgd", SET_HESSIAN)
    rg("run", spec, "--out", "one", *changes)
    command = [*TORCHRUN, "-m", "rgcore", "run", spec, "--out", "two", *changes]
    subprocess.run(command, check=True, capture_output=True, timeout=240)
    values = [rgcore.open_run(out).spectrum("(all)", "hessian") for out in ("one", "two")]
    np.testing.assert_allclose(*values, rtol=1e-3)
