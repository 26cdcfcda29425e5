"""The shipped rules, on made-up readings: what each says, and what must leave them all silent."""

import math
import random

import attrs
import pytest

import rgcore
from rg_health.contract import JobHealth, Reading, Rule, Symptom
from rg_health.rule_suite import healthy_readings
from rg_health.rules import RULES
from rg_health.rules.weights import _medians_of_others
from rg_health.triage import Triage
from rgcore.testing import ContractError, check

MATRIX = "blocks.2.up.weight"
ATTENTION = "blocks.1.attention"
ONSET = 200
HEALTHY = list(healthy_readings(40))


def changed(group, name, onset=ONSET, readings=HEALTHY, **figures):
    """The readings, in which one layer has these figures after the onset."""
    result = []
    for reading in readings:
        layers = dict(getattr(reading, group))
        if reading.step > onset and name in layers:
            layers[name] = attrs.evolve(layers[name], **figures)
        result.append(attrs.evolve(reading, **{group: layers}))
    return result


def with_job(readings=HEALTHY, **figures):
    """The readings, in which the job has these figures after the onset."""
    return [
        attrs.evolve(each, job=attrs.evolve(each.job, **figures)) if each.step > ONSET else each
        for each in readings
    ]


def curve(figure, values):
    return [
        Reading(step=10 * index, job=JobHealth(**{figure: value}))
        for index, value in enumerate(values, 1)
    ]


@pytest.fixture(scope="module")
def alerts():
    components = {name: rgcore.choose("rule", name) for name in RULES}

    def judge(readings):
        triage = Triage({name: each.build() for name, each in components.items()})
        return [alert for reading in readings for alert in triage.judge(reading)]

    return judge


NAN = with_job(loss=math.nan, non_finite_step=202, non_finite_layer=MATRIX)
OVERFIT = [3.0 - 0.05 * index for index in range(20)] + [2.1, 2.3, 2.4, 2.6]
SICK = {
    "non-finite": (NAN, MATRIX, 210, "first layer seen with a NaN"),
    "not-training": (changed("matrices", MATRIX, update_ratio=0.0), MATRIX, 250, "has not moved"),
    "dead-units": (changed("matrices", MATRIX, dead_rows=0.8), MATRIX, 230, "80% of the units"),
    "outgrown": (changed("matrices", MATRIX, spectral_norm=12.0), MATRIX, 220, "grown to 12,"),
    "rank-collapse": (changed("matrices", MATRIX, stable_rank=2.0), MATRIX, 220, "fallen to 2,"),
    "attention-logits": (
        changed("attention", ATTENTION, max_logit=2500.0),
        ATTENTION,
        220,
        "2,500",
    ),
    "attention-collapse": (
        changed("attention", ATTENTION, attention_entropy=0.01),
        ATTENTION,
        220,
        "fallen to 0.01 nats",
    ),
    "loss-spike": (with_job(max_loss=9.0), "", 210, "largest loss has risen to 9,"),
    "gradient-spike": (with_job(max_grad_norm=300.0), "", 210, "reached 300,"),
    "validation-rising": (curve("val_loss", OVERFIT), "", 230, "to 2.4, against its best of 2.05"),
}


@pytest.mark.parametrize("kind", RULES)
def test_each_trouble_gives_one_alert_with_its_layer_and_last_good_step(kind, alerts):
    readings, where, step, words = SICK[kind]
    check("rule", kind, sick=readings)
    [alert] = alerts(readings)
    assert (alert.kind, alert.where, alert.step, alert.since) == (kind, where, step, ONSET)
    assert words in alert.message


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"grad_norm": None, "update_ratio": 0.0}, "has had no gradient"),
        ({"grad_norm": 0.0}, "has had a gradient of zero"),  # weight decay still moves it
        ({"in_optimizer": False, "update_ratio": 0.0}, "not in the optimizer, and has not moved"),
    ],
)
def test_a_layer_that_never_trains_is_told_why(figures, words, alerts):
    [alert] = alerts(changed("matrices", MATRIX, onset=0, **figures))
    assert (alert.where, alert.step, alert.since) == (MATRIX, 50, 0)
    assert f"{words} at the last 5 readings, while 7 other matrices train" in alert.message


@pytest.mark.parametrize(
    "figures",
    [
        pytest.param({"spectral_norm": 30.0, "stable_rank": 1.05}, id="pretrained outlier"),
        pytest.param({"dead_rows": 0.9}, id="sparse from the start"),
        pytest.param({"lr": 0.0, "update_ratio": 0.0}, id="frozen by its rate"),
        pytest.param({"type": "pooler", "grad_norm": None, "update_ratio": 0.0}, id="unused head"),
    ],
)
def test_what_is_odd_from_the_start_by_design_gives_no_alert(figures, alerts):
    assert alerts(changed("matrices", MATRIX, onset=-1, **figures)) == []


@pytest.mark.parametrize(
    "figures",
    [
        {"role": "expert", "grad_norm": 0.0, "dead_rows": 1.0, "update_ratio": 0.0},
        {"role": "expert", "spectral_norm": 12.0, "stable_rank": 2.0},
        {"role": "embedding", "dead_rows": 0.99},
        {"role": "adapter", "stable_rank": 1.0},
    ],
)
def test_idle_experts_unused_rows_and_adapters_of_rank_one_give_no_alert(figures, alerts):
    assert alerts(changed("matrices", MATRIX, **figures)) == []


