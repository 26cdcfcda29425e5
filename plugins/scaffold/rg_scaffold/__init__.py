"""The application that writes a new plugin, ready to install and test."""

from typing import Any

import click

import rgcore
from rgcore.seams.commands import registry

RG_API_VERSION = (1, 3)


@click.command("new-plugin")
@click.argument("kind")
@click.argument("name")
def new_plugin(kind: str, name: str) -> None:
    """Write a plugin package, with a spec and tests, in a new folder NAME.

    KIND is spectrum, optimizer, null, fitter, metric, intervention, retraction, schedule, model,
    dataset, sink, reader, layout, executor, tracker, rule or command. A model-spectrum is a
    spectrum that runs the model.
    """
    from .package import write_plugin

    root: Any = click.get_current_context().find_root().command
    for file in write_plugin(kind.lower(), name, registry(), list(root.commands)):
        click.echo(file)
    rgcore.note(
        f'Next: cd {name} && pip install --editable ".[test]" && pytest && rg run spec.toml'
    )


@rgcore.hookimpl
def rg_commands() -> dict[str, click.Command]:
    return {"new-plugin": new_plugin}
