"""The `rg` command. Each subcommand imports its heavy code only once its arguments are sound."""

import errno
import os
import sys
from typing import Any

import click

from ..console import note
from ..errors import InputError, RgError, describe
from ..process import tune_process
from . import fitting, plugins, runs
from .shared import registry


class Commands(click.Group):
    """The host's commands and those of plugins, with errors as one message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*self.commands, *registry().names("command")]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        if cmd_name.rpartition(":")[2] not in registry().names("command"):
            return None
        return registry().find("command", cmd_name)[1]  # type: ignore[no-any-return]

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


def explain(error: Exception) -> RgError:
    if isinstance(error, RgError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RgError(
            "The disk is full. What was committed is safe: make room, then run the command again "
            "(for rg run, with --resume)."
        )
    if isinstance(error, OSError) and error.filename:
        return InputError(f"{error.filename}: {error.strerror}.")
    return RgError(f"{describe(error)} (RG_TRACEBACK=1 shows where.)")


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rgcore")
def rg() -> None:
    """Train, capture weights, fit power laws to their spectra, and test each fit against a null."""


for _command in (
    runs.run,
    runs.check,
    runs.analyze,
    runs.report,
    fitting.inspect,
    fitting.fit,
    plugins.list_plugins,
):
    rg.add_command(_command)


def main() -> None:
    tune_process()
    rg(prog_name="rg")