@pytest.mark.parametrize(
    ("name", "role"), [("blocks.3.down.weight", None), (MATRIX, "embedding")], ids=["head", "table"]
)
def test_a_head_or_a_table_may_fall_to_rank_one(name, role, alerts):
    readings = changed("matrices", name, onset=-1, type="only", block=None, role=role)
    assert alerts(changed("matrices", name, readings=readings, stable_rank=1.02)) == []


def test_a_matrix_with_no_like_gives_an_alert_only_if_it_stays_at_rank_one(alerts):
    alone = changed("matrices", MATRIX, onset=-1, type="only")
    fallen = changed("matrices", MATRIX, readings=alone, stable_rank=1.02)
    assert alerts(changed("matrices", MATRIX, ONSET + 40, fallen, stable_rank=1.5)) == []
    [alert] = alerts(fallen)
    assert (alert.kind, alert.step, alert.since) == ("rank-collapse", 250, ONSET)


def test_a_matrix_that_leaves_its_like_for_rank_one_gives_an_alert_sooner(alerts):
    [alert] = alerts(changed("matrices", MATRIX, stable_rank=1.02))
    assert (alert.kind, alert.step) == ("rank-collapse", 220)


def test_pretrained_attention_may_be_sharp(alerts):
    sharp = changed("attention", ATTENTION, onset=0, max_logit=3000.0, attention_entropy=0.01)
    assert alerts(sharp) == []


def test_all_layers_may_grow_from_zero_together(alerts):
    readings = []
    for reading in HEALTHY:
        matrices = {
            name: attrs.evolve(each, spectral_norm=each.spectral_norm * reading.step)
            for name, each in reading.matrices.items()
        }
        readings.append(attrs.evolve(reading, matrices=matrices))
    assert alerts(readings) == []


def test_an_optimizer_may_hold_only_the_head(alerts):
    readings = HEALTHY
    for name in list(HEALTHY[0].matrices)[:-1]:
        readings = changed("matrices", name, 0, readings, in_optimizer=False, update_ratio=0.0)
    assert alerts(readings) == []


def test_steps_that_the_scaler_skips_give_an_alert_only_if_they_go_on(alerts):
    skipped = with_job(is_skipped=True, non_finite_step=205, non_finite_layer=MATRIX)
    assert alerts(skipped[:23] + HEALTHY[23:]) == []
    [alert] = alerts(skipped)
    assert (alert.kind, alert.where, alert.step, alert.since) == ("non-finite", MATRIX, 250, ONSET)


def test_what_follows_a_nan_gives_no_further_alert(alerts):
    readings = changed("matrices", "blocks.0.up.weight", readings=NAN, update_ratio=0.0)
    assert [alert.kind for alert in alerts(readings)] == ["non-finite"]


def test_a_loss_that_blows_up_at_once_gives_an_alert(alerts):
    [alert] = alerts(curve("loss", [2.3, 2.2, 900.0]))
    assert (alert.kind, alert.step, alert.since) == ("loss-spike", 30, 20)


def test_a_climbing_gradient_gives_an_alert_only_if_it_goes_on(alerts):
    norms = [0.5] * 10 + [0.5 * 1.5**index for index in range(20)]
    assert alerts(curve("max_grad_norm", norms[:20])) == []
    assert [alert.kind for alert in alerts(curve("max_grad_norm", norms))] == ["gradient-spike"]


@pytest.mark.parametrize("figure", ["loss", "max_grad_norm", "val_loss"])
@pytest.mark.parametrize("spread", [0.01, 0.3])
def test_noise_gives_no_alert(figure, spread, alerts):
    rng = random.Random(0)
    for _ in range(10):
        assert alerts(curve(figure, [rng.lognormvariate(0, spread) for _ in range(150)])) == []


@pytest.mark.parametrize("count", [3, 4, 5, 6])
def test_the_median_of_the_others(count):
    values = dict(zip("abcdef", [5.0, 1.0, 9.0, 2.0, 30.0, 7.0][:count], strict=False))
    for name, median in _medians_of_others(values).items():
        others = sorted(value for other, value in values.items() if other != name)
        assert median == (others[(count - 2) // 2] + others[(count - 1) // 2]) / 2


@pytest.mark.parametrize(
    ("find", "cause"),
    [
        (lambda _: [Symptom(since=0, finding="it is bad", advice="stop")], "in a healthy job"),
        (lambda each: [][: int(each.job.loss)], "It raised on a healthy job"),
        (lambda _: [Symptom(where="fc", since=0, finding="fc", advice="stop")], "not a layer"),
        (lambda _: [Symptom(since=5, finding="it is bad", advice="stop")], "last good step"),
        (lambda _: [Symptom(since=0, finding="It is bad.", advice="stop")], "no full stop"),
        (lambda _: [], "nothing in the sick job"),
    ],
)
def test_the_suite_refuses_a_broken_rule(find, cause):
    class Broken(Rule):
        def check(self, reading):
            return find(reading)

        def build(self):
            return self

    with pytest.raises(ContractError, match=cause):
        check("rule", Broken(), sick=NAN)
