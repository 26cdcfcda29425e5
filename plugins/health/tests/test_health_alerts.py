"""From a rule's symptoms to alerts: triage, on_alert, restarts, trackers and the store's size."""

import math
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import torch
from support import train_toy
from torch import nn

import rgcore
from rg_health import log
from rg_health.tables import replay
from rg_health.triage import QUIET_READINGS, Triage

CHEAP = {"capture": "none", "nulls": [], "spectra": ["weight-esd"], "every": 1000}


class Scripted(rgcore.Rule):
    """Finds fault with some layers at some steps."""

    def __init__(self, steps, *layers, order=50, follows=()):
        self.steps = steps
        self.layers = layers
        self.order = order
        self.follows = follows

    def check(self, reading):
        if reading.step not in self.steps:
            return
        for severity, layer in enumerate(self.layers):
            yield rgcore.Symptom(
                where=layer, since=2, finding=f"{layer} is hot", advice="cool it", severity=severity
            )


def alerts_of(steps, **rules):
    triage = Triage(rules)
    return [alert for step in range(steps) for alert in triage.judge(rgcore.Reading(step=step))]


def test_a_lasting_fault_in_many_layers_gives_one_alert_until_it_has_passed():
    relapse = 10 + QUIET_READINGS
    first, second = alerts_of(99, heat=Scripted([3, 4, 9, relapse], "h.0.up", "h.1.up", "h.2.up"))
    assert (first.step, first.since, first.kind, first.where) == (3, 2, "heat", "h.2.up")
    assert first.message == (
        "At step 3, h.2.up is hot. This also affects 2 other layers. The last good step was 2. "
        "The usual remedy is to cool it."
    )
    assert second.step == relapse


def test_an_effect_gives_no_alert_and_another_cause_does():
    alerts = alerts_of(
        9,
        cause=Scripted(range(3, 9), "h.1.up", order=1),
        same_block=Scripted(range(3, 9), "h.1.down"),
        effect=Scripted(range(4, 9), "h.2.up", follows=("cause",)),
        whole_job=Scripted(range(5, 9), ""),
        unrelated=Scripted(range(6, 9), "h.11.up"),
    )
    assert [alert.kind for alert in alerts] == ["cause", "unrelated"]


def test_an_old_fault_does_not_hide_new_trouble_in_the_whole_job():
    alerts = alerts_of(300, frozen=Scripted(range(300), "h.1.up"), spike=Scripted([50, 200], ""))
    assert [(alert.kind, alert.step) for alert in alerts] == [("frozen", 0), ("spike", 200)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12), nn.Linear(12, 12))


def train(recorder, model, steps, nan_at=None):
    """The first layer is missing from the optimizer."""
    optimizer = torch.optim.SGD(model[2:].parameters(), lr=0.01)
    for step in steps:
        batch = torch.randn(32, 12, generator=torch.Generator().manual_seed(step))
        if step == nan_at:
            model[2].weight.data[0, 0] = math.nan
        model.zero_grad()
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        recorder.step(step=step, loss=loss)


