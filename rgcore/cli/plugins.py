"""Commands about plugins."""

from typing import Any

import click

from ..base.console import print_json, print_table, printable
from ..base.errors import InputError, suggest
from ..plugin.plugins import Plugin
from .plugin_problems import clashes, missing_libraries
from .reference import describe_plugin
from .shared import json_option, registry


@click.command("list-plugins")
@click.argument("name", required=False)
@json_option
def list_plugins(name: str | None, as_json: bool) -> None:
    """List the plugins, or the options of the plugin or component NAME."""
    installed = registry().plugins
    plugins = [describe_plugin(plugin) | _problems(plugin, installed) for plugin in installed]
    if name:
        plugins = _narrow(plugins, name)
    if as_json:
        print_json(plugins)
    elif name:
        for plugin in plugins:
            _print_options(plugin)
    else:
        print_table([row for plugin in plugins for row in _overview(plugin)])


def _problems(plugin: Plugin, installed: list[Plugin]) -> dict[str, Any]:
    """Its status, and a sentence for each thing that is wrong though it has loaded."""
    if plugin.status != "ok":
        return {"problems": []}
    problems = clashes(plugin, installed)
    status = "clash" if problems else "ok"
    missing = missing_libraries(plugin)
    if missing:
        status = "incomplete"
        problems.insert(0, f"Parts of it need what is not installed: {', '.join(missing)}.")
    return {"status": status, "problems": problems}


def _narrow(plugins: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    found = []
    for plugin in plugins:
        matching = [
            c for c in plugin["components"] if name in (c["name"], f"{plugin['name']}:{c['name']}")
        ]
        if plugin["name"] == name or matching:
            found.append(plugin if plugin["name"] == name else plugin | {"components": matching})
    if not found:
        names = [x["name"] for plugin in plugins for x in (plugin, *plugin["components"])]
        raise InputError(f'There is no plugin or component "{name}". {suggest(name, names)}')
    return found


def _overview(plugin: dict[str, Any]) -> list[dict[str, Any]]:
    kinds: dict[str, list[str]] = {}
    for component in plugin["components"]:
        kinds.setdefault(component["kind"], []).append(component["name"])
    rows = [{"kind": kind, "provides": ", ".join(names)} for kind, names in kinds.items()]
    rows += [{"kind": "problem", "provides": problem} for problem in plugin["problems"]]
    first, *rest = rows or [{"provides": plugin["error"]}]
    provider = f"{plugin['provider']} {plugin['version']}"
    return [{"plugin": plugin["name"], "from": provider, "status": plugin["status"]} | first, *rest]


def _print_options(plugin: dict[str, Any]) -> None:
    if plugin["status"] != "ok":
        print_table(_overview(plugin))
    for component in plugin["components"]:
        title = f"{component['name']} ({component['kind']}, from {plugin['name']})"
        click.echo(printable(f"{title}\n{component['doc']}\n"))
        print_table(component["options"])
