"""Makes up for what a folder does not say: the list of rg's files, and some keys of its manifest.

Releases up to 0.2.0 recorded neither, and a copy of any run may have lost its hidden files.
"""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..base.journal import Journal
from .recipe import analysis_behind, label_of

# Every comparison.json has these keys: of arms, or of models.
_COMPARISON_KEYS = ({"findings", "runs", "arms", "contrasts"}, {"findings", "models", "layers"})
# What releases up to 0.2.0 summarised and plotted.
COLUMNS = [
    {"name": "max_angle", "title": "largest angle, radians"},
    {"name": "erg_gap", "title": "ERG gap", "level": 0},
    {"name": "num_traps", "title": "traps"},
]


def completed(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["kind"] != "training" or "feedback" in manifest:
        return manifest
    spec = manifest["spec"]
    # Any intervention may have read any fit.
    read = list(map(label_of, spec["analysis"]["spectra"])) if spec["interventions"] else []
    asked = spec["analysis"] if manifest["analysis"] == 1 else None
    added = {
        "spectra_read": read,
        "feedback": analysis_behind(spec, read),
        "launch_analysis": asked,
    }
    return manifest | added


def files_of_run(folder: Path) -> Iterator[str]:
    """rg's files in a run's folder, told by their content."""
    manifest = folder / "manifest.json"
    if not _holds(manifest, b'"tool": "rg"'):
        return
    names = ["manifest.json", "spec.toml"]
    if _holds(manifest, b'"kind": "training"'):
        names += ["checkpoint.pt", "final.safetensors", "best.safetensors"]
    if _holds(manifest, b'"kind": "recording"'):
        names += _files_of_recording(folder)
    for table in ("fits.csv", "summary.csv", "verdicts.csv"):
        if _holds(folder / table, b"matrix,spectrum,status,alpha"):
            names.append(table)
    for file in folder.glob("log/*.jsonl"):
        if _is_journal(file):
            names += [f"log/{file.name}", f"{file.stem}.csv"]
    for file in folder.glob("analysis/*/settings.json"):
        if file.parent.name.isdecimal() and _holds(file, b'"null_draws"'):
            names += [f"analysis/{file.parent.name}/{x}" for x in ("settings.json", "fits.jsonl")]
    names += _files_of_trackers(folder)
    yield from (name for name in names if (folder / name).is_file())
    yield from _report(folder)


def _files_of_recording(folder: Path) -> Iterator[str]:
    """The loop that was recorded may keep files of its own here, under any name."""
    if _holds(folder / "final.safetensors", b'"__metadata__":{"step":'):
        yield "final.safetensors"
    yield from (file.name for file in folder.glob("*.jsonl") if _is_journal(file))
    digests = folder / "digests.jsonl"
    if _is_journal(digests) or (digests.is_file() and digests.stat().st_size == 0):
        yield from ("digests.jsonl", "unlogged.jsonl")


def _files_of_trackers(folder: Path) -> Iterator[str]:
    for file in folder.iterdir():
        if re.fullmatch(r"events\.out\.tfevents\.[0-9]+\.rg", file.name):
            yield file.name
    if _holds(folder / "wandb.json", b'"sent"'):
        yield "wandb.json"


def _is_journal(file: Path) -> bool:
    return file.is_file() and Journal(file).begins_sealed()


def files_of_comparison(folder: Path) -> Iterator[str]:
    """rg's files in a comparison's folder, told by their content."""
    try:
        keys = set(json.loads((folder / "comparison.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return
    if not any(needed <= keys for needed in _COMPARISON_KEYS):
        return
    yield "comparison.json"
    for file in folder.glob("*.csv"):
        is_table = file.stem in keys and file.stem not in ("findings", "seeds")
        if is_table or (file.stem == "curves" and _holds(file, b"arm,spectrum,type,figure,step")):
            yield file.name
    yield from _report(folder)


def _report(folder: Path) -> Iterator[str]:
    if _holds(folder / "report.html", b"default-src 'none'; img-src data:"):
        yield "report.html"
    for file in folder.glob("plots/*.svg"):
        if _holds(file, b"<!-- drawn by rg -->") or _is_shown(file, folder / "report.html"):
            yield f"plots/{file.name}"


def _is_shown(plot: Path, report: Path) -> bool:
    """The plots of 0.3.0 have no mark, but its report embeds each of them."""
    if not (plot.is_file() and report.is_file()):
        return False
    return b"base64," + base64.b64encode(plot.read_bytes()) + b'"' in report.read_bytes()


def _holds(file: Path, mark: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return mark in opened.read(2**22)
