"""What the host sends to any tracker, and that none can harm a run."""

import attrs
import pytest
import torch
from kills import fingerprint
from support import gaussian, plugin, refusal, rg, rg_json, train_toy

import rgcore
from rgcore.testing import ContractError, check

TRACKED = {"trackers": ["mine"], "train.eval_every": 2, "analysis.nulls": []}
ALPHA = "weight-esd.alpha/fc2.weight"


class Memory(rgcore.Tracker):
    def __init__(self, fails_in=None):
        self.rows, self.calls, self.fails_in = {"metrics": [], "fits": []}, [], fails_in

    def called(self, name):
        self.calls.append(name)
        if name == self.fails_in:
            raise ConnectionError("no route")

    def open(self, folder, spec, claim):
        self.called("open")

    def rewind(self, kept):
        self.called("rewind")
        self.rows = {x: [row for row in self.rows[x] if row[0] <= kept[x]] for x in kept}
        return {table: rows[-1][0] if rows else -1 for table, rows in self.rows.items()}

    def add(self, table, step, values):
        self.called("add")
        self.rows[table].append((step, values))

    def flush(self):
        self.called("flush")

    def close(self, status):
        self.status = status
        self.called("close")

    def assert_holds(self, run):
        for table, name, wanted in (
            ("metrics", "val_loss", run.metrics.set_index("step").val_loss),
            ("fits", ALPHA, run.fits.set_index("step").alpha),
        ):
            assert [(step, row[name]) for step, row in self.rows[table]] == list(wanted.items())


def train(tracker, changes=None, out="run", **choices):
    return train_toy(out, TRACKED | (changes or {}), plugin(tracker={"mine": tracker}), **choices)


def test_a_tracker_follows_a_resume_and_its_other_analysis():
    tracker = Memory()
    tracker.assert_holds(train(tracker, {"train.max_steps": 5, "capture.every": 1}))
    run = train(tracker, {"analysis.every": 3, "capture.every": 1}, resume=True)
    assert list(run.fits.step) == [0, 3, 6, 9, 12] and tracker.status == "complete"
    tracker.assert_holds(run)
    assert tracker.rows["fits"][-1][1]["weight-esd.erg_gap/fc2.weight"] == run.fits.erg_gap.iloc[-1]


def test_one_that_a_resume_adds_gets_the_whole_run_which_is_pooled_with_others():
    train(None, {"trackers": [], "train.max_steps": 6}, "runs/a")
    run = train(tracker := Memory(), out="runs/a", resume=True)
    tracker.assert_holds(run)
    train(None, {"trackers": [], "seed": 2}, "runs/b")
    assert len({row["arm"] for row in rg_json("compare", "runs")["runs"]}) == 1


def test_a_rehearsal_another_analysis_and_a_reader_start_none():
    train(None, {"trackers": []})
    run = train(tracker := Memory(), overwrite=True)
    train(tracker, {"analysis.drop_largest": 1}, resume=True)
    rg("analyze", "run")  # where the plugin is not even known
    rg("report", "run")
    assert tracker.calls.count("open") == 1
    tracker.assert_holds(run)


@pytest.mark.parametrize("call", ["build", "open", "rewind", "add", "flush", "close"])
def test_a_failure_costs_one_warning(call, capsys):
    failing, sound = Memory(call), Memory()
    config = attrs.make_class(
        "Config", [], class_body={"build": lambda _: failing.called("build") or failing}
    )
    extra = plugin(tracker={"failing": config, "sound": sound})
    run = train_toy("run", TRACKED | {"trackers": ["failing", "sound"], "train.steps": 4}, extra)
    said = capsys.readouterr().err
    assert run.status == "complete" and said.count("Warning") == said.count("no route") == 1
    assert failing.calls.count(call) == 1
    sound.assert_holds(run)
    if call == "add":
        train(None, {"trackers": [], "train.steps": 4}, "untracked")
        assert fingerprint("run") == fingerprint("untracked")


def test_it_is_told_that_the_run_failed():
    class Breaks(rgcore.Intervention):
        def after_step(self, step):
            raise ValueError("broken")

    extra = plugin(tracker={"mine": (tracker := Memory())}, intervention={"breaks": Breaks()})
    with pytest.raises(Exception, match="broken"):
        train_toy("run", TRACKED | {"interventions": ["breaks"]}, extra)
    assert tracker.status == "failed"


def test_rg_inspect_takes_trackers(tmp_path):
    torch.save({"w": gaussian(20, 30)}, "model.pt")
    assert "needs --out" in refusal("inspect", "model.pt", "--tracker", "tensorboard")
    assert "tensorboard" in refusal("inspect", "model.pt", "--tracker", "tensorbord", "--out", "a")
    rg("inspect", "model.pt", "--null", "none", "--tracker", "tensorboard", "--out", "run")
    (events,) = tmp_path.glob("run/*tfevents*")
    assert b"weight-esd.alpha/w" in events.read_bytes()


def test_the_suite_can_fail():
    class Forgetful(Memory):
        def rewind(self, kept):
            return dict.fromkeys(kept, -1)

    class Greedy(Memory):
        def flush(self):
            torch.rand(1)

    def checked(tracker):
        def read(folder):
            rows = [row for table in tracker.rows.values() for row in table]
            return [(name, step, x) for step, values in rows for name, x in values.items()]

        config = attrs.make_class("Config", [], class_body={"build": lambda _: tracker})
        check("tracker", config(), read=read)

    checked(Memory())
    for tracker, cause in ((Forgetful(), "lost or doubled"), (Greedy(), "generator")):
        with pytest.raises(ContractError, match=cause):
            checked(tracker)
