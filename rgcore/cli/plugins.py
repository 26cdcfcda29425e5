"""The command `rg list-plugins`."""

import click

from ..base.console import Row, print_json, print_table, printable
from ..base.errors import InputError, suggest
from ..plugin.plugins import Plugin
from .plugin_problems import clashes, missing_libraries
from .reference import PluginDescription, describe_plugin
from .shared import json_option, registry


@click.command("list-plugins")
@click.argument("name", required=False)
@json_option
def list_plugins(name: str | None, as_json: bool) -> None:
    """List the plugins, or the options of the plugin or component NAME."""
    installed = registry().plugins
    plugins = [_describe_with_problems(plugin, installed) for plugin in installed]
    if name:
        plugins = _narrow(plugins, name)

    if as_json:
        print_json(plugins)
    elif name:
        for plugin in plugins:
            _print_options(plugin)
    else:
        rows = []
        for plugin in plugins:
            rows += _overview(plugin)
        print_table(rows)


def _describe_with_problems(plugin: Plugin, installed: list[Plugin]) -> PluginDescription:
    """With a sentence for each thing that is wrong though it has loaded, and a status to match."""
    description = describe_plugin(plugin)
    if plugin.status != "ok":
        return description

    missing = missing_libraries(plugin)
    shared_names = clashes(plugin, installed)
    if missing:
        description["status"] = "incomplete"
        sentence = f"Parts of it need what is not installed: {', '.join(missing)}."
        description["problems"].append(sentence)
    elif shared_names:
        description["status"] = "clash"
    description["problems"] += shared_names
    return description


def _narrow(plugins: list[PluginDescription], name: str) -> list[PluginDescription]:
    """The plugin of that name, and those that have a component of that name, with it alone."""
    found = []
    known_names = []
    for plugin in plugins:
        known_names.append(plugin["name"])
        matching = []
        for component in plugin["components"]:
            known_names.append(component["name"])
            if name in (component["name"], f"{plugin['name']}:{component['name']}"):
                matching.append(component)

        if plugin["name"] == name:
            found.append(plugin)
        elif matching:
            found.append(plugin | {"components": matching})

    if not found:
        raise InputError(f'There is no plugin or component "{name}". {suggest(name, known_names)}')
    return found


def _overview(plugin: PluginDescription) -> list[Row]:
    """A row for each kind that it provides and for each problem. The first names the plugin."""
    names_by_kind: dict[str, list[str]] = {}
    for component in plugin["components"]:
        names_by_kind.setdefault(component["kind"], []).append(component["name"])

    rows: list[Row] = []
    for kind, names in names_by_kind.items():
        rows.append({"kind": kind, "provides": ", ".join(names)})
    for problem in plugin["problems"]:
        rows.append({"kind": "problem", "provides": problem})
    if not rows:
        rows.append({"provides": plugin["error"]})

    provider = f"{plugin['provider']} {plugin['version']}"
    rows[0] = {"plugin": plugin["name"], "from": provider, "status": plugin["status"]} | rows[0]
    return rows


def _print_options(plugin: PluginDescription) -> None:
    if plugin["status"] != "ok":
        print_table(_overview(plugin))
    for component in plugin["components"]:
        title = f"{component['name']} ({component['kind']}, from {plugin['name']})"
        click.echo(printable(f"{title}\n{component['doc']}\n"))
        print_table(component["options"])
