"""One self-contained HTML page, with its figures as files beside it too."""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources

import attrs
import jinja2

from ..base.console import Row, cell, used_columns
from ..base.files import safe_name, write_bytes
from ..base.ledger import Ledger
from .figures import Panel, draw


@attrs.frozen
class Section:
    """A heading, with any of a table, plots and code under it."""

    title: str
    text: str = ""
    rows: Sequence[Row] = ()
    headings: Mapping[str, str] | None = None
    panels: Sequence[Panel] = ()
    code: str = ""
    folded: bool = False


@attrs.frozen
class Page:
    """A rendered report that has not been written yet."""

    html: str
    plots: dict[str, bytes]  # by path within the folder

    def write(self, ledger: Ledger) -> None:
        ledger.remove(*(n for n in ledger.names() - self.plots.keys() if n.startswith("plots/")))
        for name, path in ledger.claim_vacant(self.plots).items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(self.plots[name])
        for path in ledger.claim_vacant(["report.html"]).values():
            write_bytes(path, self.html.encode(errors="backslashreplace"))


def render(title: str, subtitle: str, findings: Sequence[str], sections: Sequence[Section]) -> Page:
    plots: dict[str, bytes] = {}

    def image(panel: Panel) -> str:
        name = safe_name(panel.title.replace(": ", "-").replace(" ", "-"))
        svg = plots[f"plots/{name}.svg"] = draw(panel)
        return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    helpers = {"image": image, "cell": cell, "used_columns": used_columns}
    html = template.render(
        title=title, subtitle=subtitle, findings=findings, sections=sections, **helpers
    )
    return Page(html, plots)
