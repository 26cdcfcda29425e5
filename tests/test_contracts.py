"""Every first-party component passes its suite and runs from a spec. Every suite can fail."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from support import COMPONENT_KINDS, plugin

import rgcore
from rgcore.plugin.registry import Registry
from rgcore.testing import ContractError, check, toy

FIRST_PARTY = [
    (kind, name)
    for found in Registry.discover().plugins
    for kind in COMPONENT_KINDS
    for name in found.provides.get(kind, {})
    # Curvature takes seconds with its defaults, so its own tests run it with cheaper options.
    if found.provider == "rgcore" and found.name != "curvature"
]
# These need files, tokens, attention, a cluster or an offline mode.
WITH_THEIR_PLUGIN = ("text", "fineweb-edu", "gpt", "slurm", "wandb", "qk-clip", "transformers")
WITH_THEIR_PLUGIN += ("images",)
WITH_THEIR_PLUGIN += ("mup",)  # it needs a model that has a width
# The first three need options that suit each other, and their plugins test the others.
TESTED_APART = ("dataset", "model", "intervention", "reader", "layout", "executor", "tracker")
TESTED_APART += ("rule",)


@pytest.mark.parametrize(
    ("kind", "name"), [x for x in FIRST_PARTY if x[1] not in WITH_THEIR_PLUGIN]
)
def test_passes_its_suite(kind, name):
    small = {"tokenizer": "bytes", "train_tokens": 5000} if name == "python-stdlib" else {}
    check(kind, {"use": name} | small)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [x for x in FIRST_PARTY if x[0] not in TESTED_APART])
def test_runs_from_a_spec(spec, kind, name):
    everything = ["weight-esd", "update-esd", "gradient-esd", "log-flow"]
    changes = {
        "sink": {"capture": name},
        "retraction": {
            "interventions": [{"use": "sct", "layers": ["fc2"], "rank": 12, "retraction": name}]
        },
        "spectrum": {"analysis.spectra": [name]},
        "null": {"analysis.spectra": everything, "analysis.nulls": [name]},
        "fitter": {"analysis.fitter": name, "analysis.nulls": []},
        "metric": {"analysis.metrics": [name]},
    }.get(kind, {kind: name})
    run = rgcore.run(
        spec, "run", changes | {"train.steps": 9, "analysis.matrices": ["fc[12].weight"]}
    )
    assert run.metrics.val_loss.iloc[-1] < run.metrics.val_loss.iloc[0]
    assert "error" not in set(run.fits.status) and run.fits.n_values.max() >= 12
    assert kind != "null" or name in set(run.summary.null)


def spectrum(compute, **needs):
    return type("Faulty", (rgcore.Spectrum,), {"compute": lambda _, pair: compute(pair)} | needs)()


def null(draw):
    return SimpleNamespace(subjects=("weights",), draw=draw)


def optimizer(cls, **options):
    @attrs.frozen
    class Config:
        def build(self, model):
            return cls(model.module.parameters(), **{"lr": 0.05, "momentum": 0.9} | options)

    return Config


class ScalesGradients(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].grad.mul_(2)
        super().step()


class Forgetful(torch.optim.SGD):
    def load_state_dict(self, _):
        pass


class DecaysEverything(torch.optim.SGD):
    def step(self):
        super().step()
        torch._foreach_mul_(self.param_groups[0]["params"], 0.999)


class Wanders(torch.optim.SGD):
    """Takes small steps in a random direction."""

    sign = 1

    def step(self):
        generator = torch.Generator().manual_seed(0)
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(self.sign * 1e-5 * torch.randn(parameter.shape, generator=generator))


class WandersBack(Wanders):
    """One of the two lowers the loss by chance."""

    sign = -1


@pytest.mark.parametrize("lr", [2e-4, 1e-5])
@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_a_sound_optimizer_passes_at_a_low_rate(name, lr):
    rates = {"lr": lr, "aux_lr": lr} if name == "muon" else {"lr": lr}
    check("optimizer", {"use": name} | rates)


def sink(cls):
    return attrs.make_class("Config", [], class_body={"build": lambda _, folder: cls(folder)})


ZarrSink = type(rgcore.choose("sink", "tensorstore").build(Path("unused")))


class Lossy(ZarrSink):
    def read(self, step, name):
        return super().read(step, name).float()


class Hasty(ZarrSink):
    def append(self, step, tensors):
        super().append(step, dict(list(tensors.items())[:1]))
        self.commit()


class IgnoresStart(toy.Clusters):
    def batches(self, seed, batch_size, start):
        return super().batches(seed, batch_size, 0)


@attrs.frozen
class Stateful:
    def build(self, model):
        count = itertools.count(1)
        nudge = lambda _, step: step.parameter("fc1.bias").add_(next(count) * 1e-3)  # noqa: E731
        return type("Nudge", (rgcore.Intervention,), {"after_step": nudge})()


@attrs.frozen
class Mislabelled:
    def build(self, data):
        return rgcore.Model(torch.nn.Linear(data.input_size, 6), {"w": rgcore.MatrixInfo("head")})


def clauset(**options):
    return rgcore.choose("fitter", {"use": "clauset"} | options).build()


def qr(factors):
    return rgcore.choose("retraction", "householder").build()(factors)


class IgnoresXmax(type(clauset())):
    def for_law(self, discrete, xmax):
        return super().for_law(discrete, np.inf)


class Unseeded(type(clauset())):
    def uncertainty(self, values, fit, refit, resamples, rng):
        return super().uncertainty(values, fit, refit, resamples, np.random.default_rng())


def executor(run):
    return type("Faulty", (rgcore.Executor,), {"run": lambda _, tasks, ids: run(tasks)})()


def in_turn(tasks, last=lambda tasks: (set(), set())):
    for task in tasks:
        yield {task}, set()
        task.execute(1)
    yield last(tasks)


def at_once(tasks):
    with ThreadPoolExecutor() as pool:
        pool.map(lambda task: task.execute(1), tasks)
    yield set(), set()


def test_a_plain_executor_passes_its_suite():
    (hook,) = vars(plugin(executor={"plain": executor(in_turn)})).values()
    check("executor", hook()["plain"]())


FAULTS = [
    ("executor", executor(lambda tasks: in_turn(tasks[:1])), "must run once"),
    ("executor", executor(at_once), "at once"),
    ("executor", executor(lambda tasks: in_turn(tasks, lambda t: ({"job"}, set()))), "other than"),
    ("executor", executor(lambda tasks: in_turn(tasks, lambda t: (set(t), set()))), "two empty"),
    ("spectrum", spectrum(lambda p: p.after.values.abs_()[0]), "changed its wide input"),
    ("spectrum", spectrum(lambda p: p.after.values.inverse()[0].abs()), "raised on a wide"),
    ("spectrum", spectrum(lambda p: p.update.singular_values), "declare a lag"),
    (
        "spectrum",
        spectrum(lambda p: 1 / p.after.singular_values.round()),
        "gave NaN",
    ),
    (
        "null",
        null(lambda p, i: p.with_weights(torch.randn(p.after.values.shape))),
        "global generator",
    ),
    ("null", null(lambda p, i: p.with_weights(p.after.values.roll(i + 1, 0))), "tests nothing"),
    ("fitter", lambda values: clauset(alpha_max=3)(values), "Exponent 5.0"),
    (
        "fitter",
        lambda values: clauset()(values) if values[0] > 1e-5 else rgcore.Fit("few-values"),
        "other units",
    ),
    (
        "fitter",
        lambda values: attrs.evolve(clauset(alpha_max=10)(values), status="ok"),
        "Exponent 20",
    ),
    ("fitter", IgnoresXmax(), "exponent 2.5 was fitted as"),
    ("fitter", Unseeded(), "Two bootstraps differ"),
    ("metric", type("M", (rgcore.Metric,), {"of_matrix": lambda *_: {"alpha": 1}})(), "taken"),
    ("metric", type("M", (rgcore.Metric,), {"of_fit": lambda *_: {"gof_p": 1}})(), "gof_p"),
    ("optimizer", optimizer(torch.optim.SGD, maximize=True), "the loss went"),
    ("optimizer", optimizer(torch.optim.SGD, maximize=True, lr=1e-5), "a cosine of -"),
    ("optimizer", optimizer(Wanders), "with the way down"),
    ("optimizer", optimizer(WandersBack), "a cosine of"),
    ("optimizer", optimizer(ScalesGradients), "changed .grad"),
    ("optimizer", optimizer(Forgetful), "resume"),
    ("optimizer", optimizer(DecaysEverything), "no gradient"),
    ("sink", sink(Lossy), "reads back changed"),
    ("sink", sink(Hasty), "listed but not whole"),
    ("dataset", IgnoresStart(), "resumed stream"),
    ("model", Mislabelled, "no parameter"),
    (
        "schedule",
        lambda update, peak, floor: peak * np.random.default_rng().random(),
        "number alone",
    ),
    ("intervention", Stateful, "state_dict"),
    ("retraction", lambda factors: qr(factors) * 1.001, "leaves an error"),
    (
        "retraction",
        lambda factors: qr(factors.nan_to_num() + 1e-3 * (factors == 0)),
        "RetractionError",
    ),
]


@pytest.mark.parametrize(
    ("kind", "faulty", "message"), FAULTS, ids=[f"{k}: {m}" for k, _, m in FAULTS]
)
def test_a_faulty_component_fails_its_suite(kind, faulty, message):
    (hook,) = vars(plugin(**{kind: {"faulty": faulty}})).values()
    with pytest.raises(ContractError, match=message):
        check(kind, hook()["faulty"]())
