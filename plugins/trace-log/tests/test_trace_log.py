import pytest
import torch
from torch import nn

import rgcore
from rgcore.testing import toy

SPEC = {
    "data": "toy:toy",
    "model": "toy:toy",
    "optimizer": "muon",
    "capture": "none",
    "interventions": [{"use": "trace-log", "mode": "tangent", "log_every": 3}],
    "train": {"steps": 12, "device": "cpu"},
    "analysis": {"every": 2, "nulls": []},
}


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def plain_t(weight, modes):
    values = torch.linalg.svdvals(weight.flatten(1)) ** 2
    return (values / values.mean())[:modes].log().mean()


def plain_g(weight, modes):
    weight = weight.double().clone().requires_grad_()
    return torch.autograd.grad(plain_t(weight, modes), weight)[0]


class OneStep:
    """A step that has moved one matrix, whose fit gives m = `modes`."""

    number = 1

    def __init__(self, before, update, modes, **options):
        self.before, self.modes, self.rows, self.events = before, modes, [], []
        self.module = nn.ParameterDict({"w": before + update})
        model = rgcore.Model(self.module, {"w": rgcore.MatrixInfo("hidden")})
        chosen = rgcore.choose("intervention", {"use": "trace-log", "log_every": 1} | options)
        self.intervention = chosen.build(model)
        self.intervention.after_step(self)

    def parameter(self, name):
        return self.module[name]

    def update(self, name="w"):
        return self.module[name].detach() - self.before

    def latest_fit(self, matrix, spectrum):
        if self.modes is None:
            return rgcore.SampledFit(status="degenerate", step=0, columns={"detx_num": 3})
        columns = {"n_tail": self.modes - 2, "detx_num": self.modes + 3}
        return rgcore.SampledFit(status="ok", step=0, columns=columns)

    def log(self, table, **columns):
        self.rows.append(columns)

    def announce(self, event, message):
        self.events.append(message)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12), (12, 12), (12, 2, 3, 3), (260, 300)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-9), (torch.float32, 2e-3)])
def test_what_is_removed_is_along_autograds_gradient_of_t(shape, dtype, error):
    weight, modes = gaussian(*shape).to(dtype), min(shape[0], 24) // 2
    gradient = plain_g(weight, modes)
    update = 0.01 * gaussian(*shape, seed=1) + gradient
    step = OneStep(weight, update.to(dtype), modes, mode="tangent", cap=1)
    expected = gradient * (gradient * update).sum() / gradient.square().sum()
    assert (update - step.update() - expected).norm() < error * expected.norm()
    (row,) = step.rows
    assert row["drift"] == pytest.approx(float((gradient * update).sum()), rel=error)
    assert row["trace_log"] == pytest.approx(float(plain_t(weight.double(), modes)), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e15])
def test_a_steep_spectrum_in_float32(scale):
    left, _, right = torch.linalg.svd(gaussian(12, 20), full_matrices=False)
    weight = (scale * left * torch.logspace(0, -4, 12) @ right).float()
    update = 1e-3 * scale * gaussian(12, 20, seed=1)
    (row,) = OneStep(weight, update.float(), 11, mode="tangent").rows
    assert row["drift"] == pytest.approx(float((plain_g(weight, 11) * update).sum()), rel=2e-3)


def test_the_tangent_step_leaves_t_unchanged_to_first_order():
    weight = gaussian(12, 20)

    def change(size, **options):
        update = size * gaussian(12, 20, seed=1)
        step = OneStep(weight, update, 5, mode="tangent", **options)
        return abs(plain_t(weight + step.update(), 5) - plain_t(weight, 5))

    assert change(1e-3) / change(1e-4) == pytest.approx(100, rel=0.02)
    assert change(1e-3, every=2) / change(1e-4, every=2) == pytest.approx(10, rel=0.1)


def test_one_sided_stops_a_fall_and_leaves_a_rise_alone():
    weight = gaussian(12, 20)
    gradient = plain_g(weight, 5)
    update = 1e-4 * gaussian(12, 20, seed=1)
    rising = update * (gradient * update).sum().sign()
    assert OneStep(weight, rising, 5).module["w"].equal(weight + rising)
    assert abs((OneStep(weight, -rising, 5).update() * gradient).sum()) < 1e-14


def test_tracking_takes_its_share_of_t():
    weight = gaussian(12, 20)
    step = OneStep(weight, 1e-5 * gaussian(12, 20, seed=1), 5, mode="tracking", gain=1e-3, cap=1e3)
    taken = 1 - plain_t(weight + step.update(), 5) / plain_t(weight, 5)
    assert float(taken) == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("mode", ["tangent", "one-sided", "tracking"])
def test_the_cap(mode):
    weight = gaussian(12, 20)
    update = -0.01 * plain_g(weight, 5)
    step = OneStep(weight, update, 5, mode=mode)
    # Tracking wants T to fall, and by far more than this update makes it.
    torch.testing.assert_close(step.update(), update * (1.25 if mode == "tracking" else 0.75))
    assert (step.rows[0]["correction"], step.rows[0]["capped_share"]) == (0.25, 1)


@pytest.mark.parametrize(
    ("weight", "modes", "cause"),
    [
        (gaussian(12, 3) @ gaussian(3, 20), 5, "rank is below m = 5"),
        (gaussian(12, 20), None, "degenerate"),
    ],
)
def test_a_matrix_without_t_is_left_alone_and_named_once(weight, modes, cause):
    update = 1e-3 * gaussian(12, 20, seed=1)
    step = OneStep(weight, update, modes, mode="tangent")
    step.intervention.after_step(step)
    assert step.module["w"].equal(weight + update)
    assert len(step.events) == 1 and cause in step.events[0]


def test_factors_are_refused():
    info = rgcore.MatrixInfo("hidden", factors=("u", "s", "v"))
    with pytest.raises(rgcore.InputError, match="w, which is stored as factors"):
        rgcore.choose("intervention", "trace-log").build(rgcore.Model(nn.Identity(), {"w": info}))


def test_a_run_follows_its_fits_and_resumes_to_the_same_bits(tmp_path):
    def run(name, **more):
        changes = {f"train.{key}": value for key, value in more.items()}
        return rgcore.run(SPEC, tmp_path / name, changes, resume=True, plugins={"toy": toy})

    run("parts", max_steps=7)
    whole, parts = run("whole"), run("parts", max_steps=12)
    torch.testing.assert_close(parts.weights(), whole.weights(), rtol=0, atol=0)
    table, fits = whole.table("trace_log"), whole.fits.set_index(["matrix", "step"])
    assert table.equals(parts.table("trace_log"))
    assert set(table.matrix) == {"fc1.weight", "fc2.weight"}
    for row in table.itertuples():
        fit = fits.loc[row.matrix, (row.step - 1) // 2 * 2]
        assert row.modes == (fit.n_tail + fit.detx_num) // 2
        assert row.corrected_share == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"analysis.metrics": []}, 'Add "weightwatcher" to analysis.metrics'),
        ({"analysis.matrices": ["fc1.weight"]}, "reads weight-esd of fc2.weight"),
        ({"analysis.spectra": ["update-esd"]}, 'Add "weight-esd" to analysis.spectra'),
    ],
)
def test_a_missing_setting_is_named(tmp_path, changes, message):
    with pytest.raises(rgcore.InputError, match=message):
        rgcore.run(SPEC, tmp_path / "run", changes, plugins={"toy": toy})
    assert not (tmp_path / "run").exists()
