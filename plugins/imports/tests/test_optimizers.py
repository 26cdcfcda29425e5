"""Options against signatures, and which parameters an optimizer gets."""

import re

import pytest
import torch

import rgcore

HIDDEN = ("fc1.weight", "fc2.weight")
SHORT = {"train": {"steps": 6}, "capture": "none", "analysis": {"nulls": [], "metrics": []}}
TOY = {"data": "rgcore.testing.toy.ToyData", "model": "rgcore.testing.toy.ToyModel"} | SHORT
CHILDREN = """
class Child(torch.optim.SGD):
    def __init__(self, params, boost=1, **kwargs):
        super().__init__(params, nesterov=False, **kwargs)

def factory(parameters, **kwargs):
    return torch.optim.SGD(parameters, **kwargs)

def of_a_module(model, lr: float):
    return torch.optim.SGD(model.fc3.parameters(), lr=lr)

def nothing(params):
    return 3

class Late(torch.optim.SGD):
    def step(self):
        assert all(p.ndim == 2 for group in self.param_groups for p in group["params"])
        super().step()

class Plain:
    def __init__(self, lr: float = 0.5):
        self.lr = lr

    def build(self, model):
        return torch.optim.SGD(model.module.parameters(), lr=self.lr)
"""


def column(rows, key):
    return {name: row.get(key) for name, row in rows.items()}


def sent_to(rows, group):
    return tuple(name for name, row in rows.items() if row["group"] == group)


def test_all_mistakes_come_together_although_the_constructor_would_swallow_them(check):
    table = {"learning_rate": 1, "precondition_frequenzy": 2, "merge_dims": "false", "min_lr": -1}
    with pytest.raises(rgcore.InputError) as refusal:
        check(optimizer={"use": "pytorch_optimizer.SOAP", "max_precondition_dim": 2.5} | table)
    for words in (
        'learning_rate is not an option of "pytorch_optimizer.SOAP". Did you mean "lr"?',
        'Did you mean "precondition_frequency"?',
        "merge_dims must be true or false",
        "max_precondition_dim must be a whole number",
        "min_lr must be at least 0",
    ):
        assert words in str(refusal.value)


@pytest.mark.parametrize(
    "table",
    [
        {"use": "pytorch_optimizer.GaLore", "rank": 4, "update_proj_gap": 2},  # keys of its groups
        {"use": "pytorch_optimizer.ScheduleFreeAdamW", "use_palm": True},  # read from **kwargs
        {"use": "mine.py:Child", "boost": 1.5, "momentum": 0.5},  # passed to its parent
        {"use": "mine.py:factory", "momentum": 0.5},
        {"use": "mine.py:of_a_module", "lr": 0.5},
        {"use": "mine.py:Plain", "lr": 0.25},
        {"use": "torch.optim:Adam", "betas": [0.8, 0.9]},
    ],
)
def test_options_that_really_reach_it(check, table):
    assert check(CHILDREN, optimizer=table)["fc3.weight"]["group"] != "not trained"


@pytest.mark.parametrize(
    ("use", "options", "words"),
    [
        ("pytorch_optimizer.GaLore", {"rnak": 4}, 'Did you mean "rank"?'),
        ("mine.py:Child", {"nesterov": True}, "nesterov is not an option"),
        ("mine.py:factory", {"momentun": 0.5}, "unexpected keyword argument 'momentun'"),
        ("mine.py:of_a_module", {}, "optimizer.lr is missing"),
        ("mine.py:Plain", {"rate": 1}, "rate is not an option"),
        ("mine.py:nothing", {}, "has no param_groups"),
        ("torch.nn.Linear", {}, "Linear is no optimizer"),
        ("torch.optim.SGD", {"lr": -1}, "Invalid learning rate"),
        ("torch.optim.SGD", {"lr": 0.1, "min_lr": 0.2}, "min_lr (0.2) is above lr (0.1)"),
        ("torch.optim.SGD", {"aux_lr": 0.1}, 'Add applies_to = "hidden"'),
        ("torch.optim.Muon", {"aux_min_lr": 0.1}, "aux_min_lr (0.1) is above aux_lr (0.0003)"),
        ("torch.optim.Muon", {"applies_to": "all"}, "Muon cannot take fc1.bias (64)"),
        ("torch.optim.Muon", {"to_adamw": ["fc*"]}, "no parameter is left"),
        ("torch.optim.Muon", {"to_adamw": ["fc1.weigth"]}, 'Did you mean "fc1.weight"?'),
        ("torch.optim.SGD", {"to_adamw": ["fc1*"], "to_optimizer": ["*"]}, "sent to both"),
        ("pytorch_optimizer.NorMuon", {"aux_lr": 1, "adamw_lr": 2}, "only one of adamw_lr and aux"),
        ("pytorch_optimizer.SophiaH", {}, "needs second derivatives"),
        ("pytorch_optimizer.LOMO", {}, "a backward pass of its own"),
        ("pytorch_optimizer.SAM", {}, "base_optimizer is missing"),
        ("pytorch_optimizer.SAM", {"base_optimizer": "sgd", "rhoo": 1}, 'Did you mean "rho"?'),
        ("pytorch_optimizer.SAM", {"base_optimizer": "torch.optim.Adadelta"}, 'both keep "rho"'),
        (
            "pytorch_optimizer.SAM",
            {"base_optimizer": {"use": "sgd", "lr": 1}, "lr": 2},
            "only one of lr and base_optimizer.lr",
        ),
    ],
)
def test_refusals(check, use, options, words):
    with pytest.raises(rgcore.InputError, match=re.escape(words)):
        check(CHILDREN, optimizer={"use": use} | options)


