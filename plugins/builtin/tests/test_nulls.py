import numpy as np
import pytest
import torch
from support import gaussian, plugin, refusal, rg, sets, train_toy

import rgcore
from rgcore import Matrix, Pair


def draw(name, pair, index=0):
    return rgcore.choose("null", name).build().draw(pair, index)


@pytest.mark.parametrize("shape", [(20, 30), (400, 250)])
def test_each_null_keeps_what_it_should(shape):
    pair = Pair.of(gaussian(*shape), gaussian(*shape) + 0.1 * gaussian(*shape, seed=1))
    assert draw("gaussian-update", pair).update.norm == pytest.approx(pair.update.norm)
    shuffled = draw("shuffled-weights", pair).after
    assert shuffled.values.flatten().sort().values.equal(pair.after.values.flatten().sort().values)
    exact = torch.linalg.svdvals(shuffled.values)
    torch.testing.assert_close(shuffled.singular_values, exact, rtol=1e-4, atol=0)


def test_draws_of_a_large_shuffle_are_unrelated():
    """Rows of very different sizes must mix anew in each draw."""
    weights = gaussian(300, 400) * torch.logspace(0, 2, 300)[:, None]
    draws = [draw("shuffled-weights", Pair.of(weights, weights), i).after.values for i in range(4)]
    energies = np.corrcoef([each.square().sum(1) for each in draws])
    assert np.abs(energies - np.eye(4)).max() < 0.25


@pytest.mark.parametrize("shape", [(20, 30), (30, 20), (25, 25), (400, 250)])
def test_a_rotation_keeps_the_part_along_the_weights_and_the_sizes_of_the_rest(shape):
    pair = Pair.of(gaussian(*shape), 0.8 * gaussian(*shape) + 0.1 * gaussian(*shape, seed=1))
    weights, update = pair.before.values, pair.update.values
    along = (update * weights).sum() / weights.square().sum() * weights
    drawn = draw("rotated-update", pair)
    torch.testing.assert_close(drawn.after.values, weights + drawn.update.values)
    rest, turned = update - along, drawn.update.values - along
    torch.testing.assert_close(*map(torch.linalg.svdvals, (turned, rest)), rtol=1e-4, atol=1e-6)
    assert abs((turned * rest).sum()) < 0.2 * rest.square().sum()


