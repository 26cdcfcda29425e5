"""The schedules, against rates worked out by hand."""

import math

import pytest

import rgcore

STABLE = {"use": "warmup-stable-decay"}


def rates(table, steps=10):
    schedule = rgcore.choose("schedule", table).build(steps, 2.0)
    return [schedule(update, 8.0, 2.0) for update in range(steps)]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"use": "warmup-linear", "warmup_steps": 3}, [8 / 3, 16 / 3, 8, 8, 7, 6, 5, 4, 3, 2]),
        (STABLE, [8] * 9 + [2]),
        (STABLE | {"warmup_epochs": 1, "decay_steps": 4}, [4, 8, 8, 8, 8, 8, 8, 6, 4, 2]),
        (STABLE | {"decay_epochs": 2, "shape": "cosine"}, [8] * 7 + [6.5, 3.5, 2]),
        (STABLE | {"decay_fraction": 0.3, "shape": "sqrt"}, [8] * 8 + [8 - math.sqrt(18), 2]),
        (STABLE | {"decay_fraction": 0}, [8] * 10),
    ],
)
def test_rates(table, expected):
    assert rates(table) == pytest.approx(expected)


def test_shares_that_add_up_to_one_leave_no_plateau():
    halves = STABLE | {"warmup_fraction": 0.5, "decay_fraction": 0.5}
    assert rates(halves, 7) == rates({"use": "warmup-linear", "warmup_fraction": 0.5}, 7)


def test_a_warm_up_and_a_decay_must_fit_in_the_horizon():
    with pytest.raises(rgcore.InputError, match="6 steps and the decay 6"):
        rates(STABLE | {"warmup_steps": 6, "decay_steps": 6})
