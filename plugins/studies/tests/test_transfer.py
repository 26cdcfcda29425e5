"""Curves that cannot show whether a best rate holds still must leave that unsettled."""

import math

import numpy as np

from rg_studies.compare.across.sentences import headline
from rg_studies.stats.families import Setting
from rg_studies.stats.transfer import RateCurve, Transfer

FINE = [0.001 * 2**power for power in range(7)]
COARSE = [0.0001, 0.001, 0.01, 0.1, 1.0]


def curve(rates, loss_at, seeds=10):
    """`loss_at` gives None for a rate that diverges."""
    rng = np.random.default_rng(0)
    settings = {}
    for rate in rates:
        if loss_at(rate) is None:
            settings[rate] = Setting(str(rate), {}, diverged=seeds)
        else:
            losses = loss_at(rate) + 0.002 * rng.standard_normal(seeds)
            settings[rate] = Setting(str(rate), dict(enumerate(losses)))
    return settings


def drift(narrow, wide):
    return Transfer("a", [RateCurve(8, narrow), RateCurve(32, wide)]).drift


def bowl(best):
    return lambda rate: 1 + math.log(rate / best) ** 2 / 20


def cliff(limit, beyond=None):
    return lambda rate: beyond if rate > limit else 1 - math.log(rate) / 20


def test_a_key_without_effect_seldom_makes_noise_hold_still():
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(300):
        noise = {rate: Setting(str(rate), dict(enumerate(rng.normal(size=3)))) for rate in FINE}
        verdicts.append(drift(noise, noise))
    assert verdicts.count("holds still") <= 9


def test_a_rate_is_not_placed_between_distant_neighbours():
    whole = curve(FINE, bowl(0.008))
    assert drift(whole, whole) == "holds still"
    gapped = curve([0.001, 0.002, 0.004, 0.064], bowl(0.008))
    assert drift(whole, gapped) == "not settled"
    transfer = Transfer("a", [RateCurve(8, whole), RateCurve(32, gapped)])
    assert "at width=32 the grid is too coarse" in headline(transfer, "width")
    # The optima are a factor of eight apart, between the same two rates.
    assert drift(curve(COARSE, cliff(0.011)), curve(COARSE, cliff(0.09))) == "not settled"


def test_a_rate_that_is_best_at_both_values_does_not_move():
    diverging = curve(COARSE, cliff(0.011))
    assert drift(diverging, curve(COARSE, cliff(0.011, beyond=9))) == "not settled"
    assert drift(diverging, curve(COARSE, cliff(0.0011))) == "moves"
