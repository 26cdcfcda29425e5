"""Tells rg's files by their content, in a folder that has no ledger to list them.

Releases up to 0.2.0 kept no ledger, and a copy of any run may have lost its hidden files. This
module describes what releases have written, applications' files included, so that a folder opens
whichever plugins are installed now.
"""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

from ..base.journal import Journal

_BYTES_SEARCHED = 2**22  # from the start of a file


def files_of_run(folder: Path) -> Iterator[str]:
    """The names of rg's files in a run's folder."""
    manifest = folder / "manifest.json"
    if not holds(manifest, b'"tool": "rg"'):
        return

    names = ["manifest.json", "spec.toml"]
    if holds(manifest, b'"kind": "training"'):
        names += ["checkpoint.pt", "final.safetensors", "best.safetensors"]
    if holds(manifest, b'"kind": "recording"'):
        names += _files_of_recording(folder)
    names += _tables(folder)
    names += _analyses(folder)
    names += _files_of_trackers(folder)

    for name in names:
        if (folder / name).is_file():
            yield name
    yield from files_of_report(folder)


def files_of_report(folder: Path) -> Iterator[str]:
    """The names of a page that rg has written, and of its plots."""
    report = folder / "report.html"
    if holds(report, b"default-src 'none'; img-src data:"):
        yield report.name
    for plot in folder.glob("plots/*.svg"):
        if holds(plot, b"<!-- drawn by rg -->") or _is_embedded(plot, report):
            yield f"plots/{plot.name}"


def holds(file: Path, mark: bytes) -> bool:
    """Whether the file exists, and has these bytes near its start."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return mark in opened.read(_BYTES_SEARCHED)


def _tables(folder: Path) -> Iterator[str]:
    for name in ("fits.csv", "summary.csv", "verdicts.csv"):
        if holds(folder / name, b"matrix,spectrum,status,alpha"):
            yield name
    for journal in folder.glob("log/*.jsonl"):
        if _is_journal(journal):
            yield f"log/{journal.name}"
            yield f"{journal.stem}.csv"
    for derived in folder.glob("log/*.json"):
        if holds(derived, b'{"columns": [') and holds(derived, b'], "rows": ['):
            yield f"log/{derived.name}"
            yield f"{derived.stem}.csv"


def _analyses(folder: Path) -> Iterator[str]:
    for settings in folder.glob("analysis/*/settings.json"):
        number = settings.parent.name
        if number.isdecimal() and holds(settings, b'"null_draws"'):
            yield f"analysis/{number}/settings.json"
            yield f"analysis/{number}/fits.jsonl"


def _files_of_recording(folder: Path) -> Iterator[str]:
    """The loop that was recorded may keep files of its own here, under any name."""
    if holds(folder / "final.safetensors", b'"__metadata__":{"step":'):
        yield "final.safetensors"
    for file in folder.glob("*.jsonl"):
        if _is_journal(file):
            yield file.name

    digests = folder / "digests.jsonl"
    is_empty = digests.is_file() and digests.stat().st_size == 0
    if is_empty or _is_journal(digests):
        yield "digests.jsonl"
        yield "unlogged.jsonl"


def _files_of_trackers(folder: Path) -> Iterator[str]:
    for file in folder.iterdir():
        if re.fullmatch(r"events\.out\.tfevents\.[0-9]+\.rg", file.name):
            yield file.name
    if holds(folder / "wandb.json", b'"sent"'):
        yield "wandb.json"


def _is_journal(file: Path) -> bool:
    return file.is_file() and Journal(file).begins_sealed()


def _is_embedded(plot: Path, report: Path) -> bool:
    """The plots of 0.3.0 have no mark, but its report embeds each of them."""
    if not (plot.is_file() and report.is_file()):
        return False
    embedded = b"base64," + base64.b64encode(plot.read_bytes()) + b'"'
    return embedded in report.read_bytes()
