"""Modules as models: their sizes, their loss, and the roles of their matrices."""

import math
import re
import runpy

import pytest
import torch
from torch.nn.functional import cross_entropy

import rgcore

SOURCE = """
import rgcore

class Net(nn.Module):
    def __init__(self, in_features, num_classes, width: int = 6):
        super().__init__()
        self.out = nn.Linear(width, num_classes)  # first here, and last to run
        self.first, self.second = nn.Linear(in_features, width), nn.LazyLinear(width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.out(self.norm(self.second(self.first(x).relu())))

class Talker(nn.Module):
    def __init__(self, vocab_size, context, tied=False):
        super().__init__()
        self.head = nn.Linear(8, vocab_size, bias=False)
        self.tokens, self.pos = nn.Embedding(vocab_size, 8), nn.Parameter(torch.zeros(context, 8))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens):
        x = self.tokens(tokens) + self.pos
        for block in self.blocks:
            x = block(x)
        return self.head(x), None

class Squares(rgcore.Model):
    def loss(self, batch):
        return self.module(batch[0]).square().mean()

def own_loss(data):
    return Squares(nn.Sequential(nn.Linear(data.input_size, 5), nn.Linear(5, data.classes)), {})

def narrow():
    return nn.Linear(72, 3)

def no_module():
    return 3
"""
CORPUS = {"use": "python-stdlib", "tokenizer": "bytes", "train_tokens": 5000, "context": 8}
CORPUS |= {"probe_batches": 1, "bleu_prompts": 0}
SHORT = {"train": {"steps": 2, "batch_size": 6}, "analysis": {"nulls": [], "metrics": []}}
needs_corpus = pytest.mark.skipif("python-stdlib" not in rgcore.installed("dataset"), reason="data")


def roles(rows):
    return {name: row["role"] for name, row in rows.items() if row["role"]}


def test_the_head_is_the_last_layer_to_run(check):
    assert roles(check(SOURCE, model="mine.py:Net")) == {
        "out.weight": "head",
        "first.weight": "hidden",
        "second.weight": "hidden",
    }


def test_stated_roles_win_and_decide_the_routing(check):
    stated = {"embedding": ["first*"], "hidden": ["out*"], "none": ["second.weight"]}
    model = {"use": "mine.py:Net", "roles": stated}
    rows = check(SOURCE, model=model, optimizer="torch.optim.Muon")
    assert roles(rows) == {"out.weight": "hidden", "first.weight": "embedding"}
    assert [name for name, row in rows.items() if row["group"] == "muon"] == ["out.weight"]


@needs_corpus
@pytest.mark.parametrize("tied", [False, True])
def test_roles_in_a_language_model(check, tied):
    found = roles(check(SOURCE, data=CORPUS, model={"use": "mine.py:Talker", "tied": tied}))
    outer = {name: role for name, role in found.items() if role != "hidden"}
    ends = {"head.weight": "embedding"} if tied else {"head.weight": "head"}
    assert outer == {"pos": "embedding"} | ends | ({} if tied else {"tokens.weight": "embedding"})
    assert len(found) - len(outer) == 2 * 4


@needs_corpus
def test_a_language_model_is_scored_on_every_token(check):
    check(SOURCE)
    run = rgcore.run(
        {"data": CORPUS, "model": "mine.py:Talker", "optimizer": "adamw"} | SHORT, "run"
    )
    network, data = runpy.run_path("mine.py")["Talker"](257, 8), rgcore.choose("dataset", CORPUS)
    network.load_state_dict(run.weights())
    (dataset := data.build()).load()
    [(tokens, targets)] = dataset.probe("val")
    with torch.no_grad():
        loss = float(cross_entropy(network.eval()(tokens)[0].mT, targets))
    last = run.metrics.iloc[-1]
    assert (last.val_loss, last.val_perplexity) == pytest.approx((loss, math.exp(loss)), 1e-5)
    fits = run.fits.set_index("matrix").loc["blocks.1.linear2.weight"].iloc[0]
    assert (fits["type"], fits["block"]) == ("linear2", 1)


def test_a_function_may_give_a_model_with_its_own_loss(check):
    assert roles(check(SOURCE, model="mine.py:own_loss")) == {
        "0.weight": "hidden",
        "1.weight": "head",
    }


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"use": "mine.py:Net", "widht": 3}, 'Did you mean "width"?'),
        ({"use": "mine.py:Net", "width": 2.5}, "must be a whole number"),
        ({"use": "mine.py:Net", "width": -1}, "Net could not be built"),
        ({"use": "mine.py:Net", "roles": {"hiden": ["*"]}}, "model.roles must be a table"),
        ({"use": "mine.py:Net", "roles": {"head": ["out.bias"]}}, 'nothing matches "out.bias"'),
        ({"use": "mine.py:Net", "roles": {"head": ["*"], "none": ["out*"]}}, "both head and none"),
        ({"use": "mine.py:no_module"}, "not a torch module"),
        ({"use": "torch.nn.ReLU"}, "has no weight matrix"),
        ({"use": "mine.py:narrow"}, "gives (1, 3), and the data set needs logits of shape (1, 6)"),
    ],
)
def test_refusals(check, model, words):
    with pytest.raises(rgcore.InputError, match=re.escape(words)):
        check(SOURCE, model=model)
