"""Makes a tiny run of each kind, from the tiny.toml in the cwd. Release 0.2.0 runs this."""

import os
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


def die_in_step_eleven():
    clip, calls = nn.utils.clip_grads_with_norm_, iter(range(10))

    def clip_or_die(*arguments, **options):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return clip(*arguments, **options)

    nn.utils.clip_grads_with_norm_ = clip_or_die
    rgcore.run("tiny.toml", "killed")


def make_runs():
    table = tomllib.loads(Path("tiny.toml").read_text())
    rgcore.run(table, "complete")
    rgcore.run(table, "stopped", {"train.max_steps": 8})
    rgcore.run(table | {"interventions": [SCT]}, "sct", {"train.max_steps": 8})
    rgcore.run(table | {"train": {"max_steps": 5, "batch_size": 64}}, "no-horizon")
    assert subprocess.run([sys.executable, __file__, "die"]).returncode == -signal.SIGKILL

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


if __name__ == "__main__":
    die_in_step_eleven() if "die" in sys.argv else make_runs()
