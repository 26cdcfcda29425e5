"""How often a comparison's sentences name a winner, on drawn losses. Run it for the tables."""

import math

import numpy as np

from rg_studies.compare.by_seed import sentences
from rg_studies.stats.arrivals import Arrival, between
from rg_studies.stats.contest import Contest
from rg_studies.stats.families import Family, Setting
from rg_studies.stats.t_tests import Censored

# The loss at five rates, above that at the best, in standard deviations of a run.
PEAKED, SHALLOW = np.array([40, 10, 0, 10, 40]), np.array([8, 1, 0, 1, 8])


def seen_arrival(step, pace, every, horizon=1000):
    """Of a run that reaches the target at `step`, as evaluations every so many steps show it.

    The estimate is the middle of the gap, however far off that is.
    """
    if step > horizon:
        return Arrival(False, Censored.exactly(horizon), Censored.exactly(horizon * pace))
    end = every * math.ceil(step / every)
    start = end - every
    return Arrival(
        True, between(start, end, every, 0.5), between(start * pace, end * pace, every, 0.5)
    )


def drawn(rng, means, seeds, horizon=None):
    """A family for each list of its settings' mean losses. A run's own noise has deviation 1.

    With a `horizon`, runs take about 100 steps to a target, whatever their loss, and stop there.
    They are evaluated at every step, where the tests of a race are at their least cautious.
    """
    luck = 3 * rng.standard_normal(seeds)  # which all arms share, and pairing removes
    families = []
    for number, own in enumerate(means):
        settings = []
        for at, mean in enumerate(own):
            losses = mean + luck + rng.standard_normal(seeds)
            arrivals = {}
            if horizon:
                steps, paces = 100 * np.exp(0.05 * rng.standard_normal((2, seeds)))
                for seed in range(seeds):
                    arrivals[seed] = seen_arrival(steps[seed], paces[seed], 1, horizon)
            by_seed = dict(enumerate(losses.tolist()))
            settings.append(Setting(f"{number}.{at}", by_seed, arrivals=arrivals))
        families.append(Family(str(number), settings))
    return Contest(families, has_target=bool(horizon))


def told(contest):
    text = sentences.standing(contest) + sentences.tuning(contest)
    return " ".join(text + (sentences.race(contest, 1) if contest.on("steps") else []))


def rate(means, seeds, trials, horizon=None, wanted=lambda contest: "detectably" in told(contest)):
    rng = np.random.default_rng(0)
    return np.mean([wanted(drawn(rng, means, seeds, horizon)) for _ in range(trials)])


def identical(*budgets):
    return [np.zeros(budget) for budget in budgets]


def beats(contest):
    """How many families the first is named as beating."""
    return sum(
        each.match.family.name == "0" and each.verdict.reading == "lower"
        for each in contest.results
    )


def main():
    designs = {f"{count} arms": identical(count) for count in (2, 3, 5, 12, 20, 38)}
    for budgets in ((2, 2), (5, 5, 5, 5), (1, 5), (1, 37), (2, 4, 32)):
        designs[f"families of {budgets}"] = identical(*budgets)
    designs["4 families, one peaked grid"] = [PEAKED] * 4
    designs["a flat grid against a peaked"] = [np.zeros(5), PEAKED]
    designs["a flat grid against 3 peaked"] = [np.zeros(5), *[PEAKED] * 3]
    print("A false winner: 3 seeds, 8 seeds; 3 seeds with a target that all, and that half, reach")
    for name, means in designs.items():
        arms = len(means[0]) if len(means) == 1 else 5
        trials = 20_000 if arms <= 3 else 2000 if arms <= 5 else 1000
        rates = [rate(means, seeds, trials) for seeds in (3, 8)]
        if sum(map(len, means)) < 20 or len(means) > 1:
            races = min(trials // 2, 2000)
            rates += [rate(means, 3, races, horizon) for horizon in (1000, 100)]
        print(f"{name:32}", *(f"{x:6.1%}" for x in rates), flush=True)
    print("One of four families leads: named over any, and over all; 3 seeds, then 5")
    for name, grid in (("peaked", PEAKED), ("shallow", SHALLOW)):
        for lead in (3, 5, 10, 20):
            means = [grid - lead, grid, grid, grid]
            rates = [
                rate(means, seeds, 400, wanted=lambda c, least=least: beats(c) >= least)
                for seeds in (3, 5)
                for least in (1, 3)
            ]
            print(f"{name:8} by {lead:2}", *(f"{x:5.0%}" for x in rates), flush=True)


if __name__ == "__main__":
    main()
