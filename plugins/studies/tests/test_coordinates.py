import pytest

import rgcore
from rg_studies.compare.coordinates import coordinate_check

HIDDEN = ["attn.q", "attn.k", "attn.v", "attn.out", "mlp.up", "mlp.down"]
MUP = {"use": "mup", "base": {"width": 8, "heads": 1}}


def gpt_run(width, interventions=(), optimizer="adamw", **tables):
    spec = {
        "data": {
            "use": "python-stdlib",
            "tokenizer": "bytes",
            "train_tokens": 5000,
            "context": 8,
            "probe_batches": 1,
            "bleu_prompts": 0,
        },
        "model": {"use": "gpt", "blocks": 1, "width": width, "heads": width // 8, "tied": False},
        "optimizer": optimizer,
        "interventions": list(interventions),
        "train": {"steps": 10, "batch_size": 8},
        "capture": "none",
        "analysis": {"matrices": ["*.v.weight"], "nulls": [], "metrics": []},
    }
    return rgcore.run(spec | tables, f"width-{width}")


def check(*arguments, widths=(8, 64), **tables):
    return coordinate_check((width, 0.01, gpt_run(width, *arguments, **tables)) for width in widths)


def slopes(result, quantity):
    return {trend.type: trend.slope for trend in result.trends if trend.quantity == quantity}


@pytest.mark.parametrize("optimizer", ["adamw", "muon", {"use": "muon-plus", "match_rms": 0.2}])
def test_passes_the_scaled_model(optimizer):
    result = check([MUP], optimizer)
    assert result.verdict == "passed", result.sentence
    assert set(slopes(result, "update")) == {"embedding", "positions", *HIDDEN, "head"}
    assert set(slopes(result, "activation")) == {"blocks"}


def test_fails_the_standard_model_with_the_powers_that_theory_gives():
    result = check()
    assert result.verdict == "failed"
    assert result.wrong == [*HIDDEN, "head"]
    assert slopes(result, "update")["mlp.up"] == pytest.approx(1, abs=0.15)
    assert slopes(result, "initial scale")["mlp.up"] == pytest.approx(0.5, abs=0.1)
    assert slopes(result, "initial scale")["head"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("optimizer", "layer"), [("adamw", "mlp.down"), ({"use": "muon", "match_rms": 0.2}, "attn.k")]
)
def test_names_the_one_layer_whose_scaling_is_broken(optimizer, layer):
    result = check([MUP | {"skip": [f"*.{layer}.weight"]}], optimizer)
    assert result.wrong == [layer]
    assert f"The update grows with width in {layer} (as width^" in result.sentence


def test_a_key_that_changes_shapes_but_is_no_width_gets_no_check():
    short = gpt_run(8)
    long = rgcore.run(short.spec | {"data": short.spec["data"] | {"context": 32}}, "long")
    assert [each.shape for each in short.matrices] != [each.shape for each in long.matrices]
    assert not coordinate_check([(8, 0.01, short), (32, 0.01, long)]).applies


def test_says_why_it_cannot_check():
    narrow = gpt_run(8)
    unwatched = gpt_run(32, watch={"every": 0})
    assert not coordinate_check([(8, 0.01, narrow), (32, 0.01, narrow)]).applies
    cases = [(unwatched, 32, 0.01, "readings"), (unwatched, 32, 0.1, "no rate")]
    for run, width, rate, reason in [*cases, (gpt_run(16), 16, 0.01, "span")]:
        result = coordinate_check([(8, 0.01, narrow), (width, rate, run)])
        assert result.verdict == "not checked"
        assert reason in result.sentence
