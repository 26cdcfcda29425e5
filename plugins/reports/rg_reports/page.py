"""One self-contained HTML page, with its figures as files beside it too."""

import base64
import functools
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import attrs
import jinja2

from rgcore.base.console import Row, cell, used_columns
from rgcore.base.files import safe_name, write_bytes
from rgcore.base.ledger import Ledger

from .figures import Panel, draw

MAX_FINDINGS = 5
ROWS_IN_HTML = 50  # for readers without scripts; the script has every row


@attrs.frozen
class Finding:
    """A result in one sentence, the picture that shows it, and what qualifies it."""

    text: str
    panel: Panel | None = None
    detail: str = ""


@attrs.frozen
class Section:
    """A heading, with any of a table, plots and code under it.

    The table sorts and filters. A text that starts with a number sorts as that number.
    """

    title: str
    text: str = ""
    rows: Sequence[Row] = ()
    headings: Mapping[str, str] | None = None
    panels: Sequence[Panel] = ()
    code: str = ""
    folded: bool = False
    spectra: Mapping[str, Any] | None = None  # from `viewer_data`: what choosing a row shows


@attrs.frozen
class Page:
    """A rendered report that has not been written yet."""

    html: str
    plots: dict[str, bytes]  # by path within the folder

    def write(self, ledger: Ledger) -> None:
        """Replace the folder's report and plots, but no file of somebody else's."""
        ledger.remove(*(n for n in ledger.names() - self.plots.keys() if n.startswith("plots/")))
        for name, path in ledger.claim_vacant(self.plots).items():
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # a hard link may share the old one with another folder
            path.write_bytes(self.plots[name])
        for path in ledger.claim_vacant(["report.html"]).values():
            write_bytes(path, self.html.encode(errors="backslashreplace"))


def render(
    title: str,
    subtitle: str,
    findings: Sequence[Finding | str],
    sections: Sequence[Section],
    notes: Sequence[str] = (),
) -> Page:
    """The page opens with five findings, and folds away any others.

    `notes` stand above them: what a reader must know first, such as that runs are missing.
    """
    plots: dict[str, bytes] = {}
    files: dict[int, str] = {}  # a panel that is shown twice is drawn once

    def image(panel: Panel) -> str:
        if id(panel) not in files:
            stem = safe_name(panel.title.replace(": ", "-").replace(" ", "-"))
            names = (f"plots/{stem}{f'-{n}' * (n > 1)}.svg" for n in itertools.count(1))
            files[id(panel)] = name = next(name for name in names if name not in plots)
            plots[name] = draw(panel)
        return "data:image/svg+xml;base64," + base64.b64encode(plots[files[id(panel)]]).decode()

    found = [Finding(each) if isinstance(each, str) else each for each in findings]
    has_viewer = any(section.spectra for section in sections)
    script = "\n".join(map(_asset, ["tables.js", *["plots.js", "viewer.js"] * has_viewer]))
    html = _template().render(
        title=title,
        subtitle=subtitle,
        notes=notes,
        findings=found[:MAX_FINDINGS],
        more_findings=found[MAX_FINDINGS:],
        sections=[each for each in sections if each.rows or each.panels or each.code],
        image=image,
        table_of=_table,
        rows_in_html=ROWS_IN_HTML,
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return Page(html, plots)


def _table(section: Section) -> dict[str, Any]:
    columns = used_columns(section.rows, section.headings)
    text = functools.lru_cache(None, typed=True)(cell)  # most texts are in many rows

    def shown(value: Any) -> str:
        return text(value) if isinstance(value, str) else cell(value)

    return {
        "headings": [heading for _, heading, _ in columns],
        "numeric": [numeric for _, _, numeric in columns],
        "rows": [[shown(row.get(key)) for key, _, _ in columns] for row in section.rows],
    }


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string(_asset("page.html"))
