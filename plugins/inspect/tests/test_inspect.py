import math
from pathlib import Path

import numpy as np
import pandas as pd
import plain_spectra as plain
import pytest
import torch
from safetensors.torch import save_file
from support import gaussian, refusal, rg, rg_json, train_toy
from torch import nn

import rgcore


def rows_of(weights, **options):
    return rgcore.inspect(weights, **options).fits.set_index("matrix")


def state(seed=0):
    return {"a.weight": gaussian(24, 40, seed=seed), "b.weight": gaussian(30, 30, seed=seed + 9)}


def alphas(*arguments):
    return [(row["matrix"], row["alpha"]) for row in rg_json("inspect", *arguments)]


def test_awkward_matrices_get_a_status_and_spare_the_others():
    holed = gaussian(32, 32)
    holed[1, 2] = math.nan
    weights = {
        "eye": torch.eye(32),
        "orthogonal": torch.linalg.qr(gaussian(64, 64)).Q,
        "nan": holed,
    }
    weights |= {
        "zero": torch.zeros(9, 9),
        "low": gaussian(64, 4) @ gaussian(4, 64),
        "fine": gaussian(32, 48),
    }
    rows = rows_of(weights)
    assert set(rows.status[["eye", "orthogonal", "zero"]]) == {"degenerate"}
    assert (rows.status["nan"], rows.status["fine"], rows.rank_loss["low"]) == (
        "non-finite",
        "ok",
        60,
    )
    assert list(rows.alpha.dropna().index) == ["fine"]
    later = weights | {"low": weights["low"] * 1.01}
    flows = rgcore.inspect(weights, later, spectra="core-flow").fits.set_index("matrix")
    assert (flows.status["fine"], flows.status["low"]) == ("degenerate", "rank-deficient")


def test_a_module_of_many_kinds():
    module = nn.ModuleDict(
        {
            "c1": nn.Conv1d(16, 32, 3),
            "c2": nn.Conv2d(8, 16, 3),
            "attn": nn.MultiheadAttention(16, 2),
        }
        | {
            "words": nn.Embedding(50_257, 16),
            "head": nn.Linear(16, 50_257),
            "norm": nn.BatchNorm1d(4),
        }
    )
    module["head"].weight = module["words"].weight
    run = rgcore.inspect(module, nulls=[])
    skipped = run.skipped.set_index("tensor").reason
    assert set(run.fits.matrix) | set(skipped.index) == set(module.state_dict())
    assert skipped["head.weight"] == "it is tied to words.weight"
    assert {"attn.in_proj_weight", "words.weight"} <= set(run.fits.matrix)
    for name, shape in (("c1", (32, 48)), ("c2", (16, 72))):
        expected = plain.weight_esd(module[name].weight.detach().reshape(shape))
        np.testing.assert_allclose(run.spectrum(f"{name}.weight"), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_upcast_and_recorded(dtype):
    weights = gaussian(24, 60).to(getattr(torch, dtype))
    save_file({"w": weights}, "half.safetensors")
    (row,) = rg_json("inspect", "half.safetensors")
    assert (row["dtype"], row["alpha"]) == (
        dtype,
        pytest.approx(rgcore.fit(plain.weight_esd(weights))["alpha"]),
    )


def test_a_head_saved_as_a_copy_is_one_row():
    save_file(
        {"embed.weight": gaussian(50, 16), "lm_head.weight": gaussian(50, 16)}, "m.safetensors"
    )
    assert [name for name, _ in alphas("m.safetensors")] == ["embed.weight"]


@pytest.mark.parametrize("pattern", ["ckpt_{}.pt", "checkpoint-{}/pytorch_model.bin"])
def test_a_series_gives_flows_in_natural_order(pattern):
    for step in (2, 9, 10):
        (file := Path("series", pattern.format(step))).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state(step), file)
    torch.save(state(), "series/best.pt")
    rows = rg_json("inspect", "series", "--out", "out")
    assert {(r["step_before"], r["step"]) for r in rows if r["spectrum"] == "log-flow"} == {
        (2, 9),
        (9, 10),
    }
    assert set(rows[0]) == set(pd.read_csv("out/fits.csv").columns)
    flow = plain.relative_flow(state(9)["a.weight"], state(10)["a.weight"])
    np.testing.assert_allclose(
        rgcore.open_run("out").spectrum("a.weight", "log-flow"),
        plain.log_deviation(flow),
        rtol=1e-6,
    )
    assert alphas(*sorted(map(str, Path("series").glob("c*")))) == alphas("series")
    rg("analyze", "out", "--set", "analysis.fitter.alpha_max=3")
    refitted = pd.read_csv("out/fits.csv")
    assert len(refitted) == len(rows) and refitted.alpha.max() <= 3


def test_the_advice_for_a_folder_of_training_runs_loses_no_weights(spec):
    rg("run", spec, "--out", "arm/seed-1")
    assert "such as arm/seed-1" in refusal("inspect", "arm")
    save_file(state(), "m.safetensors")
    said = refusal("inspect", "m.safetensors", "--out", "arm/seed-1")
    assert "--overwrite would delete it" in said and "Replace it" not in said


def test_bad_checkpoints_are_named():
    save_file({"bias": gaussian(8)}, "bias.safetensors")
    assert "holds no weight matrix" in refusal("inspect", "bias.safetensors")
    assert "does not exist" in refusal("inspect", "gone.pt")
    Path("empty").mkdir()
    assert "holds no checkpoint" in refusal("inspect", "empty")
    save_file(state(), "m.safetensors")
    assert "compares checkpoints" in refusal("inspect", "m.safetensors", "--spectrum", "log-flow")
    assert "nothing matches" in refusal("inspect", "m.safetensors", "--matrices", "c*")
    torch.save(state(), "m.pt")
    np.savez("m.npz", w=np.eye(9))
    for file in map(Path, ("m.safetensors", "m.pt", "m.npz")):
        for content in (file.read_bytes()[:300], b"", b"hello, world"):
            file.write_bytes(content)
            assert str(file) in refusal("inspect", file)


def test_skipped_tensors_of_many_blocks_are_named_once():
    state = {f"h.{i}.ln1.bias": torch.ones(8) for i in range(12)} | {"gain": torch.ones(8)}
    torch.save(state | {"w": gaussian(20, 30)}, "model.pt")
    assert "scalar: gain, h.*.ln1.bias (12)\n" in rg("inspect", "model.pt", "--all").stderr


def test_analyze_does_not_replace_an_inspection_with_an_empty_one():
    rgcore.inspect({"w": gaussian(48, 32)}, out="run")
    fits = Path("run/fits.csv").read_text()
    message = refusal("analyze", "run", "--set", "analysis.spectra=[update-esd]")
    assert "The earlier results stand" in message
    assert Path("run/fits.csv").read_text() == fits


def test_the_finite_weights_of_a_diverged_run_do_not_pass_for_healthy():
    train_toy("sound")
    wild = train_toy("wild", {"optimizer": {"use": "sgd", "lr": 1e12}})
    assert wild.status == "diverged"
    assert "The run in wild diverged." in rg("inspect", "wild", "--quick").stderr
    assert "diverged" not in rg("inspect", "sound", "--quick").output
