"""`rg inspect --quick`, the table of health, and the notice before a long inspection."""

import math
from pathlib import Path

import pytest
import torch
from other_device import DEVICE, OtherDevice
from safetensors.torch import save_file
from support import gaussian, refusal, rg_json

import rgcore
from rg_inspect import duration, health, inspection

FIGURES = ["norm", "spectral_norm", "stable_rank", "tail_excess", "tail_excess_low"]


def blocks(count=5):
    return {f"h.{i}.up.weight": gaussian(48, 32, seed=i).float() for i in range(count)}


def test_a_quick_look_has_the_figures_of_a_full_inspection_and_no_fits(monkeypatch):
    monkeypatch.setattr(health, "MAX_ENTRIES_BESIDE_OTHERS", 10_000)
    base = blocks(2) | {"wide.weight": gaussian(300, 400).bfloat16()}
    tuned = {name: w + 0.1 * w.flip(0) for name, w in base.items()}
    quick = rgcore.inspect(base, tuned, quick=True)
    full = rgcore.inspect(base, tuned, nulls=[])

    assert quick.fits.empty and list(quick.health.matrix) == list(full.health.matrix)
    for figure in [*FIGURES, "update_ratio", "cosine", "rounding_share"]:
        expected = pytest.approx(list(full.health[figure]), rel=1e-3, nan_ok=True)
        assert list(quick.health[figure]) == expected
    for row in quick.health.query("step == 1").itertuples():
        after = tuned[row.matrix].double()
        before = base[row.matrix].double()
        assert row.norm == pytest.approx(after.norm().item())
        assert row.spectral_norm == pytest.approx(torch.linalg.svdvals(after)[0].item(), rel=5e-4)
        assert row.update_ratio == pytest.approx(((after - before).norm() / before.norm()).item())


def test_the_command_names_an_unusual_layer_and_writes_its_tables():
    weights = blocks()
    weights["h.3.up.weight"] *= 5
    save_file(weights, "model.safetensors")
    rows = rg_json("inspect", "model.safetensors", "--quick", "--out", "run")
    assert [row["matrix"] for row in rows] == list(weights)
    assert set(rgcore.open_run("run").table("unusual").matrix) == {"h.3.up.weight"}
    assert "h.3.up.weight" in Path("run/health.csv").read_text()

    # It is another inspection than a full one, so neither goes on with the other.
    assert "other files or settings" in refusal(
        "inspect", "model.safetensors", "--out", "run", "--resume"
    )
    assert "no use for spectra" in refusal(
        "inspect", "model.safetensors", "--quick", "--spectrum", "weight-esd"
    )


@pytest.mark.parametrize("quick", [False, True])
def test_zeros_and_nan_get_their_rows(quick):
    weights = {"zero": torch.zeros(20, 20), "nan": torch.full((20, 20), math.nan)}
    run = rgcore.inspect(weights, quick=quick)
    rows = {row["matrix"]: row for row in run.rows("health")}
    assert rows["zero"]["norm"] == 0 and math.isnan(rows["nan"]["norm"])
    assert run.rows("findings")[0]["text"] == "There is NaN or infinity in nan."


def test_an_adapter_alone_is_measured_from_its_factors():
    a = gaussian(2, 32)
    b = gaussian(64, 2, seed=1)
    halves = {"up.lora_A.weight": a, "up.lora_B.weight": b}
    (row,) = rgcore.inspect(halves, quick=True, layouts={"*": "lora:3"}).rows("health")
    assert row["spectral_norm"] == pytest.approx(3 * torch.linalg.svdvals(b @ a)[0].item())


def test_only_a_long_inspection_names_the_quick_look(monkeypatch, capsys):
    monkeypatch.setattr(duration, "_SURELY_SHORT", 0)
    for work_per_second, quick, is_named in (
        (1e9, False, False),
        (1, True, False),
        (1, False, True),
    ):
        monkeypatch.setattr(duration, "_work_per_second", lambda _, rate=work_per_second: rate)
        rgcore.inspect(blocks(1), quick=quick)
        assert ("--quick" in capsys.readouterr().err) == is_named


def test_another_device_gives_the_same_figures(monkeypatch):
    base = {"w": gaussian(300, 400).bfloat16(), "small": gaussian(20, 30)}
    tuned = {name: w + 0.1 * w.flip(0) for name, w in base.items()}
    on_cpu = rgcore.inspect(base, tuned, quick=True).health
    monkeypatch.setattr(inspection, "Health", lambda *given: health.Health(*given[:2], DEVICE))
    with OtherDevice():
        elsewhere = rgcore.inspect(base, tuned, quick=True).health
    for figure in [*FIGURES, "update_ratio"]:
        expected = pytest.approx(list(on_cpu[figure]), rel=1e-3, nan_ok=True)
        assert list(elsewhere[figure]) == expected


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("name", ["norm.weight", "score.weight"])
def test_a_nan_in_a_vector_is_the_first_finding(quick, name):
    sound = blocks(1) | {"norm.weight": torch.ones(32), "score.weight": torch.ones(1, 32)}
    sound["losses"] = torch.full((5,), math.nan)  # it is not a parameter
    broken = sound | {name: sound[name] * math.nan}

    for models in ([broken], [sound, broken]):
        findings = rgcore.inspect(*models, quick=quick).rows("findings")
        assert findings[0]["text"] == f"There is NaN or infinity in {name}."
        assert "nothing" not in [row["kind"] for row in findings]
    mended = rgcore.inspect(broken, sound, quick=quick).rows("findings")
    assert "non-finite" not in [row["kind"] for row in mended]


@pytest.mark.parametrize("quick", [False, True])
def test_the_cosine_holds_for_weights_that_have_blown_up(quick):
    before = gaussian(48, 32).float()
    after = 1e17 * (before + gaussian(48, 32, seed=1).float())
    expected = torch.cosine_similarity(before.double().flatten(), after.double().flatten(), dim=0)
    run = rgcore.inspect({"w": before}, {"w": after}, quick=quick)
    assert run.rows("health")[-1]["cosine"] == pytest.approx(expected.item())
