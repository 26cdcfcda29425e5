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


def make_killed_run(*arguments):
    died = subprocess.run([sys.executable, __file__, "die", *arguments])
    assert died.returncode == -signal.SIGKILL


def make_unfinished_sweep():
    """Its first seed has ended. Of its second, one run was killed and the other never began."""
    shutil.copytree("sweep", "unfinished-sweep")
    for arm in ("muon", "adamw"):
        shutil.rmtree(f"unfinished-sweep/{arm}/seed-2")
        os.unlink(f"unfinished-sweep/{arm}/seed-2.log")
    make_killed_run("study.toml", "unfinished-sweep/muon/seed-2", "muon")


def make_runs():
    table = tomllib.loads(Path("tiny.toml").read_text())
    rgcore.run(table, "complete")
    rgcore.run(table, "stopped", {"train.max_steps": 8})
    rgcore.run(table | {"interventions": [SCT]}, "sct", {"train.max_steps": 8})
    rgcore.run(table | {"train": {"max_steps": 5, "batch_size": 64}}, "no-horizon")
    make_killed_run("tiny.toml", "killed")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with rgcore.Recorder(model, "recording", every=2) as recorder:
        for step in range(1, 5):
            optimizer.zero_grad()
            (loss := model(torch.randn(64, 20)).square().mean()).backward()
            optimizer.step()
            recorder.step(loss=loss)
            torch.save(model.state_dict(), f"step-{step}.pt")
    rgcore.inspect(*sorted(Path().glob("step-*.pt")), out="inspection")

    arms = {"muon": {}, "adamw": {"optimizer": "adamw"}}
    Path("study.toml").write_text(tomli_w.dumps(table | {"sweep": {"seeds": [1, 2], "arms": arms}}))
    for arguments in ("sweep study.toml --out sweep", "compare sweep --out comparison"):
        subprocess.run([sys.executable, "-m", "rgcore", *arguments.split()], check=True)
    make_unfinished_sweep()


if __name__ == "__main__":
    if sys.argv[1:2] == ["die"]:
        die_in_step_eleven(*sys.argv[2:])
    else:
        make_runs()
