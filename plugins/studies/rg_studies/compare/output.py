"""What a comparison leaves in its folder, and prints."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import attrs

from rg_reports.api import FINDING_COLUMNS, Claim, Finding, Section, render
from rgcore import InputError
from rgcore.base.console import Row
from rgcore.base.files import user_path, write_csv, write_json
from rgcore.base.ledger import Ledger

from .phrases import cut_title
from .recognition import files_of_comparison

# With the columns that say what a row is about, so that an empty table has a header too.
TABLES = {
    "findings": FINDING_COLUMNS,
    "runs": ("arm", "seed"),
    "differences": ("key", "arm"),
    "arms": ("arm", "checkpoint", "metric"),
    "contrasts": ("arm", "versus", "checkpoint", "metric"),
    "tuned": ("family", "arm", "at_edge"),
    "winners": ("family", "versus", "metric"),
    "transfer": ("family", "value", "lr", "at_edge"),
    "coordinates": ("family", "type", "quantity", "width"),
    "target": ("arm", "target"),
    "spectra": ("arm", "spectrum", "matrix"),
    "blocks": ("arm", "spectrum", "block"),
    "curves": ("arm", "spectrum", "type", "figure", "step"),
    "models": ("model",),
    "layers": ("model", "versus", "spectrum", "matrix"),
    "types": ("model", "versus", "spectrum", "type", "figure"),
    "unmatched": ("model", "versus", "spectrum", "matrix"),
}
_ONLY_CSV = ("curves",)  # long, and JSON is slow to write
MAX_PANELS = 24  # of one section of the page
MAX_TABLE_ROWS = 2000
MAX_PRINTED_ROWS = 30


@attrs.frozen(kw_only=True)
class Output:
    """A finished comparison, of arms or of models."""

    title: str
    subtitle: str
    findings: Sequence[Claim]  # those that passed their tests, or else one of the kind "nothing"
    remarks: Sequence[str] = ()  # the outcomes of the tests that did not pass
    caveats: Sequence[str]
    tables: Mapping[str, list[Row]]
    sections: Sequence[Section]
    printed: Mapping[str, list[Row]]  # the terminal's tables, by title
    short_table: str  # the title of the one that is printed without --all
    more: Mapping[str, Any] = attrs.Factory(dict)  # for comparison.json
    is_empty: bool = False  # nothing could be compared

    @property
    def sentences(self) -> list[str]:
        """The findings, the remarks and the caveats as text."""
        told = [f"{finding.text} {finding.detail}".strip() for finding in self.findings]
        told += self.remarks
        if self.caveats:
            told.append(" ".join(self.caveats))
        return told

    def to_json(self) -> dict[str, Any]:
        """As in comparison.json."""
        tables = {name: rows for name, rows in self.tables.items() if name not in _ONLY_CSV}
        return {"findings": self.sentences, **self.more, **tables}

    def write(self, out: Path) -> None:
        """Also removes the tables of an earlier comparison that this one lacks."""
        runs, links = _links_to_runs(self.tables, user_path(out))
        sections = [*self.sections, runs]
        findings = [Finding(each.text, each.panel, each.detail) for each in self.findings]
        notes = [*self.caveats, *self.remarks]
        page = render(self.title, self.subtitle, findings, sections, notes, links)
        tables = {"findings": [each.row() for each in self.findings], **self.tables}
        ledger = check_out(out)
        ledger.claim("comparison.json", "report.html", *(f"{name}.csv" for name in tables))
        ledger.remove(*(f"{name}.csv" for name in TABLES if name not in tables))

        write_json(ledger.folder / "comparison.json", self.to_json())
        for name, rows in tables.items():
            write_csv(ledger.folder / f"{name}.csv", rows, TABLES[name])
        page.write(ledger)


def _links_to_runs(tables: Mapping[str, list[Row]], out: Path) -> tuple[Section, dict[str, str]]:
    """A table of the runs, and the address of each run's or model's page by its name."""
    folders = {row["model"]: row["folder"] for row in tables.get("models", [])}
    rows = []
    for run in tables.get("runs", []):
        name = f"{run['arm']}, seed {run['seed']}"
        if name in folders:  # one that is left out may have the arm and seed of another
            name = str(run["folder"])
        folders[name] = run["folder"]
        figures = {key: run.get(key) for key in ("status", "best_val_loss", "final_val_loss")}
        rows.append({"run": name, **figures, "arm": run["arm"]})

    links = {}
    for name, folder in folders.items():
        page = Path(folder).absolute() / "report.html"
        if page.is_file():
            relative = Path(os.path.relpath(page, out)).as_posix()
            links[name] = quote(os.fsencode(relative))
    return Section("Runs", "Each run's name leads to its own page.", rows), links


def shortened(section: Section, most_panels: int = MAX_PANELS) -> Section:
    """A section that is short enough for the page, and says what it leaves out."""
    text = section.text
    if len(section.panels) > most_panels:
        text += f" Only the first {most_panels} of {len(section.panels)} plots are drawn."
    if len(section.rows) > MAX_TABLE_ROWS:
        text += (
            f" Only the first {MAX_TABLE_ROWS:,} of {len(section.rows):,} rows are listed; the "
            "CSV files have them all."
        )
    panels = section.panels[:most_panels]
    rows = section.rows[:MAX_TABLE_ROWS]
    return attrs.evolve(section, text=text.strip(), panels=panels, rows=rows)


def printed_table(title: str, rows: list[Row]) -> dict[str, list[Row]]:
    """An entry of `Output.printed` that fits a screen, with a title that says if it was cut."""
    return {cut_title(title, MAX_PRINTED_ROWS, len(rows), "rows"): rows[:MAX_PRINTED_ROWS]}


def check_out(out: Path) -> Ledger:
    """The folder must be empty, or hold a comparison whose files a new one will replace."""
    out = user_path(out)
    ledger = Ledger(out, lambda: files_of_comparison(out))
    holds_files = any(out.glob("[!.]*"))
    if out.is_file() or (holds_files and "comparison.json" not in ledger.names()):
        raise InputError(f"{out} holds something other than a comparison. Choose another --out.")
    return ledger