def test_an_alert_reaches_the_job_the_terminal_the_folder_and_tensorboard(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    heard = []
    model = network()
    options = CHEAP | {"on_alert": heard.append, "trackers": ["tensorboard"]}
    with rgcore.Recorder(model, "run", **options) as recorder:
        train(recorder, model, range(1, 101))

    (alert,) = heard
    run = rgcore.open_run("run")
    assert (alert.kind, alert.where) == ("not-training", "0.weight")
    assert run.rows("alerts") == [attrs.asdict(alert)]
    assert replay(run) == [alert]
    assert capsys.readouterr().err.count(f"Alert: {alert.message}") == 1
    assert Path("run/alerts.csv").read_text().startswith("step,since,kind,where,message\n")
    assert sorted(set(run.fits.step)) == [0, alert.step, 100]

    events = EventAccumulator("run").Reload()
    norms = run.health[run.health.matrix == "2.weight"].norm
    assert [each.value for each in events.Scalars("health.norm/2.weight")] == pytest.approx(norms)
    (text,) = events.Tensors("alerts/not-training/text")
    assert text.tensor_proto.string_val[0].decode().strip() == alert.message


@pytest.mark.parametrize(
    ("figure", "kind"), [("loss", "loss-spike"), ("grad_norm", "gradient-spike")]
)
def test_a_figure_logged_after_its_reading_does_not_delay_the_last_good_step(figure, kind):
    """The Trainer of transformers logs in this order."""
    heard = []
    with rgcore.Recorder(network(), "run", **CHEAP, on_alert=heard.append) as recorder:
        for step in range(1, 121):
            recorder.step()
            if step % 10 == 0:
                recorder.log(**{figure: 1.0 if step <= 100 else 50.0})

    assert [(alert.kind, alert.step, alert.since) for alert in heard] == [(kind, 120, 100)]
    assert replay(rgcore.open_run("run")) == heard


def test_the_page_marks_an_alert_and_says_why_its_sample_has_no_update():
    model = network()
    options = CHEAP | {"spectra": ["weight-esd", "update-esd"], "last_step": 100}
    with rgcore.Recorder(model, "run", **options) as recorder:
        train(recorder, model, range(1, 101))

    run = rgcore.open_run("run")
    (alert,) = run.rows("alerts")
    (gap,) = [row for row in run.rows("events") if row["event"] == "no-earlier-step"]
    assert gap["step"] == alert["step"]
    assert "at an alert" in gap["message"]

    page = Path("run/report.html").read_text("utf-8")
    assert page.count('<strong class="alert">') == 1
    assert "analysis seed" in page  # the job's own seed is unknown to rg


def test_a_restart_repeats_no_alert_and_no_reading():
    heard = []
    model = network()
    for first, last in ((1, 60), (61, 100)):
        options = CHEAP | {"resume": True, "on_alert": heard.append}
        with rgcore.Recorder(model, "run", **options) as recorder:
            train(recorder, model, range(first, last + 1))
    health = rgcore.open_run("run").health
    assert [alert.step <= 60 for alert in heard] == [True]
    assert list(health[health.kind == "job"].step) == [0, 1, *range(10, 101, 10)]


def test_the_job_can_stop_itself_from_on_alert():
    def stop(alert):
        raise RuntimeError(alert.kind)

    model = network()
    recorder = rgcore.Recorder(model, "run", on_alert=stop, **CHEAP)
    with pytest.raises(RuntimeError, match="non-finite"), recorder:
        train(recorder, model, range(1, 99), nan_at=4)
    (alert,) = rgcore.open_run("run").rows("alerts")
    assert (alert["step"], alert["where"]) == (10, "2.weight")
    assert alert["since"] < 4


def test_a_long_run_stores_as_many_readings_for_each_doubling(monkeypatch):
    monkeypatch.setattr(log, "ROWS_IN_FULL", 64)  # which is 16 readings here
    model = network()
    with rgcore.Recorder(model, "run", watch=1, **CHEAP) as recorder:
        for _ in range(128):
            recorder.step()
    steps = sorted(set(rgcore.open_run("run").health.step))
    assert steps == [*range(16), *range(16, 32, 2), *range(32, 64, 4), *range(64, 129, 8)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"watch": -1}, "every"),
        ({"watch": "often"}, "every"),
        ({"watch": {"ignore": ["dead-unit"]}}, "dead-units"),
        ({"on_alert": "stop"}, "must be a function"),
        ({"on_alert": print, "watch": 0}, "never be called"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(rgcore.InputError, match=words):
        rgcore.Recorder(network(), "run", **CHEAP | options)
    assert not Path("run").exists()


def test_rg_run_is_watched_alike_after_a_resume_and_keeps_its_bits():
    settings = {"watch.every": 4, "train.eval_every": 3}
    whole = train_toy("whole", settings)
    train_toy("parts", settings | {"train.max_steps": 6})
    resumed = train_toy("parts", settings, resume=True)
    unwatched = train_toy("unwatched", settings | {"watch.every": 0})

    assert sorted(set(whole.health.step)) == [0, 1, 4, 8, 12]
    assert resumed.rows("health") == whole.rows("health")
    assert unwatched.health.empty
    torch.testing.assert_close(whole.weights(), unwatched.weights(), rtol=0, atol=0)


def test_a_run_that_diverges_has_an_alert():
    run = train_toy("run", {"optimizer": {"use": "sgd", "lr": 1e30}, "train.clip_norm": 0})
    assert run.status == "diverged"
    assert list(run.alerts.kind)[-1] == "non-finite"


@pytest.mark.slow
def test_two_ranks_hear_and_record_what_one_process_does(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.modules["support"].__file__).parent))
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    record_as_rank(network(), "one", rank=0)
    alone = rgcore.open_run("one")
    for out in ("ddp", "fsdp"):
        for rank in range(2):
            assert Path(f"{out}-{rank}.txt").read_text() == alone.alerts.message.item()
        for figure in ("spectral_norm", "grad_norm", "update_ratio"):
            values = rgcore.open_run(out).health[figure].tolist()
            assert values == pytest.approx(alone.health[figure].tolist(), rel=1e-4, nan_ok=True)


class Sliceable(nn.parallel.DistributedDataParallel):
    def __getitem__(self, index):
        return self.module[index]


def record_as_rank(model, out, rank):
    note = Path(f"{out}-{rank}.txt")
    options = CHEAP | {"on_alert": lambda alert: note.write_text(alert.message)}
    with rgcore.Recorder(model, out, **options) as recorder:
        train(recorder, model, range(1, 61))
    assert recorder.error is None


def run_one_rank(rank):
    from torch.distributed.fsdp import fully_shard

    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    record_as_rank(Sliceable(network()), "ddp", rank)
    model = network()
    for layer in (model[0], model[2], model[3]):
        fully_shard(layer)
    record_as_rank(model, "fsdp", rank)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_one_rank(int(sys.argv[1]))
