"""What tuned.csv, winners.csv and target.csv should hold, for grids over the rate alone."""

import itertools

import numpy as np
from oracle_summaries import correct, interval, present, t_test

CLOCKS = ("steps", "seconds")


def _named(column, values):
    found = interval(values) if len(values) else dict.fromkeys(("mean", "low", "high")) | {"n": 0}
    return {column if key == "mean" else f"{column}_{key}": x for key, x in found.items()}


def _arrival(run, target):
    """Whether it reached the target, and when; or else when it ended."""
    losses, steps = (present(run["metrics"], key) for key in ("val_loss", "step"))
    seconds = present(run["timing"], "seconds")
    under = [at for at, loss in enumerate(losses) if loss <= target]
    if not under:
        return {"reached": False, "steps": steps[-1], "seconds": seconds[-1], "seen_at": None}
    ends = [under[0], under[0] - 1]
    step = np.interp(target, np.take(losses, ends), np.take(steps, ends))
    times = {"steps": step, "seconds": np.interp(step, steps, seconds)}
    return {"reached": True, "seen_at": steps[under[0]]} | times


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

    def choose(self, arms, without=None):
        """None if no seed is left to choose on."""
        seeds = set.intersection(*(set(self.losses[arm]) for arm in arms)) - {without}
        if len(arms) > 1 and not seeds:
            return None
        return min(arms, key=lambda arm: sum(self.losses[arm][seed] for seed in seeds))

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
            rivals = [test for test in tests if best in test["pair"]]
            rival = max(rivals, key=lambda t: 2 if t["p"] is None else t["p"], default=None)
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

    def score(self, arm, seed, metric):
        """Less is better. Also whether the run fell short of the target."""
        if metric == "val_loss":
            return self.losses[arm][seed], False
        arrival = _arrival(self.runs[arm][seed], self.target)
        return np.log(arrival[metric]), not arrival["reached"]

    def match(self, ours, theirs, metric):
        arm, other = self.choose(ours), self.choose(theirs)
        seeds = [seed for seed in self.losses[arm] if seed in self.losses[other]]
        plain, held_out = (
            np.array(
                [
                    [self.score(self.choose(arms, s if apart else None), s, metric) for s in seeds]
                    for arms in (ours, theirs)
                ]
            )  # [side, seed, (score, fell short)]
            for apart in (False, True)
        )
        test, check = (t_test(list(x[0, :, 0] - x[1, :, 0])) for x in (plain, held_out))
        ahead = int(test["mean"] >= 0)
        budget = max(1, (len(ours) / len(theirs)) ** (1 - 2 * ahead))
        p = test["p"] and min(1, test["p"] * budget)
        if p is not None and check["p"] >= 0.05:
            p = max(p, check["p"])
        fell_short = plain[ahead, :, 1].any() or held_out[ahead, :, 1].any()
        if p is not None and (fell_short or check["mean"] * test["mean"] <= 0):
            p = 1
        bounds = [[None, "at least"], ["at most", "unknown"]]
        return test | {
            "arm": arm,
            "versus_arm": other,
            "metric": metric,
            "bound": bounds[int(plain[0, :, 1].any())][int(plain[1, :, 1].any())],
            "held_out_mean": check["mean"],
            "held_out_p": check["p"],
            "budget_ratio": budget,
            "p_chosen": p,
        }

    def winners(self):
        entrants = self.arms if len(self.arms) > 1 else {arm: [arm] for arm in self.losses}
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
        return questions[0] + [_speedup(row) for rows in questions[1:] for row in rows]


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
            row |= _named(clock, present(arrivals.values(), clock) if reached == len(runs) else [])
            del row[f"{clock}_n"]
        tables["target"].append(row)
        for seed, found in arrivals.items():
            found = found if found["reached"] else found | dict.fromkeys(CLOCKS)
            tables["runs"][arm, seed] = {f"target_{key}": x for key, x in found.items()}
    return tables
