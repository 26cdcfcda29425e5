"""Writes the two generated pages of docs/reference: keys.md and python.md.

python tools/write_reference.py [FOLDER]
"""

import sys
from pathlib import Path

import api_reference
import click

from rgcore.cli import rg
from rgcore.cli.reference import describe_options, describe_plugin
from rgcore.plugin.registry import Registry
from rgcore.spec import sections

TABLES = {
    "Top level": sections.Spec,
    "[train]": sections.Train,
    "[capture]": sections.Capture,
    "[analysis]": sections.Analysis,
}


def table(options):
    def cell(text):
        return text.replace("|", r"\|")

    rows = [
        f"| `{x['option']}` | {cell(x['takes'])} | `{cell(x['default'])}` | {cell(x['meaning'])} |"
        for x in options
    ]
    return ["| Option | Takes | Default | Meaning |", "|---|---|---|---|", *rows, ""] * bool(rows)


def lines():
    yield from (
        "# Spec keys, components and commands",
        "",
        "Generated from the code by `make docs`. [Python](python.md) has the API.",
        "",
        "## Spec tables",
        "",
    )
    registry = Registry.discover()
    owned = {f"[{name}]": config for name, config in registry.tables.items()}
    for title, cls in (TABLES | owned).items():
        yield from (f"### {title}", "", cls.__doc__, "", *table(describe_options(cls)))
    plugins = [plugin for plugin in registry.plugins if plugin.provider == "rgcore"]
    for kind in registry.kinds:
        if kind == "command":
            continue
        yield from (f"## Kind: {kind}", "")
        for plugin in plugins:
            for each in describe_plugin(plugin)["components"]:
                if each["kind"] == kind:
                    about = f"{each['doc']} From `{plugin.name}`."
                    yield from (f"### `{each['name']}`", "", about, "", *table(each["options"]))
    yield from ("## Commands", "")
    added = {k: v for plugin in plugins for k, v in plugin.provides.get("command", {}).items()}
    for name, command in (rg.commands | added).items():
        context = click.Context(command, info_name=f"rg {name}", terminal_width=100)
        yield from (f"### `rg {name}`", "", "```", command.get_help(context), "```", "")


if __name__ == "__main__":
    folder = (
        Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent / "docs/reference"
    )
    for name, text in (("keys.md", lines()), ("python.md", api_reference.lines())):
        (folder / name).write_text("\n".join(text), encoding="utf-8")
    if lacking := list(api_reference.undocumented()):
        sys.exit(f"These are public, and have no docstring or comment: {', '.join(lacking)}")
