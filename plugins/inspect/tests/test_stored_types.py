"""16-bit weights: the numbers decide the rows, and each spectrum has the gate that it needs."""

import numpy as np
import pandas as pd
import plain_spectra as plain
import pytest
import torch
from safetensors.torch import save_file
from support import gaussian, rg
from torch import nn

import rgcore
from rgcore import Matrix, Pair
from rgcore.analysis.pipeline import Pipeline
from rgcore.plugin.registry import Registry
from rgcore.spec.keywords import analysis_spec

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SPECTRA = ["weight-esd", "update-esd", "relative-flow", "log-flow", "core-flow", "grassmann-angles"]
SETTINGS = {"spectra": SPECTRA, "null_draws": 1, "metrics": ["weightwatcher", "traps", "overlap"]}


def coarse(tensor):
    """Numbers that all four types hold exactly."""
    return tensor.bfloat16().half().bfloat16()


def steps(*shape, change=0.4, seed=0):
    before = gaussian(*shape, seed=seed)
    return coarse(before), coarse(before + change * gaussian(*shape, seed=seed + 100))


STATES = [{"0.weight": a, "1.weight": b} for a, b in zip(steps(40, 24), steps(40, 40), strict=True)]


def model_of(state, dtype):
    model = nn.Sequential(nn.Linear(24, 40, bias=False), nn.Linear(40, 40, bias=False)).to(dtype)
    model.load_state_dict(state)
    return model


def from_files(dtype):
    for step, state in enumerate(STATES):
        save_file({name: x.to(dtype) for name, x in state.items()}, f"step-{step}.safetensors")
    return rgcore.inspect("step-0.safetensors", "step-1.safetensors", **SETTINGS)


def from_modules(dtype):
    return rgcore.inspect(*(model_of(state, dtype) for state in STATES), **SETTINGS)


def from_captures(dtype):
    model, out = model_of(STATES[0], dtype), str(dtype)
    with rgcore.Recorder(model, out, every=1, **SETTINGS) as recorder:
        model.load_state_dict(STATES[1])
        recorder.step()
    live = (run := rgcore.open_run(out)).fits
    rg("analyze", out)
    pd.testing.assert_frame_equal(run.fits, live, check_exact=True)
    return run


@pytest.mark.parametrize(
    "source", [from_files, from_modules, pytest.param(from_captures, marks=pytest.mark.slow)]
)
def test_the_same_numbers_give_the_same_rows_however_they_are_stored(source):
    first, *others = runs = list(map(source, DTYPES))
    assert [set(run.fits.dtype) for run in runs] == [{str(x).split(".")[1]} for x in DTYPES]
    assert set(first.fits.query("status == 'ok'").spectrum) == set(SPECTRA)
    assert first.fits.rounding_share.min() > 1e-3
    for run in others:
        fits = (each.fits.drop(columns="dtype") for each in (run, first))
        pd.testing.assert_frame_equal(*fits, check_exact=True)
        pd.testing.assert_frame_equal(run.summary, first.summary, check_exact=True)


def test_and_so_do_the_same_factors():
    spec = analysis_spec(SETTINGS, 0, Registry.discover())
    pipeline, found = Pipeline(spec.analysis, 0), []
    pairs = (steps(40, 12), [torch.ones(12)] * 2, steps(60, 12, seed=1))
    for dtype in DTYPES:
        before, after = ([x.to(dtype) for x in factors] for factors in zip(*pairs, strict=True))
        earlier = {name: before if lag else None for name, lag in pipeline.lags.items()}
        found.append([pipeline.fit(x) for x in pipeline.measure(1, "w", after, earlier)])
    assert {row.fit.status for row in found[0]} == {"ok"}
    assert found[0][1].columns["rounding_share"] > 1e-3
    assert all(rows == found[0] for rows in found)


def compute(name, before, after):
    return rgcore.choose("spectrum", name).build().compute(Pair.of(before, after))


def unresolvable(weights):
    """Modes no larger than rounding to bfloat16 could make them."""
    floor = 2**-7 / 4 * float(weights.double().norm()) * 2 / len(weights) ** 0.5
    return int((torch.linalg.svdvals(weights.double()) <= floor).sum())


@pytest.mark.parametrize("name", ["relative-flow", "log-flow", "core-flow"])
def test_a_square_flow_keeps_its_resolvable_modes(name):
    before, after = steps(384, 384)
    lost_before, lost_after = unresolvable(before), unresolvable(after)
    assert lost_before > 0 and lost_after > 0
    kept = plain.relative_flow(before, after)[lost_after:-lost_before]
    expected = kept if name == "relative-flow" else plain.log_deviation(kept)
    np.testing.assert_allclose(np.sort(compute(name, before, after)), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["log-flow", "core-flow"])
@pytest.mark.parametrize("rank", [8, 120])
def test_a_truly_low_rank_is_still_refused(name, rank):
    full, low = gaussian(128, 128), gaussian(128, rank, seed=1) @ gaussian(rank, 128, seed=2)
    dead = full * (torch.arange(128) > 0)
    for pair in ((low, full), (full, low), (dead, full), (full, dead)):
        assert compute(name, *map(coarse, pair)).status == "rank-deficient"


def test_each_spectrum_has_the_gate_that_it_needs():
    def rows(before, after):
        spectra = ["update-esd", "log-flow", "core-flow"]
        return rgcore.inspect({"w": before}, {"w": after}, spectra=spectra).fits

    fits = rows(*steps(48, 96, change=0.05))
    assert list(fits.status) == ["ok", "below-precision", "below-precision"]
    assert "further apart (lag), or keep float32 weights" in fits.reason[1]
    exact = 0.05 * gaussian(48, 96, seed=100)
    assert fits.alpha_hill[0] == pytest.approx(rgcore.inspect(exact).fits.alpha_hill[0], rel=0.03)
    assert set(rows(*steps(48, 96, change=0.03)).status) == {"below-precision"}
    fine = gaussian(48, 96)
    assert rows(fine, fine + 1e-5 * exact).reason[0].endswith("further apart (lag)")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_8_bit_weights_are_no_finer_for_being_widened(dtype):
    exact = gaussian(48, 96)
    before, after = exact.to(dtype), (exact + 0.05 * gaussian(48, 96, seed=1)).to(dtype)
    assert Matrix(before).rounding == pytest.approx(float((before.float() - exact).norm()), rel=0.1)
    fits = rgcore.inspect({"w": before}, {"w": after}).fits.set_index("spectrum")
    assert set(fits.status[["weight-esd"]]) == {"ok"}
    assert fits.status["update-esd"] == "below-precision"
