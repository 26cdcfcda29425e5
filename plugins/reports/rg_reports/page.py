"""One self-contained HTML page, with its figures as files beside it too."""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import attrs
import jinja2
import numpy as np

from rgcore.base.console import Row, cell, used_columns
from rgcore.base.files import safe_name, write_bytes
from rgcore.base.ledger import Ledger

from .browser_plots import plot_data
from .drawing import draw
from .figures import Panel
from .glossary import TERMS

MAX_FINDINGS = 6  # they fill rows of two or of three
ROWS_IN_HTML = 50  # for readers without scripts; the script has every row
# They are joined into the page's one script. Each uses those before it.
_SCRIPTS = ("common", "terms", "filters", "tables", "saving", "plots", "viewer", "navigation")


@attrs.frozen
class Finding:
    """A result in one sentence, the picture that shows it, and what qualifies it."""

    text: str
    panel: Panel | None = None
    detail: str = ""
    is_alert: bool = False  # it tells of a fault in the job, and is marked in red


@attrs.frozen
class Section:
    """A heading, with any of a table, plots and code under it.

    The table sorts and filters. A text that starts with a number sorts as that number.
    """

    title: str
    text: str = ""
    rows: Sequence[Row] = ()
    headings: Mapping[str, str] | None = None  # by column; by default every column, by its name
    panels: Sequence[Panel] = ()
    code: str = ""
    folded: bool = False  # whether it is closed until the reader opens it
    spectra: Mapping[str, Any] | None = None  # from `viewer_data`: what choosing a row shows
    health: Mapping[str, Any] | None = None  # likewise, from health.py
    # Plots of lines, dots and bands that the browser draws. They cost the run no time, and have
    # no files in plots/.
    browser_panels: Sequence[Panel] = ()

    @property
    def has_content(self) -> bool:
        """Whether there is anything under the heading but text."""
        return bool(self.rows or self.panels or self.browser_panels or self.code)


@attrs.frozen
class Page:
    """A rendered report that has not been written yet."""

    html: str
    plots: dict[str, bytes]  # by path within the folder

    def write(self, ledger: Ledger) -> None:
        """Replace the folder's report and plots, but no file of somebody else's."""
        old_plots = {name for name in ledger.names() if name.startswith("plots/")}
        ledger.remove(*(old_plots - self.plots.keys()))

        for name, path in ledger.claim_vacant(self.plots).items():
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # a hard link may share the old one with another folder
            path.write_bytes(self.plots[name])

        vacant = ledger.claim_vacant(["report.html"])
        if "report.html" in vacant:
            write_bytes(vacant["report.html"], self.html.encode(errors="backslashreplace"))


class _Gallery:
    """Draws the panels that the template asks for, each of them once, and names their files."""

    def __init__(self) -> None:
        self.plots: dict[str, bytes] = {}  # by path within the folder
        self._paths: dict[str, str] = {}  # by the panel's content

    def data_url(self, panel: Panel) -> str:
        """The picture as the source of an image, so that the page needs no other file."""
        content = json.dumps(attrs.asdict(panel), default=lambda array: np.asarray(array).tolist())
        if content not in self._paths:
            path = self._free_path(panel.title)
            self._paths[content] = path
            self.plots[path] = draw(panel)
        picture = self.plots[self._paths[content]]
        return f"data:image/svg+xml;base64,{_base64(picture)}"

    def _free_path(self, title: str) -> str:
        stem = safe_name(title.replace(": ", "-").replace(" ", "-"))
        path = f"plots/{stem}.svg"
        copy = 1
        while path in self.plots:
            copy += 1
            path = f"plots/{stem}-{copy}.svg"
        return path


def render(
    title: str,
    subtitle: str,
    findings: Sequence[Finding | str],
    sections: Sequence[Section],
    notes: Sequence[str] = (),
    links: Mapping[str, str] | None = None,
    parent: str | None = None,
) -> Page:
    """The page opens with six findings, and folds away any others.

    `notes` stand above them: what a reader must know first, such as that runs are missing.
    `links` has the relative addresses of other pages, by the names that stand for them in findings
    and tables. `parent` is the address of the comparison that this page belongs to.
    """
    records = [Finding(each) if isinstance(each, str) else each for each in findings]
    shown = [section for section in sections if section.has_content]
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    gallery = _Gallery()
    html = _template().render(
        title=title,
        subtitle=subtitle,
        notes=notes,
        findings=records[:MAX_FINDINGS],
        more_findings=records[MAX_FINDINGS:],
        sections=_by_id(shown),
        links=list((links or {}).items()),
        parent=parent,
        terms=TERMS,
        plot_data=plot_data,
        image=gallery.data_url,
        table_of=_table_data,
        rows_in_html=ROWS_IN_HTML,
        style=_asset("page.css"),
        script=script,
        # The page's content security policy lets only the script with this hash run.
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    return Page(html, gallery.plots)


def _by_id(sections: Sequence[Section]) -> dict[str, Section]:
    """An id is made from the title, so that an address still holds when the page is rewritten."""
    by_id: dict[str, Section] = {}
    for section in sections:
        name = re.sub(r"[^a-z0-9]+", "-", section.title.lower()).strip("-") or "section"
        while name in by_id or name == "glossary":
            name += "-2"
        by_id[name] = section
    return by_id


def _table_data(section: Section) -> dict[str, Any]:
    """A section's table as tables.js reads it, with every cell as text."""
    keys = []
    headings = []
    numeric = []
    for key, heading, is_numeric in used_columns(section.rows, section.headings):
        keys.append(key)
        headings.append(heading)
        numeric.append(is_numeric)

    cached_cell = functools.cache(cell)  # most texts are in many rows

    def shown(value: Any) -> str:
        return cached_cell(value) if isinstance(value, str) else cell(value)

    rows = []
    for row in section.rows:
        rows.append([shown(row.get(key)) for key in keys])
    return {"headings": headings, "numeric": numeric, "rows": rows}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(_asset("page.html"))
