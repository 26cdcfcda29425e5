"""Overrides and grids: every value is used or refused, in whatever order it is given."""

import random

import pytest

from rg_studies.arms import arms_of
from rgcore import InputError
from rgcore.plugin.registry import Registry
from rgcore.spec.draft import Draft, parse_assignments
from rgcore.spec.structure import unstructure

BASE = {"data": "mnist", "model": "mlp3", "optimizer": {"use": "sgd", "momentum": 0.5}}
REGISTRY = Registry.discover()


def arms(sweep, *assignments, base=BASE):
    study = arms_of(Draft(base | {"sweep": sweep}, "s"), parse_assignments(assignments), REGISTRY)
    return {arm.name: unstructure(arm.spec) for arm in study.arms}


def optimizers(*arguments):
    return {
        name: (x["optimizer"]["use"], x["optimizer"]["lr"]) for name, x in arms(*arguments).items()
    }


def test_a_grid_of_rates_survives_a_change_of_optimizer():
    rates = {"optimizer.lr": [0.003, 0.03]}
    assert optimizers({"grid": rates | {"optimizer.use": ["sgd", "adamw"]}}) == {
        f"optimizer={use},lr={lr}": (use, lr) for use in ("sgd", "adamw") for lr in (0.003, 0.03)
    }
    assert optimizers({"grid": rates}, "optimizer=adamw") == {
        f"lr={lr}": ("adamw", lr) for lr in (0.003, 0.03)
    }
    own = {"arms": {"a": {"optimizer.lr": 0.3}}, "grid": {"optimizer.use": ["adamw"]}}
    assert optimizers(own) == {"a,optimizer=adamw": ("adamw", 0.3)}


def test_tables_of_one_component_are_told_apart():
    grid = {"optimizer": [{"use": "sgd", "lr": 0.1}, {"use": "sgd", "lr": 0.2}]}
    assert optimizers({"grid": grid}) == {"lr=0.1": ("sgd", 0.1), "lr=0.2": ("sgd", 0.2)}


def test_a_later_layer_may_say_the_same_in_another_way():
    (spec,) = arms({"arms": {"a": {"train.epochs": 2}}}, "train.steps=7").values()
    assert spec["train"]["steps"] == 7 and "epochs" not in spec["train"]
    (spec,) = arms({}, "optimizer=builtin:sgd").values()
    assert spec["optimizer"]["momentum"] == 0.5


@pytest.mark.parametrize(
    ("sweep", "assignments", "cause"),
    [
        ({"grid": {"train.epochs": [1, 2]}}, ["train.steps=5"], "varies train.epochs"),
        ({"grid": {"optimizer.lr": [1, 2]}}, ["optimizer.lr=5"], "lr=1 and lr=2 the same"),
        ({"grid": {"train.epochs": [1], "train.steps": [2]}}, [], "only one of epochs and steps"),
        ({}, ["train.epochs=1", "train.steps=5"], "only one of epochs and steps"),
        ({}, ["optimizer=sgd", "optimizer.use=adamw"], "set to both"),
        ({"grid": {"optimizer.momentum": [0.1]}}, ["optimizer=adamw"], "not an option"),
        ({"arms": {"sgd": {"optimizer": "sgd"}}}, ["optimizer=adamw"], "its own optimizer"),
        ({"arms": {"a": {"optimizer.lr": 1}, "b": {}}}, ["optimizer.lr=5"], "a and b the same"),
        ({"arms": {"a": {"optimizer.lr": 1}}, "grid": {"optimizer.lr": [2]}}, [], "sets it too"),
        ({"grid": {"x": [{"optimizer.lr": 1}], "optimizer.lr": [2]}}, [], "sets it too"),
        (
            {"arms": {"a": {"interventions": ["sct"]}}, "grid": {"interventions.sct.rank": [1]}},
            ["interventions.0.rank=3"],
            "are one key",
        ),
    ],
)
def test_a_value_that_cannot_be_used_is_refused(sweep, assignments, cause):
    with pytest.raises(InputError, match=cause):
        arms(sweep, *assignments)


VALUES = {
    "optimizer.use": ["sgd", "adamw", "muon"],
    "optimizer.lr": [0.003, 0.03, 0.3],
    "optimizer.weight_decay": [0.5, 0.25, 0.125],
    "schedule.use": ["warmup-cosine"],
    "schedule.warmup_steps": [1, 2, 3],
    "schedule.warmup_fraction": [0.1, 0.2],
    "train.steps": [10, 20, 30],
    "train.epochs": [1, 2, 3],
    "train.batch_size": [8, 16],
    "analysis.every": [2, 3],
    "analysis.fitter.use": ["powerlaw", "clauset"],
    "analysis.fitter.alpha_max": [5, 6],
}


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


def lookup(table, key):
    for part in key.split("."):
        table = table[part]
    return table


def test_order_never_changes_an_arm_and_no_value_is_dropped():
    accepted = 0
    for seed in range(150):
        rng = random.Random(seed)
        own, varied, paired, fixed = (rng.sample(list(VALUES), rng.randint(0, 2)) for _ in range(4))
        arm = {key: rng.choice(VALUES[key]) for key in own}
        grid = {key: VALUES[key][:2] for key in varied}
        if paired:
            grid["pair"] = [{key: VALUES[key][i] for key in paired} for i in (0, -1)]
        given = {key: rng.choice(VALUES[key]) for key in fixed}
        sweep, outcomes = {"arms": {"a": arm}, "grid": grid}, []
        for _ in range(3):
            assignments = [f"{key}={value}" for key, value in shuffled(given, rng).items()]
            try:
                outcomes.append(arms(shuffled(sweep, rng), *assignments, base=shuffled(BASE, rng)))
            except InputError:
                outcomes.append({})
        assert outcomes[0] == outcomes[1] == outcomes[2], seed
        specs = list(outcomes[0].values())
        accepted += bool(specs)
        for key, value in given.items() if specs else ():
            assert {lookup(spec, key) for spec in specs} == {value}, seed
        for key in varied if specs else ():
            assert {lookup(spec, key) for spec in specs} == set(grid[key]), seed
        for name, spec in outcomes[0].items():
            for label, text in (part.split("=") for part in name.split(",")[1:]):
                (key,) = (k for k in (*varied, *paired) if k.removesuffix(".use").endswith(label))
                assert str(lookup(spec, key)).removesuffix(".0") == text, seed
    assert accepted > 40
