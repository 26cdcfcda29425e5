import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import rgcore
from rgcore.cli import rg as command
from rgcore.factors import orthogonality_error
from rgcore.testing import toy

# The copy that rg uses: the installed one, or else the bundled one.
PACKAGE = type(rgcore.choose("intervention", "sct").config).__module__
quantizers = import_module(f"{PACKAGE}.quantize")
quantize, straight_through = quantizers.quantize, quantizers.straight_through


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def with_singular_values(sigma, columns):
    rows = len(sigma)
    left = torch.linalg.qr(gaussian(rows, rows, dtype=torch.float64)).Q
    right = torch.linalg.qr(gaussian(columns, rows, seed=1, dtype=torch.float64)).Q
    return left * torch.as_tensor(sigma, dtype=torch.float64) @ right.T


def train_toy(out, changes=None, **choices):
    table = {"data": "toy", "model": "toy", "optimizer": "adamw", "train": {"steps": 12}}
    table["analysis"] = {"every": 4, "matrices": ["fc2.weight"]}
    return rgcore.run(table, out, changes, plugins={"toy": toy}, **choices)


def rg(*arguments, status=0):
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == status, result.output
    return result


def rg_json(*arguments):
    return json.loads(rg(*arguments, "--json").stdout)


def refusal(*arguments):
    return rg(*arguments, status=2).stderr


def plain_householder(factor):
    q, r = torch.linalg.qr(factor)
    return q * torch.where(r.diagonal() < 0, -1, 1)


def plain_orthogonality_error(factor):
    u, rank = factor.double(), factor.shape[1]
    return (u.T @ u - torch.eye(rank)).norm().item() / rank


def fingerprint(folder):
    names = ("final.safetensors", "best.safetensors", "metrics.csv", "fits.csv", "summary.csv")
    files = [*(Path(folder, name) for name in names), *Path(folder).glob("captures/*/c.*")]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def sct(**options):
    return {"interventions": [{"use": "sct", "rank": 16} | options]}


@pytest.mark.parametrize("name", ["householder", "cholesky-qr"])
@pytest.mark.parametrize("shape", [(768, 64), (32, 32), (100, 3)])
def test_equals_lapack_with_the_signs_fixed(name, shape):
    spreads = (1.001, 2, 4, 10, 100, 1000)
    sigmas = [np.geomspace(1, 1 / spread, shape[1]) for spread in spreads]
    factors = torch.stack([with_singular_values(s, shape[0]).T.float() for s in sigmas])
    result = rgcore.choose("retraction", name).build()(factors)
    assert orthogonality_error(result).max() < 1e-6
    for found, factor, spread in zip(result, factors, spreads, strict=True):
        assert (found - plain_householder(factor.double())).abs().max() < 1e-6 * spread


@pytest.mark.parametrize("name", ["cholesky-qr", "newton-schulz"])
@pytest.mark.parametrize("rows", [[600, 600, 700, 700], [3000, 70], [70, 70, 90]])
@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_every_route_in_place_equals_the_plain_formula(name, rows, far, threads, torch_threads):
    torch_threads(threads)
    shapes = [*((n, 64) for n in rows), (50, 8)]
    factors = {
        f"f{i}": plain_householder(gaussian(*shape, seed=i)).contiguous()
        + 1e-3 * gaussian(*shape, seed=i + 9)
        for i, shape in enumerate(shapes)
    }
    if far:
        factors["f1"][:, 3] *= 30

    def polar(factor):
        left, _, right = torch.linalg.svd(factor, full_matrices=False)
        return left @ right

    formula = polar if name == "newton-schulz" else plain_householder
    expected = {key: formula(factor.double()).float() for key, factor in factors.items()}
    retraction = rgcore.choose("retraction", name).build()
    rgcore.factors.retract_in_place(factors, retraction)
    torch.testing.assert_close(factors, expected, rtol=0, atol=2e-6)
    factors["f1"][5, 5] = torch.nan
    with pytest.raises(rgcore.RgError, match="The factor f1 holds NaN"):
        rgcore.factors.retract_in_place(factors, retraction)


def test_how_often_factors_are_checked_does_not_change_them():
    often, seldom = (train_toy(f"run{n}", sct(check_every=n)).weights() for n in (2, 100))
    torch.testing.assert_close(often, seldom, rtol=0, atol=0)


