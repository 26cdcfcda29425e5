"""A sweep with any losses, at little cost: copies of one toy run, with their records rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from support import train_toy

import rgcore
from rg_studies.sweep.folder import SweepFolder
from rgcore.base.journal import Journal

SEEDS = (1, 2, 3)
FIRST_LOSS, STEPS = 3.0, 12


def rewrite(file, change):
    rows = [change(row) for row in Journal(file)]
    file.unlink()
    Journal(file).append(*rows)


def make_sweep(final_losses, seeds=SEEDS, eval_every=3, **settings):
    """Writes sw/ from {family: {rate: a final loss for each seed, or None if it diverges}}.

    Returns the arms' names in the same form. A run's loss falls in a straight line, a step takes
    `final loss` seconds, and the effective rank is that loss times ten.
    """
    changes = {"capture": "none", "train.eval_every": eval_every, "analysis.nulls": []}
    template = train_toy("template", changes | {"analysis.every": 6}).path
    skipped = shutil.ignore_patterns("*.pt", "*.safetensors", "*.html", "*.csv", "plots", "spectra")
    names, arms, folder = {}, {}, SweepFolder(Path("sw"))
    for family, own in final_losses.items():
        names[family] = {lr: f"{family},lr={lr}" if len(own) > 1 else family for lr in own}
        for lr, arm in names[family].items():
            arms[arm] = {"seeds": list(seeds), "changes": {"optimizer.lr": lr}}
            for seed, end in zip(
                seeds, [None] * len(seeds) if own[lr] is None else own[lr], strict=True
            ):
                run = shutil.copytree(template, folder.task(arm, seed).folder, ignore=skipped)
                _set_run(run, seed, lr, None if end is None else float(end))
    settings = {"arms": {family: {} for family in names}, "next": {}} | settings
    record = {"tool": "rg sweep", "format_version": 1, "settings": settings, "arms": arms}
    Path("sw/sweep.json").write_text(json.dumps(record))
    return names


def _set_run(run, seed, lr, end):
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["spec"]["seed"], manifest["spec"]["optimizer"]["lr"] = seed, lr
    manifest["status"] = "complete" if end else "diverged"
    (run / "manifest.json").write_text(json.dumps(manifest))
    end = end or FIRST_LOSS

    def metrics(row):
        loss = FIRST_LOSS + (end - FIRST_LOSS) * row["step"] / STEPS
        return row | {"val_loss": loss, "plugin_gain": loss**2}

    def fits(line):
        for row in line["rows"] if line["step"] else ():
            row["measured"]["effective_rank"] = 10 * end
        return line

    rewrite(run / "log/metrics.jsonl", metrics)
    rewrite(run / "log/timing.jsonl", lambda row: row | {"seconds": end * row["step"]})
    rewrite(run / "analysis/1/fits.jsonl", fits)


def read_run(arm, seed):
    """The tables of a run of sw/, as the oracles take them."""
    run = rgcore.open_run(SweepFolder(Path("sw")).task(arm, seed).folder)
    frames = {name: getattr(run, name) for name in ("metrics", "fits", "summary")}
    tables = {name: records(frame) for name, frame in frames.items()}
    about = {"folder": str(run.path), "diverged": run.status == "diverged"}
    return tables | {"timing": records(run.table("timing"))} | about


def records(frame):
    """With None for a blank."""
    return frame.astype(object).where(pd.notna(frame), None).to_dict("records")


def around(loss, seed, spread=0.002, count=3):
    """Final losses that scatter a little."""
    return loss + spread * np.random.default_rng(seed).standard_normal(count)
