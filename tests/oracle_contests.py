"""What tuned.csv, winners.csv and target.csv should hold, for grids over the rate alone."""

import itertools

import numpy as np
from oracle_summaries import correct, interval, present, t_test
from scipy import stats

CLOCKS = ("steps", "seconds")


def _named(column, values):
    found = interval(values) if len(values) else dict.fromkeys(("mean", "low", "high")) | {"n": 0}
    return {column if key == "mean" else f"{column}_{key}": x for key, x in found.items()}


def _arrival(run, target):
    """Whether it reached the target; and for each clock, the estimate, its limits and their gap.

    A run that never reached it has the time at which it ended.
    """
    losses = present(run["metrics"], "val_loss")
    steps = present(run["metrics"], "step")
    clocks = {"steps": steps, "seconds": present(run["timing"], "seconds")}
    under = [at for at, loss in enumerate(losses) if loss <= target]
    found = {"reached": bool(under)}
    for clock, times in clocks.items():
        if not under:
            found[clock] = np.array([times[-1], times[-1], times[-1], 0])
            continue
        ends = [under[0], under[0] - 1]
        step = np.interp(target, np.take(losses, ends), np.take(steps, ends))
        earliest = steps[ends[1]] + 1
        limits = np.interp([max(step, earliest), earliest, steps[ends[0]]], steps, times)
        found[clock] = np.array([*limits, times[ends[0]] - times[ends[1]]])
    return found


def _between(estimates, lows, highs, least_variance):
    """From the lower end of the lower limits' interval to the upper end of the upper limits'."""
    count = len(estimates)
    low, high = (
        stats.t(count - 1, np.mean(x), np.sqrt(max(np.var(x, ddof=1), least_variance) / count))
        for x in (lows, highs)
    )
    p = 1
    if np.mean(lows) > 0:
        p = 2 * low.cdf(0)
    if np.mean(highs) < 0:
        p = 2 * high.sf(0)
    ends = {"low": low.ppf(0.025), "high": high.ppf(0.975)}
    return {"mean": np.mean(estimates), "n": count, "p": p} | ends


def _race(ours, theirs, clock):
    """The test of the log of our time over theirs, from the arrivals of matched runs."""
    estimate, low, high, gap = np.transpose([run[clock] for run in ours])
    its_estimate, its_low, its_high, its_gap = np.transpose([run[clock] for run in theirs])
    rounding = np.mean((gap / high) ** 2 + (its_gap / its_high) ** 2) / 12
    logs = np.log([estimate / its_estimate, low / its_high, high / its_low])
    return _between(*logs, rounding + 1e-30)


