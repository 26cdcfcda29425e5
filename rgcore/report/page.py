"""One self-contained HTML page, with its figures as files beside it too."""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import attrs
import jinja2

from ..console import Row, cell, used_columns
from ..folder.files import remove, safe_name, write_bytes
from .figures import Panel, draw


@attrs.frozen
class Section:
    title: str
    text: str = ""
    rows: Sequence[Row] = ()
    headings: Mapping[str, str] | None = None
    panels: Sequence[Panel] = ()
    code: str = ""
    folded: bool = False


@attrs.frozen
class Page:
    html: str
    plots: dict[str, bytes]

    def write(self, folder: Path) -> None:
        (folder / "plots").mkdir(parents=True, exist_ok=True)
        for stale in (folder / "plots").glob("*.svg"):
            if stale.name not in self.plots and _SIGNATURE in stale.read_bytes():
                remove(stale)
        for name, svg in self.plots.items():
            (folder / "plots" / name).write_bytes(svg)
        write_bytes(folder / "report.html", self.html.encode())


_SIGNATURE = b"<!-- drawn by rg -->\n"  # tells our figures from any that a user has put there


def render(title: str, subtitle: str, findings: Sequence[str], sections: Sequence[Section]) -> Page:
    plots: dict[str, bytes] = {}

    def image(panel: Panel) -> str:
        name = safe_name(panel.title.replace(": ", "-").replace(" ", "-"))
        svg = plots[f"{name}.svg"] = draw(panel) + _SIGNATURE
        return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    helpers = {"image": image, "cell": cell, "used_columns": used_columns}
    html = template.render(
        title=title, subtitle=subtitle, findings=findings, sections=sections, **helpers
    )
    return Page(html, plots)