@pytest.mark.parametrize("shape", [(21, 31), (31, 21), (25, 25), (40, 3, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_random_signs_keep_every_size_and_place(shape, dtype):
    after, before, gradient = (gaussian(*shape, seed=seed).to(dtype) for seed in range(3))
    after[3] = 0
    pair = Pair(Matrix(after), Matrix(before), Matrix(gradient))
    first, again, second = (draw("random-signs", pair, index) for index in (0, 0, 1))
    for part in ("after", "update", "gradient"):
        real, one, same, other = (getattr(x, part).values for x in (pair, first, again, second))
        assert one.abs().equal(real.abs()) and one.equal(same)
        for agreement in (one.sign() * real.sign(), one.sign() * other.sign()):
            # Signs that followed rows or columns would leave the singular values as they were.
            assert torch.linalg.matrix_norm(agreement, 2) < 1.2 * sum(np.sqrt(real.shape))
    assert pair.after.values.equal(Matrix(after.clone()).values)


@pytest.mark.parametrize("shape", [(64, 64), (48, 96)])
@pytest.mark.parametrize(
    ("dtype", "kept"), [(torch.float32, 0.9999), (torch.float32, 0.999), (torch.bfloat16, 0.6)]
)
def test_pure_weight_decay_is_the_same_as_its_null(shape, dtype, kept):
    before = {str(seed): gaussian(*shape, seed=seed, dtype=dtype) for seed in range(4)}
    after = {name: kept * weights for name, weights in before.items()}
    summary = rgcore.inspect(before, after, spectra=["log-flow", "core-flow"]).summary
    assert len(summary) == 8 and set(summary.null) == {"rotated-update"}
    assert {*summary.verdict, *summary.spectrum_verdict} == {"same-as-null"}


def test_a_null_that_changes_nothing_is_not_applied():
    changes = {"analysis.spectra": ["update-esd", "log-flow"], "analysis.nulls": ["rotated-update"]}
    summary = train_toy("run", changes).summary.set_index("spectrum")
    assert summary.null.isna().to_dict() == {"update-esd": True, "log-flow": False}
    assert summary.verdict["update-esd"] == "inconclusive"


def test_float16_serves_weights_but_not_flows():
    changes = {"capture.dtype": "float16", "analysis.spectra": ["weight-esd", "log-flow"]}
    fits = train_toy("run", changes | {"optimizer.lr": 1e-4}).fits
    assert set(fits.query("spectrum == 'log-flow'").status) == {"below-precision"}
    assert set(fits.query("spectrum == 'weight-esd'").status) == {"ok"}


def draws_in(run):
    (row,) = run.folder.analysis(run.manifest["analysis"]).rows()
    return row.nulls["random-signs"].draws


@pytest.mark.parametrize(("shape", "draws"), [((40, 60), 8), ((200, 600), 3), ((400, 400), 1)])
def test_a_larger_matrix_gets_fewer_draws(shape, draws):
    assert draws_in(rgcore.inspect({"w": gaussian(*shape)}, metrics=[])) == draws


def test_auto_draws_are_refitted_without_the_weights():
    weights = {"w": gaussian(40, 60)}
    run = rgcore.inspect(weights, out="run")
    direct = rgcore.inspect(weights, fitter={"alpha_max": 3})
    rg("analyze", "run", *sets("analysis.fitter.alpha_max=3"))
    assert draws_in(run) == 8 and run.summary.equals(direct.summary)
    assert "no stored spectra match" in refusal("analyze", "run", *sets("analysis.null_draws=9"))
    assert draws_in(run) == 8


def test_counted_draws_serve_fewer_and_auto():
    run = rgcore.inspect({"w": gaussian(40, 60)}, out="run", null_draws=8)
    eight = run.summary
    rg("analyze", "run", *sets("analysis.null_draws=auto"))
    assert run.summary.equals(eight)
    rg("analyze", "run", *sets("analysis.null_draws=2"))
    assert draws_in(run) == 2


@pytest.mark.parametrize("draws", [0, 1001, "many", 2.5, True])
def test_a_bad_count_of_draws_is_refused(draws):
    with pytest.raises(rgcore.InputError, match="null_draws"):
        rgcore.inspect({"w": gaussian(9, 12)}, null_draws=draws)


class PublishedNoise(rgcore.Spectrum):
    """Of a Gaussian matrix, or of its Gram matrix."""

    def __init__(self, reads, nulls=()):
        self.reads = reads
        self.nulls = nulls

    def publish(self, step):
        noise = gaussian(40, 80, seed=step.number)
        for name in step.wanted(self.reads):
            step.publish(self.reads, name, noise @ noise.T if self.reads == "gram" else noise)

    def compute(self, pair):
        return pair.after.singular_values


def test_only_nulls_that_hold_meet_a_published_tensor_or_a_gradient():
    own = {"gram": PublishedNoise("gram"), "plain": PublishedNoise("plain", ["random-signs"])}
    changes = {"analysis.spectra": [*own, "gradient-esd"]}
    changes["analysis.nulls"] = ["shuffled-weights", "random-signs"]
    summary = train_toy("run", changes, plugin(spectrum=own)).summary.set_index("spectrum")
    assert set(summary.status) == {"ok"}
    assert summary.null.dropna().to_dict() == {"plain": "random-signs"}
    assert summary.spectrum_verdict.to_dict() == {
        "gram": "inconclusive",
        "plain": "same-as-null",
        "gradient-esd": "inconclusive",
    }