class Oracle:
    """From {family: {arm: (its rate, {seed: a run's tables})}}."""

    def __init__(self, families, target):
        self.families, self.target = families, target
        self.runs = {arm: runs for own in families.values() for arm, (_, runs) in own.items()}
        self.losses = {
            arm: {s: min(present(run["metrics"], "val_loss")) for s, run in runs.items()}
            for arm, runs in self.runs.items()
            if not any(run.get("diverged") for run in runs.values())
        }
        self.arms = {name: [a for a in own if a in self.losses] for name, own in families.items()}

    def choose(self, arms, without=None, metric="val_loss"):
        """None if no seed is left to choose on."""
        seeds = set.intersection(*(set(self.losses[arm]) for arm in arms)) - {without}
        if len(arms) > 1 and not seeds:
            return None
        if metric == "val_loss":
            return min(arms, key=lambda arm: sum(self.losses[arm][seed] for seed in seeds))

        def lateness(arm):
            runs = [_arrival(self.runs[arm][seed], self.target) for seed in seeds]
            return -sum(present(runs, "reached")), np.prod([run[metric][0] for run in runs])

        return min(arms, key=lateness)

    def differences(self, one, other):
        return [
            x - self.losses[other][s]
            for s, x in self.losses[one].items()
            if s in self.losses[other]
        ]

    def tuned(self):
        tests = [
            {"pair": pair} | t_test(self.differences(*pair))
            for arms in self.arms.values()
            for pair in itertools.combinations(arms, 2)
        ]
        correct(tests)
        for family, own in self.families.items():
            best = self.choose(arms := self.arms[family])
            rate, rates = own[best][0], [rate for rate, _ in own.values()]
            end = {min(rates): "lowest", max(rates): "highest"}.get(rate) if len(own) > 1 else None
            runs = [run for _, runs in own.values() for run in runs.values()]
            chosen = {seed: self.choose(arms, seed) for seed in self.losses[best]}
            rival = None
            if len(arms) > 1:
                shared = set.intersection(*(set(self.losses[arm]) for arm in arms))
                order = sorted(arms, key=lambda arm: sum(self.losses[arm][s] for s in shared))
                (rival,) = (test for test in tests if set(test["pair"]) == set(order[:2]))
            yield (
                {"family": family, "arm": best, "at_edge": bool(end), "lr": rate}
                | {"edge": end and f"optimizer.lr = {rate} is the {end} tried"}
                | {"tried": len(own), "runs": len(runs)}
                | {"diverged": sum(bool(run.get("diverged")) for run in runs)}
                | _named("loss", list(self.losses[best].values()))
                | _named("held_out_loss", [self.losses[arm][s] for s, arm in chosen.items() if arm])
                | {"rival": rival and (set(rival["pair"]) - {best}).pop()}
                | {"p_holm": rival and rival["p_holm"]}
            )

    def shared(self, test, pair, seeds, held_out):
        """The test again, with the variance of all the entrants, which must be alike in noise."""
        seeds_of = {name: set(self.losses[self.choose(x)]) for name, x in self.entrants.items()}
        entrants = [x for name, x in self.entrants.items() if seeds_of[name] >= set(seeds)]
        most = max(len(a & b) for a, b in itertools.combinations(seeds_of.values(), 2))
        if not 3 <= len(entrants) <= 6 or len(seeds) < max(2, most):
            return test
        losses = np.array(
            [
                [self.losses[self.choose(arms, s if held_out else None)][s] for s in seeds]
                for arms in entrants
            ]
        )
        count = len(entrants)
        variances = np.var(losses[:, None] - losses[None], axis=2, ddof=1)
        if test["p"] is None or np.sum(variances < 1e-20) > count:
            return test
        residuals = losses - losses.mean(0) - losses.mean(1, keepdims=True) + losses.mean()
        degrees = (count - 1) * (len(seeds) - 1)
        own = [variances[entrants.index(arms)].sum() / (count - 1) for arms in pair]
        variance = max(2 * np.sum(residuals**2) / degrees, *own)
        mean = stats.t(degrees, test["mean"], np.sqrt(variance / len(seeds)))
        low, high = mean.interval(0.95)
        p = 2 * min(mean.cdf(0), mean.sf(0))
        return test | {"low": low, "high": high, "p": p, "pooled_arms": count}

    def test(self, ours, theirs, seeds, metric):
        """Of each side's arm for each seed. Also, by side, whether a run fell short."""
        sides = [list(zip(arms, seeds, strict=True)) for arms in (ours, theirs)]
        if metric == "val_loss":
            losses = [[self.losses[arm][seed] for arm, seed in side] for side in sides]
            return t_test(list(np.subtract(*losses))), [False, False]
        runs = [[_arrival(self.runs[a][s], self.target) for a, s in side] for side in sides]
        return _race(*runs, metric), [not all(present(side, "reached")) for side in runs]

    def match(self, ours, theirs, metric):
        arm, other = (self.choose(arms, metric=metric) for arms in (ours, theirs))
        seeds = [seed for seed in self.losses[arm] if seed in self.losses[other]]
        test, short = self.test([arm] * len(seeds), [other] * len(seeds), seeds, metric)
        held_out = ([self.choose(arms, s, metric) for s in seeds] for arms in (ours, theirs))
        check, held_out_short = self.test(*held_out, seeds, metric)
        test["pooled_arms"] = 2
        if metric == "val_loss":
            test = self.shared(test, (ours, theirs), seeds, held_out=False)
            check = self.shared(check, (ours, theirs), seeds, held_out=True)
        ahead = int(test["mean"] >= 0)
        budget = max(1, (len(ours) / len(theirs)) ** (1 - 2 * ahead))
        p = test["p"] and min(1, test["p"] * budget)
        if p is not None and check["p"] >= 0.05:
            p = max(p, check["p"])
        fell_short = short[ahead] or held_out_short[ahead]
        if p is not None and (fell_short or check["mean"] * test["mean"] <= 0):
            p = 1
        bounds = [[None, "at least"], ["at most", "unknown"]]
        return test | {
            "arm": arm,
            "versus_arm": other,
            "metric": metric,
            "bound": bounds[short[0]][short[1]],
            "held_out_mean": check["mean"],
            "held_out_p": check["p"],
            "budget_ratio": budget,
            "p_chosen": p,
        }

    def winners(self):
        entrants = self.arms if len(self.arms) > 1 else {arm: [arm] for arm in self.losses}
        self.entrants = entrants
        means = {k: np.mean([*self.losses[self.choose(x)].values()]) for k, x in entrants.items()}
        questions = [
            [
                {"family": one, "versus": other}
                | self.match(entrants[one], entrants[other], metric)
                for one, other in itertools.combinations(sorted(entrants, key=means.get), 2)
            ]
            for metric in ("val_loss", *(CLOCKS if self.target else ()))
        ]
        correct(every := [dict(row) for rows in questions for row in rows], "p_chosen")
        for rows in questions:
            correct(rows, "p_chosen", floor=min(present(every, "p_holm"), default=0))
            for row in rows:
                row["level"] = _level(row["n"])
                if row["p_holm"] is not None and row["p_holm"] >= row["level"]:
                    row["reading"] = "no detectable difference"
                row["more_seeds"] = _more_seeds(row, len(rows))
        return questions[0] + [_speedup(row) for rows in questions[1:] for row in rows]


