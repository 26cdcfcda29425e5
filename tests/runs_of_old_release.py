"""Makes a tiny run of each kind, from the tiny.toml in the cwd. Release 0.3.0 runs this."""

import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import tomli_w
import torch
from torch import nn

import rgcore

SCT = {"use": "sct", "rank": 6, "retraction": "newton-schulz"}


def die_in_step_eleven(spec, out, arm=None):
    clip, calls = nn.utils.clip_grads_with_norm_, iter(range(10))

    def clip_or_die(*arguments, **options):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return clip(*arguments, **options)

    nn.utils.clip_grads_with_norm_ = clip_or_die
    rgcore.run(spec, out, {"seed": 2} if arm else {}, arm=arm)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 16))


def train_one_step(model, step):
    batch = torch.randn(64, 20, generator=torch.Generator().manual_seed(step))
    model.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return loss


def record_and_die_after_step_seven():
    model = small_model()
    with rgcore.Recorder(model, "killed-recording", every=2, resume=True) as recorder:
        for step in range(1, 8):
            recorder.step(step=step, loss=train_one_step(model, step))
            torch.save(model.state_dict(), f"job-{step}.pt")
        os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(*arguments):
    died = subprocess.run([sys.executable, __file__, *arguments])
    assert died.returncode == -signal.SIGKILL


def make_unfinished_sweep():
    """Its first seed has ended. Of its second, one run was killed and the other never began."""
    shutil.copytree("sweep", "unfinished-sweep")
    for arm in ("muon", "adamw"):
        shutil.rmtree(f"unfinished-sweep/{arm}/seed-2")
        os.unlink(f"unfinished-sweep/{arm}/seed-2.log")
    run_until_killed("train", "study.toml", "unfinished-sweep/muon/seed-2", "muon")


def make_runs():
    table = tomllib.loads(Path("tiny.toml").read_text())
    rgcore.run(table, "complete")
    rgcore.run(table, "stopped", {"train.max_steps": 8})
    rgcore.run(table | {"interventions": [SCT]}, "sct", {"train.max_steps": 8})
    rgcore.run(table | {"train": {"max_steps": 5, "batch_size": 64}}, "no-horizon")
    run_until_killed("train", "tiny.toml", "killed")
    run_until_killed("record")

    model = small_model()
    with rgcore.Recorder(model, "recording", every=2) as recorder:
        for step in range(1, 5):
            recorder.step(loss=train_one_step(model, step))
            torch.save(model.state_dict(), f"step-{step}.pt")
    rgcore.inspect(*sorted(Path().glob("step-*.pt")), out="inspection")

    arms = {"muon": {}, "adamw": {"optimizer": "adamw"}}
    Path("study.toml").write_text(tomli_w.dumps(table | {"sweep": {"seeds": [1, 2], "arms": arms}}))
    for arguments in ("sweep study.toml --out sweep", "compare sweep --out comparison"):
        subprocess.run([sys.executable, "-m", "rgcore", *arguments.split()], check=True)
    make_unfinished_sweep()


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        die_in_step_eleven(*sys.argv[2:])
    elif sys.argv[1:2] == ["record"]:
        record_and_die_after_step_seven()
    else:
        make_runs()
