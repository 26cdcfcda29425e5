"""What the user sees in a terminal: tables on standard output, all else on standard error."""

import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table

Row = dict[str, Any]  # of any table, by column
SECONDS_BETWEEN_LOG_LINES = 15
WIDTH_IN_A_FILE = 10_000  # characters; a table takes what it needs, so that no name is cut


def note(message: str) -> None:
    """Tell the user something, on standard error."""
    print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """The text with control characters escaped, since names come from other people's files."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return ascii(character)[1:-1]  # without its quotes


def cell(value: Any) -> str:
    """A value as a table shows it."""
    if value is None:
        return ""
    if not isinstance(value, float):
        return printable(str(value))
    if 1e4 <= abs(value) < 1e9:  # easier to read in full than with an exponent
        return f"{value:,.0f}"
    return f"{value:.4g}"


def finite_json(value: Any) -> Any:
    """The value with None for each NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def print_json(value: Any) -> None:
    """On standard output, with null for what is not finite."""
    print(json.dumps(finite_json(value), indent=2, default=str))


class TableColumn(NamedTuple):
    """A column of a table that is about to be shown."""

    key: str
    heading: str
    is_numeric: bool


def used_columns(rows: Sequence[Row], headings: Mapping[str, str] | None) -> list[TableColumn]:
    """The columns that have something in them. Without `headings`, every key is its own."""
    if not headings:
        headings = {key: key for row in rows for key in row}

    columns = []
    for key, heading in headings.items():
        values = [row.get(key) for row in rows]
        if any(value not in (None, "") for value in values):
            is_numeric = any(isinstance(value, int | float) for value in values)
            columns.append(TableColumn(key, heading, is_numeric))
    return columns


def make_table(rows: Sequence[Row], headings: Mapping[str, str] | None = None) -> "Table":
    """The rows as a table of rich's, with numbers aligned to the right."""
    from rich import box
    from rich.table import Table

    columns = used_columns(rows, headings)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for column in columns:
        justify: Any = "right" if column.is_numeric else "left"
        table.add_column(printable(column.heading), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(cell(row.get(column.key)) for column in columns))
    return table


def make_console(stderr: bool = False) -> "Console":
    """A console of rich's that takes all text literally."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else WIDTH_IN_A_FILE
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_table(
    rows: Sequence[Row], headings: Mapping[str, str] | None = None, title: str = ""
) -> None:
    """`headings` chooses the columns by key, and names them."""
    if not rows:
        return
    if title:
        print(printable(title))
    make_console().print(make_table(rows, headings))
    print()


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(done, detail="")`: a bar in a terminal, an occasional line in a log."""
    console = make_console(stderr=True)
    if not console.is_terminal:
        yield _ProgressLog(label, total, done).advance
        return

    with _progress_bar(console) as bar:
        task = bar.add_task(label, total=total, completed=done, detail="")

        def advance(now_done: int, detail: str = "") -> None:
            bar.update(task, completed=now_done, detail=detail)

        yield advance


def _progress_bar(console: "Console") -> "Progress":
    from rich import progress as bars

    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        speed_estimate_period=3600,
    )


class _ProgressLog:
    """Progress as a line now and then, for output that goes to a file."""

    def __init__(self, label: str, total: int, done_at_start: int) -> None:
        self._label = label
        self._total = total
        self._done_at_start = done_at_start
        self._started = time.monotonic()
        self._last_line = self._started

    def advance(self, now_done: int, detail: str = "") -> None:
        now = time.monotonic()
        done_since_start = now_done - self._done_at_start
        if now - self._last_line <= SECONDS_BETWEEN_LOG_LINES or done_since_start <= 0:
            return
        self._last_line = now
        seconds_left = (now - self._started) * (self._total - now_done) / done_since_start
        share = now_done / self._total
        note(f"{self._label} {share:.0%}, about {seconds_left:,.0f} s left. {detail}".strip())
