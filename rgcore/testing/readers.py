"""The suite for readers."""

from ..plugin.options import Component


def check_reader(chosen: Component) -> None:
    raise NotImplementedError
