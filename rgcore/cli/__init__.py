"""The `rg` command. Each subcommand imports its heavy code only once its arguments are sound."""

import contextlib
import os
import sys
from typing import Any

import click

from ..base.console import note
from ..base.errors import InputError, explain
from ..base.process import tune_process
from . import plugins, runs
from .shared import registry


class Commands(click.Group):
    """The host's commands and those of plugins, with errors as one message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*self.commands, *registry().names("command")]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        if cmd_name.rpartition(":")[2] not in registry().names("command"):
            # click would say only that there is none, though a plugin that has it may be broken.
            if registry().unavailable() and not ctx.resilient_parsing:
                ctx.fail(f"No such command '{cmd_name}'.{registry().unavailable()}")
            return None
        # A third party's command never takes the place of one of rg's own.
        with contextlib.suppress(InputError):
            return registry().find("command", f"builtin:{cmd_name}")[1]
        return registry().find("command", cmd_name)[1]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("RG_TRACEBACK"):
                raise
            explained = explain(error)
            note(str(explained))
            sys.exit(explained.exit_status)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rgcore")
def rg() -> None:
    """Train, capture weights, fit power laws to their spectra, and test each fit against a null."""


for _command in (runs.run, runs.check, runs.analyze, plugins.list_plugins):
    rg.add_command(_command)


def main() -> None:
    """The entry point of the `rg` command."""
    tune_process()
    rg(prog_name="rg")