def _level(seeds):
    return 0.035 if seeds == 3 else min(0.003, 0.03 / seeds)


def _more_seeds(row, matches):
    """The fewest at which the expected t passes the critical one with a chance of 80%."""
    if row["metric"] != "val_loss" or row["reading"] != "no detectable difference":
        return None
    others = row["pooled_arms"] - 1
    error = (row["high"] - row["mean"]) / stats.t.ppf(0.975, others * (row["n"] - 1))
    for seeds in range(row["n"] + 1, 101):
        t = stats.t(others * (seeds - 1))
        critical = t.isf(_level(seeds) / matches / row["budget_ratio"] / 2)
        if error and t.cdf(abs(row["mean"]) / error * np.sqrt(seeds / row["n"]) - critical) >= 0.8:
            return seeds - row["n"]
    return None


def _speedup(row):
    ends = {"mean": "mean", "low": "high", "high": "low", "held_out_mean": "held_out_mean"}
    row = row | {key: np.exp(-row[source]) for key, source in ends.items()}
    row["reading"] = row["reading"].replace("lower", "sooner").replace("higher", "later")
    blank = {"at least": ["high"], "at most": ["low"], "unknown": [*ends, "p", "held_out_p"]}
    return row | {"metric": row["metric"] + "_speedup"} | dict.fromkeys(blank.get(row["bound"], []))


def contest(families, target=None):
    """With a target, "runs" has the further columns of runs.csv, by arm and seed."""
    oracle = Oracle(families, target)
    tables = {"tuned": list(oracle.tuned()), "winners": oracle.winners()}
    if target is None:
        return tables
    tables |= {"target": [], "runs": {}}
    for arm, runs in oracle.runs.items():
        arrivals = {seed: _arrival(run, target) for seed, run in runs.items()}
        reached = sum(present(arrivals.values(), "reached"))
        row = {"arm": arm, "target": target, "runs": len(runs), "reached": reached}
        for clock in CLOCKS:
            ends = [None, None, None]
            if reached == len(runs):
                *times, gaps = np.transpose(present(arrivals.values(), clock))
                found = _between(*times, np.mean(gaps**2) / 12)
                ends = [found["mean"], max(0, found["low"]), found["high"]]
            row |= dict(zip((clock, f"{clock}_low", f"{clock}_high"), ends, strict=True))
        tables["target"].append(row)
        for seed, found in arrivals.items():
            cells = {clock: found[clock][0] for clock in CLOCKS}
            cells |= {"earliest": found["steps"][1], "seen_at": found["steps"][2]}
            cells = cells if found["reached"] else dict.fromkeys(cells)
            cells["reached"] = found["reached"]
            tables["runs"][arm, seed] = {f"target_{key}": x for key, x in cells.items()}
    return tables
