"""The application that finds the matrices in a model or a checkpoint, and analyses them."""

from typing import Any

import click

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_kinds() -> dict[str, rgcore.Kind]:
    return {
        "reader": rgcore.Kind(hook="rg_readers", check=_check_reader),
        "layout": rgcore.Kind(hook="rg_layouts", check=_check_layout),
    }


@rgcore.hookimpl
def rg_commands() -> dict[str, click.Command]:
    from .command import inspect

    return {"inspect": inspect}


def _check_reader(chosen: rgcore.Component, **context: Any) -> None:
    from .reader_suite import check_reader  # torch loads here, not at discovery

    check_reader(chosen, **context)


def _check_layout(chosen: rgcore.Component, **context: Any) -> None:
    from .layout_suite import check_layout

    check_layout(chosen, **context)
