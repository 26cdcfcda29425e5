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


def contest_of(losses):
    """Of families that have one setting each, from losses as [families, seeds]."""
    settings = [Setting(str(at), dict(enumerate(own))) for at, own in enumerate(losses.tolist())]
    return Contest([Family(each.arm, [each]) for each in settings])


def over_looks(deviations, looks, trials, lead=0, seed=0):
    """The share of studies that name a winner at any look; with a lead, that one over all."""
    rng = np.random.default_rng(seed)
    count = 0
    for _ in range(trials):
        noise = rng.standard_normal((len(deviations), max(looks)))
        losses = 3 * rng.standard_normal(max(looks)) + np.array(deviations)[:, None] * noise
        losses[0] -= lead
        for seeds in looks:
            contest = contest_of(losses[:, :seeds])
            if lead:
                is_named = beats(contest) == len(deviations) - 1
            else:
                is_named = any(each.verdict.is_significant for each in contest.results)
            if is_named:
                count += 1
                break
    return count / trials


def print_rate(name, share, trials):
    error = math.sqrt(share * (1 - share) / trials)
    print(f"{name:52} {share:6.1%} ± {error:.1%} of {trials}", flush=True)


def main():
    growing = range(3, 11)
    studies = {
        "4 arms, lead 5, 3 seeds": ([1] * 4, [3], 3000, 5),
        "4 arms, lead 3, 3 seeds": ([1] * 4, [3], 500, 3),
        "4 arms, lead 3, 5 seeds": ([1] * 4, [5], 500, 3),
        "4 arms, lead 5, 5 seeds": ([1] * 4, [5], 500, 5),
        "2 arms, lead 3, 5 seeds": ([1] * 2, [5], 500, 3),
        "2 arms, lead 3, 8 seeds": ([1] * 2, [8], 500, 3),
        "4 arms, no lead": ([1] * 4, [3], 2000, 0),
        "4 arms, one 4 times as noisy": ([4, 1, 1, 1], [3], 4000, 0),
        "6 arms, one 4 times as noisy": ([4, *[1] * 5], [3], 2000, 0),
        "12 arms": ([1] * 12, [3], 2000, 0),
        "38 arms": ([1] * 38, [3], 800, 0),
        "12 arms, 3 to 10 seeds": ([1] * 12, growing, 600, 0),
        "2 arms, 3 to 10 seeds": ([1] * 2, growing, 1500, 0),
        "4 arms, 3 to 10 seeds": ([1] * 4, growing, 1000, 0),
        "4 arms, one 4 times as noisy, 3 to 10 seeds": ([4, 1, 1, 1], growing, 1500, 0),
    }
    for seed, (name, (deviations, looks, trials, lead)) in enumerate(studies.items(), 200):
        print_rate(name, over_looks(deviations, looks, trials, lead, seed), trials)

    for name, grid in (("peaked", PEAKED), ("shallow", SHALLOW)):
        means = [grid - 5, grid, grid, grid]
        share = rate(means, 3, 1000, wanted=lambda contest: beats(contest) == 3)
        print_rate(f"4 {name} grids, lead 5, 3 seeds", share, 1000)
    designs = {
        "4 peaked grids, no lead": ([PEAKED] * 4, None),
        "a flat grid against 3 peaked": ([np.zeros(5), *[PEAKED] * 3], None),
        "3 arms, with a target": (identical(3), 1000),
    }
    for name, (means, horizon) in designs.items():
        print_rate(name, rate(means, 3, 1000, horizon), 1000)


if __name__ == "__main__":
    main()
