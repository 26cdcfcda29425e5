"""What the user sees in a terminal: tables on standard output, all else on standard error."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

Row = dict[str, Any]  # of any table, by column
SECONDS_BETWEEN_LOG_LINES = 15


def note(message: str) -> None:
    """Tell the user something, on standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Names come from other people's files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return printable(str(value))


def finite_json(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, Mapping):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    """On standard output, with null for what is not finite."""
    print(json.dumps(finite_json(value), indent=2, default=str))


def used_columns(
    rows: Sequence[Row], headings: Mapping[str, str] | None
) -> list[tuple[str, str, bool]]:
    """(key, heading, whether it holds numbers) of each column that has something in it."""
    return [
        (key, heading, any(isinstance(row.get(key), int | float) for row in rows))
        for key, heading in (headings or {key: key for row in rows for key in row}).items()
        if any(row.get(key) not in (None, "") for row in rows)
    ]


def make_table(rows: Sequence[Row], headings: Mapping[str, str] | None = None) -> "Table":
    from rich import box
    from rich.table import Table

    columns = used_columns(rows, headings)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for _, heading, numeric in columns:
        table.add_column(
            printable(heading), justify="right" if numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(cell(row.get(key)) for key, _, _ in columns))
    return table


def make_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_table(
    rows: Sequence[Row], headings: Mapping[str, str] | None = None, title: str = ""
) -> None:
    """`headings` chooses the columns by key, and names them."""
    if rows and title:
        print(printable(title))
    if rows:
        make_console().print(make_table(rows, headings))
        print()


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(done, detail="")`: a bar in a terminal, an occasional line in a log."""
    from rich import progress as bars

    console = make_console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
    )
    started = logged = time.monotonic()

    def log(now_done: int, detail: str = "") -> None:
        nonlocal logged
        if time.monotonic() - logged > SECONDS_BETWEEN_LOG_LINES and now_done > done:
            logged = time.monotonic()
            left = (logged - started) * (total - now_done) / (now_done - done)
            note(f"{label} {now_done / total:.0%}, about {left:,.0f} s left. {detail}".strip())

    if not console.is_terminal:
        yield log
        return
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done, detail="")
        yield lambda now_done, detail="": bar.update(task, completed=now_done, detail=detail)
