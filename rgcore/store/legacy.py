"""What releases up to 0.2.0 did not record, made up for: the ledger, and some keys."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..base.journal import Journal
from .recipe import analysis_behind, label_of

_WEIGHT_FILES = {
    "training": ("checkpoint.pt", "final.safetensors", "best.safetensors"),
    "recording": ("final.safetensors",),
}
_COMPARISON_TABLES = ("runs", "differences", "arms", "contrasts", "spectra", "blocks")
# What those releases summarised and plotted.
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
    if not _holds(folder / "manifest.json", b'"tool": "rg"'):
        return
    names = ["manifest.json", "spec.toml"]
    for kind, files in _WEIGHT_FILES.items():
        names += files if _holds(folder / "manifest.json", b'"kind": "%s"' % kind.encode()) else ()
    for table in ("fits.csv", "summary.csv", "verdicts.csv"):
        names += [table] if _holds(folder / table, b"matrix,spectrum,status,alpha") else []
    for file in folder.glob("log/*.jsonl"):
        if Journal(file).begins_sealed():
            names += [f"log/{file.name}", f"{file.stem}.csv"]
    for file in folder.glob("analysis/*/settings.json"):
        if file.parent.name.isdecimal() and _holds(file, b'"null_draws"'):
            names += [f"analysis/{file.parent.name}/{x}" for x in ("settings.json", "fits.jsonl")]
    yield from (name for name in names if (folder / name).is_file())
    yield from _report(folder)


def files_of_comparison(folder: Path) -> Iterator[str]:
    try:
        keys = set(json.loads((folder / "comparison.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return
    if keys == {"findings", "seeds", *_COMPARISON_TABLES}:
        yield from ("comparison.json", *(f"{table}.csv" for table in _COMPARISON_TABLES))
        yield from _report(folder)


def _report(folder: Path) -> Iterator[str]:
    if _holds(folder / "report.html", b"default-src 'none'; img-src data:"):
        yield "report.html"
    for file in folder.glob("plots/*.svg"):
        if _holds(file, b"<!-- drawn by rg -->"):
            yield f"plots/{file.name}"


def _holds(file: Path, mark: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return mark in opened.read(2**22)