def test_quantisers():
    values = gaussian(200, 64) * torch.logspace(0, -6, 64)
    values[3] = 0
    scale = values.abs().amax(1, keepdim=True).clamp(min=1e-30)
    e4m3 = (values / (scale / 448)).to(torch.float8_e4m3fn).float() * (scale / 448)
    assert quantize(values, "e4m3", 0).equal(e4m3)
    torch.testing.assert_close(
        quantize(values, "int8", 0), (127 * values / scale).round() * scale / 127
    )
    assert quantize(torch.tensor([[1.0, -3, 1.5, 2.5]]), "ternary", 0.7).tolist() == [[0, -2, 2, 2]]
    rounded = straight_through(values.requires_grad_(), "e4m3", 0)
    assert rounded.equal(e4m3) and (torch.autograd.grad(rounded.sum(), values)[0] == 1).all()


def test_full_rank_from_the_dense_weights_is_the_same_function():
    model, inputs = toy.ToyModel().build(toy.INFO), gaussian(5, 72)
    before = model.module(inputs)
    rgcore.choose("intervention", {"use": "sct", "init": "dense"}).build(model)
    torch.testing.assert_close(model.module(inputs), before)
    assert "fc1.weight" not in model.parameters() and model.role("fc1.U") == "factor"


def test_factors_train_stay_orthonormal_and_frozen_ones_stay_put():
    run = train_toy("run", sct(freeze=["fc1.V"], check_every=4) | {"capture.every": 1})
    assert run.matrix("fc1.V", 0).equal(run.matrix("fc1.V", 12))
    for name in ("fc1.U", "fc2.U", "fc2.V"):
        assert (run.matrix(name, 12) - run.matrix(name, 11)).norm() > 1e-3
        assert plain_orthogonality_error(run.matrix(name, 11)) < 1e-6
    table = run.table("retraction")
    assert sorted(set(table.step)) == [1, 4, 8, 12] and len(table) == 12
    assert (table.error_before > 1e-5).all() and (table.error_after < 1e-6).all()
    assert (table.spread > 1).all() and (table.update_norm > 0).all() and (table.seconds > 0).all()
    dense = torch.linalg.svdvals(run.matrix("fc2.weight", 12).double())[:16].flip(0) ** 2
    np.testing.assert_allclose(run.spectrum("fc2.weight"), dense, rtol=1e-5)


def test_the_latch_fires_at_the_first_bad_step_and_survives_a_resume(capsys):
    changes = sct(every="never", quantize="e4m3", latch=5e-3) | {"capture.every": 1}
    run = train_toy("whole", changes)
    names = [f"fc{i}.{side}" for i in (1, 2) for side in "UV"]
    errors = [max(plain_orthogonality_error(run.matrix(n, s)) for n in names) for s in range(13)]
    (fired,) = run.table("events").step
    assert 1 < fired == next(step for step, error in enumerate(errors) if error > 5e-3) < 10
    assert "latch has fired" in capsys.readouterr().err
    assert "latch has fired" in (run.path / "report.html").read_text()
    train_toy("parts", changes | {"train.max_steps": 10})
    assert len(train_toy("parts", changes, resume=True).table("events")) == 1
    assert fingerprint("parts") == fingerprint("whole")
    unlatched = train_toy("unlatched", changes | sct(every="never", quantize="e4m3", latch=9))
    assert unlatched.matrix("fc1.U", fired).equal(run.matrix("fc1.U", fired))
    assert not unlatched.matrix("fc1.U", fired + 1).equal(run.matrix("fc1.U", fired + 1))


def test_a_factor_past_repair_is_named():
    factors = {"good": gaussian(20, 4), "bad": gaussian(20, 4) * torch.tensor([1, 0, 1, 1])}
    with pytest.raises(rgcore.RgError, match="The factor bad has lost rank"):
        rgcore.factors.retract_in_place(factors, rgcore.choose("retraction", "cholesky-qr").build())


def test_gpt_with_a_factored_head():
    spec = "specs/ngb_sct_quick.toml"
    groups = {row["parameter"]: row["group"] for row in rg_json("check", spec)["routing"]}
    assert [groups[x] for x in ("blocks.0.mlp.up.U", "head.V", "blocks.0.attn.q.weight")] == [
        "muon-plus",
        "adamw",
        "muon",
    ]
    assert "tied to embedding.weight" in refusal("check", spec, "--set", "model.tied=true")
    assert "Lower the rank" in refusal("check", spec, "--set", "interventions.sct.rank=200")
    short = {
        "train.steps": 6,
        "data.train_tokens": 20_000,
        "data.probe_batches": 1,
        "analysis.nulls": [],
    }
    run = rgcore.run(spec, "run", short | {"data.bleu_prompts": 2})
    assert run.metrics.val_loss.iloc[-1] < run.metrics.val_loss.iloc[0]
    assert plain_orthogonality_error(run.weights()["head.V"]) < 1e-6
