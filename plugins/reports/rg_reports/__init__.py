"""The application that shows a run: as a page, in the terminal, and as figures for a paper."""

from typing import TYPE_CHECKING

import click

import rgcore

if TYPE_CHECKING:
    from rgcore import Run

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_commands() -> dict[str, click.Command]:
    from .commands import figure, report

    return {"report": report, "figure": figure}


@rgcore.hookimpl
def rg_derived_files() -> list[str]:
    return ["report.html", "findings.csv", "unusual.csv"]


@rgcore.hookimpl
def rg_run_finished(run: "Run") -> None:
    from .run_report import write_report  # matplotlib loads here, not at discovery

    write_report(run)


@rgcore.hookimpl
def rg_temporary_run_finished(run: "Run") -> None:
    from .findings import Evidence, findings_of, write_tables

    evidence = Evidence(run.snapshot())
    write_tables(evidence, findings_of(evidence))


@rgcore.hookimpl
def rg_terminal_summary(run: "Run") -> None:
    from .terminal import print_run

    print_run(run)
