"""What a step offers, and how it goes for a large model, for closures and for dict batches."""

from collections import OrderedDict

import attrs
import pytest
import torch
from support import plugin, train_toy

import rgcore
from rgcore.testing import toy
from rgcore.training import snapshots

CPU = {"train.device": "cpu"}


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def with_intervention(out, intervention, changes=None, **others):
    extra = plugin(intervention={"mine": intervention}, **others)
    return train_toy(out, {"interventions": ["mine"]} | CPU | (changes or {}), extra)


@pytest.fixture
def large(monkeypatch):
    return lambda: monkeypatch.setattr(snapshots, "LARGE_MODEL", 0)


def test_a_step_offers_its_batches_rate_sampling_and_fits():
    seen = {}

    class Reader(rgcore.Intervention):
        def before_step(self, step):
            fit = step.latest_fit("fc2.weight")
            seen[step.number] = step.batches, step.rate("fc1.bias"), step.is_sampled, fit

    changes = {"train.accumulate": 2, "schedule": {"use": "warmup-cosine", "warmup_steps": 4}}
    run = with_intervention("run", Reader(), changes)
    stream = toy.Clusters().batches(1337, 128, 4)
    same(seen[3][0], [next(stream), next(stream)])
    assert [seen[n][1] for n in (1, 4)] == pytest.approx([2.5e-4, 1e-3])
    assert [number for number in seen if seen[number][2]] == [4, 8, 12]
    assert [seen[n][3].step for n in (1, 4, 5, 12)] == [0, 0, 4, 8]
    row = run.fits.query("step == 8").iloc[0]
    assert (seen[9][3].alpha, seen[9][3].columns["erg_gap"]) == (row.alpha, row.erg_gap)


class Published(rgcore.Spectrum):
    reads = "mine"

    def compute(self, pair):
        return pair.after.singular_values


class Publisher(rgcore.Intervention):
    def __init__(self, rows):
        self.rows = rows

    def after_step(self, step):
        values = torch.arange(1.0, 1 + self.rows(step.number)).diag() * step.number
        step.publish("mine", "fc2.weight", values)
        values.zero_()


def test_an_intervention_publishes_a_tensor_that_is_captured_and_fitted():
    others = {"changes": {"analysis.spectra": ["own"]}, "spectrum": {"own": Published()}}
    run = with_intervention("run", Publisher(lambda step: 9), **others)
    assert list(run.fits.step) == [4, 8, 12] and set(run.fits["shape"]) == {"9x9"}
    assert run.spectrum("fc2.weight", "own", 8) == pytest.approx(range(8, 73, 8))
    same(run.matrix("fc2.weight:mine", 8), torch.arange(8.0, 73, 8).diag())
    with pytest.raises(rgcore.RgError, match=r"published as \(4, 4\), and now as \(8, 8\)"):
        with_intervention("changing", Publisher(lambda step: step), **others)


def test_a_spectrum_that_cannot_publish_costs_only_its_rows():
    class Broken(Published):
        def publish(self, step):
            raise KeyError("gone")

    run = train_toy("run", {"analysis.spectra": ["own"]}, plugin(spectrum={"own": Broken()}))
    assert run.status == "complete" and set(run.fits.status) == {"error"}
    assert ["gone" in message for message in run.table("events").message] == [True]


def test_a_large_model_trains_and_resumes_as_a_small_one(large, monkeypatch):
    changes = CPU | {"optimizer.lr": 0.3, "train.eval_every": 1}
    small = train_toy("small", changes)
    large()
    monkeypatch.setattr(snapshots, "SAMPLE", 1000)
    train_toy("large", changes | {"train.max_steps": 7})
    run = train_toy("large", changes, resume=True)
    for which in ("final", "best"):
        same(run.weights(which), small.weights(which))
    assert list(run.metrics.update_ratio[1:]) == pytest.approx(small.metrics.update_ratio[1:], 0.1)
    assert not run.metrics.update_ratio.equals(small.metrics.update_ratio)


def test_a_large_model_copies_only_the_updates_that_are_declared(large):
    class Halve(rgcore.Intervention):
        def after_step(self, step):
            step.set_update("fc1.weight", step.update("fc1.weight") / 2)

    expected, halve = with_intervention("small", Halve()).weights(), Halve()
    large()
    same(with_intervention("all", halve).weights(), expected)
    halve.needs_updates = ["fc1.weight"]
    same(with_intervention("one", halve).weights(), expected)
    halve.needs_updates = ["fc2.weight"]
    with pytest.raises(rgcore.RgError, match="needs_updates"):
        with_intervention("other", halve)


def test_a_large_model_withholds_the_step_of_a_nan_loss(large):
    class Poisoned(toy.Clusters):
        def batches(self, seed, batch_size, start):
            for number, (x, y) in enumerate(super().batches(seed, batch_size, start), start + 1):
                yield x * (torch.nan if number == 7 else 1), y

    class Spoil(rgcore.Intervention):
        def after_step(self, step):
            step.parameter("fc1.weight")[3, 5] /= step.number != 7

    six = train_toy("six", CPU | {"train.max_steps": 6}).weights()
    large()
    run = train_toy("run", CPU | {"data": "poisoned"}, plugin(dataset={"poisoned": Poisoned()}))
    assert (run.status, run.manifest["step"]) == ("diverged", 6)
    same(run.weights(), six)
    spoilt = with_intervention("spoilt", Spoil())
    assert (spoilt.status, spoilt.manifest["step"]) == ("diverged", 6)
    assert not (spoilt.path / "final.safetensors").exists()


def test_a_closure_repeats_the_steps_dropout_and_moves_no_running_mean():
    class Twice(torch.optim.SGD):
        def step(self, closure):
            closure()
            super().step(closure)

    @attrs.frozen
    class Noisy:
        def build(self, data):
            model = toy.ToyModel().build(data)
            model.module.relu = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.BatchNorm1d(64))
            return model

    def weights(cls):
        @attrs.frozen
        class Config:
            def build(self, model):
                return cls(model.module.parameters(), 0.1)

        changes = {"model": "noisy", "optimizer": "mine", "train.accumulate": 2}
        extra = plugin(model={"noisy": Noisy}, optimizer={"mine": Config})
        return train_toy(cls.__name__, changes | CPU | {"train.clip_norm": 0.2}, extra).weights()

    same(weights(Twice), weights(torch.optim.SGD))


def test_dict_batches_train_as_tuples_do():
    class Dicts(toy.Clusters):
        def _batch(self, size, seed):
            return dict(zip(("x", "labels"), super()._batch(size, seed), strict=True))

    class Net(torch.nn.Sequential):
        def forward(self, x, labels):
            return torch.nn.functional.cross_entropy(super().forward(x), labels)

    @attrs.frozen
    class Config:
        def build(self, data):
            model = toy.ToyModel().build(data)
            return rgcore.Model(Net(OrderedDict(model.module.named_children())), model.matrices)

    extra = plugin(dataset={"dicts": Dicts()}, model={"net": Config})
    run, plain = train_toy("run", {"data": "dicts", "model": "net"}, extra), train_toy("plain")
    same(run.weights(), plain.weights())
    assert list(run.metrics.val_loss) == pytest.approx(plain.metrics.val_loss)