@pytest.mark.parametrize("use", ["torch.optim.AdamW", "mine.py:adamw"])
def test_it_gets_everything_and_only_matrices_decay(check, use):
    source = "def adamw(params): return torch.optim.AdamW(params)"
    rows = check(source, optimizer={"use": use, "min_lr": 1e-4})
    assert {(row["group"], row["lr"], row["min_lr"]) for row in rows.values()} == {
        ("adamw", 1e-3, 1e-4)
    }
    assert column(rows, "weight_decay") == {x: 0.01 * x.endswith("weight") for x in rows}


@pytest.mark.parametrize(
    "table",
    [
        {"use": "torch.optim.Muon"},
        {"use": "pytorch_optimizer.NorMuon"},
        {"use": "mine.py:Late"},
        {"use": "torch.optim.NAdam", "applies_to": "hidden"},
    ],
)
def test_hidden_matrices_go_to_it_and_the_rest_to_adamw(check, table):
    aux = {"aux_lr": 0.004, "aux_min_lr": 0.001, "aux_weight_decay": 0.3}
    rows = check(CHILDREN, optimizer=table | aux | {"lr": 0.02, "min_lr": 0.002})
    assert sent_to(rows, re.split("[.:]", table["use"])[-1].lower()) == HIDDEN
    assert len(sent_to(rows, "adamw")) == 4
    for name, row in rows.items():
        assert (row["lr"], row["min_lr"]) == ((0.02, 0.002) if name in HIDDEN else (0.004, 0.001))
    assert (rows["fc3.weight"]["weight_decay"], rows["fc3.bias"]["weight_decay"]) == (0.3, 0)


def test_single_parameters_can_be_sent_either_way(check):
    table = {"use": "torch.optim.Muon", "to_optimizer": ["fc3.weight"], "to_adamw": ["fc1*"]}
    assert sent_to(check(optimizer=table), "muon") == ("fc2.weight", "fc3.weight")


def test_kernels_stay_with_adamw_if_it_takes_only_two_axes(check):
    source = """
def net():
    layers = nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(136, 8), nn.Linear(8, 6)
    return nn.Sequential(nn.Unflatten(1, (2, 36)), *layers)
"""
    rows = check(source, model="mine.py:net", optimizer="torch.optim.Muon")
    assert rows["1.weight"]["role"] == "hidden" and sent_to(rows, "muon") == ("3.weight",)


@pytest.mark.parametrize(
    "table",
    [
        {"use": "torch.optim.LBFGS", "max_iter": 2, "lr": 0.1, "applies_to": "hidden"},
        {"use": "pytorch_optimizer.Lookahead", "k": 2, "optimizer": "torch.optim.Muon"},
        {"use": "pytorch_optimizer.Magma", "optimizer": "torch.optim.AdamW"},
        {"use": "pytorch_optimizer.WSAM", "base_optimizer": "muon"},
        {"use": "schedulefree.ScheduleFreeWrapper", "base": "torch.optim.SGD", "lr": 0.1},
    ],
)
def test_joined_and_wrapped_optimizers_descend_and_resume(table):
    spec = TOY | {"optimizer": table}
    whole = rgcore.run(spec, "whole")
    rgcore.run(spec, "parts", {"train.max_steps": 3})
    parts = rgcore.run(spec, "parts", resume=True)
    torch.testing.assert_close(parts.weights(), whole.weights(), rtol=0, atol=0)
    assert whole.metrics.val_loss.iloc[-1] < whole.metrics.val_loss.iloc[0]


@pytest.mark.parametrize(
    ("use", "key", "has_modes"),
    [("torch.optim.Muon", "momentum_buffer", False), ("schedulefree.SGDScheduleFree", "z", True)],
)
def test_a_joined_optimizer_shows_what_its_parts_have(check, use, key, has_modes):
    source = f"""
import attrs, rgcore

class Watcher(rgcore.Intervention):
    def after_step(self, step):
        assert "{key}" in step.optimizer_state("fc2.weight")
        assert "exp_avg" in step.optimizer_state("fc2.bias")
        assert hasattr(step.optimizer, "eval") == {has_modes}
        step.log("watched", rate=step.rate("fc2.bias"))

@attrs.frozen
class Watch:
    def build(self, model):
        return Watcher()
"""
    check(source)
    tables = {"optimizer": {"use": use, "applies_to": "hidden"}, "interventions": ["mine.py:Watch"]}
    assert rgcore.run(TOY | tables, "run").table("watched").rate.tolist() == [3e-4] * 6
